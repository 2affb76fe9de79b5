"""What a job gets in place of LMDB's objects, which hide their state and cannot be subclassed."""

from __future__ import annotations

import os
import weakref
from collections.abc import Iterator
from typing import Any

import lmdb

from ...state import unsaved_files
from ...state.registry import stored
from .call_log import CallLog

REAL_ENVIRONMENT = lmdb.Environment
_WRITES = frozenset({"put", "putmulti", "replace", "pop", "delete", "drop"})
_ONLY_LOOK = frozenset({"key", "value", "item", "count"})
_BEGIN = ("db", "parent", "write", "buffers")
# LMDB refuses to open a path twice in one process.
OPEN: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()


def _real(value: Any) -> Any:
    return value.real if isinstance(value, (_Database, Transaction)) else value


def _call(function: Any, args: Any, keywords: dict[str, Any]) -> Any:
    return function(*map(_real, args), **{name: _real(value) for name, value in keywords.items()})


def _plain(value: Any) -> Any:
    """An argument as it is recorded. A database stands for itself by its name and options."""
    if isinstance(value, _Database):
        return value.options
    is_plain = value is None or isinstance(value, (bytes, int, list))
    return value if is_plain else bytes(value)


@stored("lmdb.Environment")
class Environment:
    """Stands in for `lmdb.Environment`."""

    def __init__(self, path: Any, *args: Any, **keywords: Any) -> None:
        self.real = REAL_ENVIRONMENT(path, *args, **keywords)
        self.location = os.path.abspath(os.fsdecode(path))
        self.arguments, self.keywords = args, keywords
        OPEN[os.path.realpath(self.location)] = self.real

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "real"), name)

    def __enter__(self) -> Environment:
        return self

    def __exit__(self, *error: object) -> None:
        self.real.close()

    def open_db(self, key: Any = None, txn: Any = None, *args: Any, **keywords: Any) -> Any:
        database = _Database(self, {"key": key, "arguments": args, "keywords": keywords}, txn)
        if txn is not None and txn.writes:
            txn.calls.add("open_db", [database.options], {}, None)
        return database

    def begin(self, *args: Any, **keywords: Any) -> Transaction:
        return Transaction(self, *args, **keywords)


@stored("lmdb.Database")
class _Database:
    def __init__(self, environment: Environment, options: dict[str, Any], txn: Any = None) -> None:
        self.environment, self.options = environment, options
        self.real = environment.real.open_db(
            options["key"], _real(txn), *options["arguments"], **options["keywords"]
        )
        self.opened_in = txn

    def flags(self, *args: Any) -> Any:
        return _call(self.real.flags, args, {})


@stored("lmdb.Transaction")
class Transaction:
    """Stands in for `lmdb.Transaction`, and records what it writes."""

    def __init__(self, env: Environment, *args: Any, **keywords: Any) -> None:
        self.environment = env
        self.options = {**dict(zip(_BEGIN, args)), **keywords}
        self.real = _call(getattr(env, "real", env).begin, (), self.options)
        self.writes = bool(self.options.get("write"))
        self.calls = CallLog()
        if self.writes and isinstance(env, Environment):
            vars(env)["writing"] = weakref.ref(self)
            unsaved_files.SHARING.add(self)
        if parent := self.options.get("parent"):
            for calls in (self.calls, parent.calls):
                calls.spoil("holds a nested LMDB transaction")

    def __getattr__(self, name: str) -> Any:
        method = getattr(object.__getattribute__(self, "real"), name)
        return lambda *args, **keywords: self.call(name, method, args, keywords, None)

    def call(self, name: str, method: Any, args: Any, keywords: dict[str, Any], at: Any) -> Any:
        """Call a method of the real transaction, or of a cursor that is `at` a place."""
        result = _call(method, args, keywords)
        if name in _WRITES:
            named = {key: _plain(value) for key, value in keywords.items()}
            self.calls.add(name, list(map(_plain, args)), named, at)
        elif name in ("commit", "abort"):
            self.calls.clear()
        return result

    def __enter__(self) -> Transaction:
        return self

    def __exit__(self, *error: object) -> None:
        self.calls.clear()
        self.real.__exit__(*error)

    def cursor(self, db: Any = None) -> Cursor:
        return Cursor(db, self)


@stored("lmdb.Cursor")
class Cursor:
    """Stands in for `lmdb.Cursor`."""

    def __init__(self, db: Any, txn: Transaction) -> None:
        self.database, self.transaction = db or txn.options.get("db"), txn
        self.real = txn.real.cursor(_real(db))
        self.last_move = ""

    def place(self) -> tuple[bytes, bytes]:
        """The key and the value that it is at. The key is empty if it is at none."""
        key, value = self.real.item()
        return bytes(key), bytes(value)

    def __getattr__(self, name: str) -> Any:
        method = getattr(object.__getattribute__(self, "real"), name)
        if name in _ONLY_LOOK:
            return method

        def call(*args: Any, **keywords: Any) -> Any:
            if name.startswith("iter"):
                return _Iterator(self, name, args, keywords)
            self.last_move = name
            if name == "putmulti":
                items, *rest = args or [keywords.pop("items")]
                args = [(bytes(key), bytes(value)) for key, value in items], *rest
            at = _plain(self.database), self.place() if name == "delete" else None
            return self.transaction.call(name, method, args, keywords, at)

        return call

    def __iter__(self) -> Iterator[Any]:
        return _Iterator(self, "iternext", (), {})

    def __enter__(self) -> Cursor:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


@stored("lmdb.Iterator")
class _Iterator(Iterator[Any]):
    def __init__(self, cursor: Cursor, method: str, args: Any, keywords: dict[str, Any]) -> None:
        self.cursor, self.how = cursor, (method, args, keywords)
        self.real = getattr(cursor.real, method)(*args, **keywords)
        self.has_started = False

    def __next__(self) -> Any:
        self.has_started = True
        self.cursor.last_move = self.how[0].removeprefix("iter")
        return next(self.real)
