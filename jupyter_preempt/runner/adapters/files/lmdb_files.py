"""Saves an LMDB environment as its path, a transaction as its writes, and a cursor as its key."""

from __future__ import annotations

import os
from typing import Any

import lmdb

from ...state.open_files import FileAdapter, adapts, is_open, portable
from ...state.packing import UNPACKING, Packer
from ...state.reducers import Missing
from ...state.registry import UnsaveableError, content_of, reduces, stored
from ...state.unpacking import Purpose, Unpacking
from .lmdb_objects import (
    OPEN,
    REAL_ENVIRONMENT,
    Cursor,
    Environment,
    Transaction,
    _Database,
    _Iterator,
)

_MOST_DATABASES = 128  # For an environment from a kernel, which does not say what it was given.


def _works(method: Any) -> bool:
    try:
        method()
    except lmdb.Error:
        return False
    return True


class _Object(FileAdapter):
    is_opaque = True

    def writes(self, value: Any) -> bool:
        return False

    def reduce_closed(self, value: Any) -> Any:
        return super().reduce_closed(None)


@adapts(Environment)
@stored("lmdb.environment")
class _Environment(_Object):
    def is_open(self, environment: Any) -> bool:
        return _works(environment.real.flags)

    def writes(self, environment: Any) -> bool:
        flags = environment.real.flags()
        return bool(flags["lock"] or not flags["readonly"])  # A reader writes to the lock file.

    def path(self, environment: Any) -> str:
        return str(os.path.realpath(environment.location))

    def is_at_rest(self, environment: Any) -> bool:
        return True  # Its transactions answer for themselves.

    def state(self, packer: Packer, environment: Any) -> Any:
        real = environment.real
        if not real.flags()["readonly"]:
            real.sync(True)
        path = portable(environment.location)
        return path, environment.arguments, environment.keywords, real.info()["map_size"]

    def restore(self, environment: Any, state: Any) -> None:
        path, args, keywords, size = state
        earlier = OPEN.get(os.path.realpath(path))
        if earlier is not None and _works(earlier.flags):
            location = os.path.abspath(path)
            vars(environment).update(real=earlier, location=location, arguments=args)
            environment.keywords = keywords
            return
        Environment.__init__(environment, path, *args, **keywords)
        if environment.info()["map_size"] < size:
            environment.set_mapsize(size)

    def let_go(self, environment: Any) -> None:
        if not environment.real.flags()["readonly"]:
            environment.real.close()

    def finish(self, environment: Any) -> None:
        pass  # What has been committed is in the file.


@reduces(REAL_ENVIRONMENT)
def _kernels_environment(packer: Packer, real: Any) -> Any:
    if not _works(real.flags):
        return Missing, ("closed lmdb.Environment",)
    if not os.path.exists(real.path()):
        raise UnsaveableError(f"holds the LMDB environment {real.path()}, which is not found here")
    keywords = {**real.flags(), "max_readers": real.max_readers(), "max_dbs": _MOST_DATABASES}
    return _open_again, (UNPACKING, (real.path(), (), keywords, real.info()["map_size"]))


@content_of(REAL_ENVIRONMENT)
def _content(real: Any) -> Any:
    return ("open",)


@stored("lmdb.opened")
def _open_again(unpacking: Unpacking, state: Any) -> Any:
    if unpacking.purpose is Purpose.PULL:
        return Missing("lmdb.Environment")
    environment = Environment.__new__(Environment)
    _Environment().restore(environment, state)
    return environment


@adapts(_Database)
@stored("lmdb.database")
class _NamedDatabase(_Object):
    layer = 2  # After the transaction, in which it may have been created.

    def is_open(self, database: Any) -> bool:
        return is_open(database.environment)

    def inner(self, database: Any) -> Any:
        return database.environment

    def role(self, database: Any) -> str:
        return repr(database.options["key"])

    def state(self, packer: Packer, database: Any) -> Any:
        transaction = database.opened_in if is_open(database.opened_in) else None
        return database.environment, database.options, transaction

    def restore(self, database: Any, state: Any) -> None:
        environment, options, transaction = state
        # Opening one takes a write transaction, and would wait for ever for one that is open.
        writing = getattr(environment, "__dict__", {}).get("writing", lambda: None)()
        database.__init__(environment, options, writing if is_open(writing) else transaction)


@adapts(Transaction)
@stored("lmdb.transaction")
class _Transaction(_Object):
    def is_open(self, transaction: Any) -> bool:
        return _works(transaction.real.id)

    def writes(self, transaction: Any) -> bool:
        return bool(transaction.writes)

    def inner(self, transaction: Any) -> Any:
        return transaction.environment

    def state(self, packer: Packer, transaction: Any) -> Any:
        environment = transaction.environment
        if transaction.writes and packer.packing.lenient:
            raise UnsaveableError("holds an LMDB transaction that is not committed")
        if not transaction.writes and transaction.id() != environment.info()["last_txnid"]:
            raise UnsaveableError("holds an LMDB transaction that reads an older state of its file")
        return environment, transaction.options, transaction.calls

    def restore(self, transaction: Any, state: Any) -> None:
        environment, options, calls = state
        transaction.__init__(environment, **options)
        for name, args, keywords, at in calls:
            _call_again(transaction, name, args, keywords, at)
        transaction.calls = calls

    def let_go(self, transaction: Any) -> None:
        transaction.abort()

    def finish(self, transaction: Any) -> None:
        pass


def _call_again(transaction: Any, name: str, args: Any, keywords: Any, at: Any) -> None:
    def revived(value: Any) -> Any:
        is_a_database = isinstance(value, dict)
        return (
            _Database(transaction.environment, value, transaction).real if is_a_database else value
        )

    args = list(map(revived, args))
    if name == "open_db":
        return
    target = transaction.real
    if at:
        target = target.cursor(revived(at[0]))
        if at[1]:
            _move(target, *at[1])
    getattr(target, name)(*args, **{key: revived(value) for key, value in keywords.items()})


def _move(cursor: Any, key: bytes, value: bytes) -> None:
    if key and cursor.set_key(key) and cursor.value() != value:
        cursor.set_key_dup(key, value)


@adapts(Cursor)
@stored("lmdb.cursor")
class _Cursor(_Object):
    layer = 2

    def is_open(self, cursor: Any) -> bool:
        return is_open(cursor.transaction) and cursor.last_move != "close"

    def inner(self, cursor: Any) -> Any:
        return cursor.transaction

    def state(self, packer: Packer, cursor: Any) -> Any:
        if cursor.last_move in ("delete", "pop"):
            raise UnsaveableError("holds an LMDB cursor whose item has just been deleted")
        return cursor.database, cursor.transaction, cursor.place(), cursor.last_move

    def restore(self, cursor: Any, state: Any) -> None:
        database, transaction, place, move = state
        cursor.__init__(database, transaction)
        cursor.last_move = move
        if place[0]:
            _move(cursor.real, *place)
        elif move.startswith("next") and cursor.real.last():
            cursor.real.next()
        elif move.startswith("prev") and cursor.real.first():
            cursor.real.prev()


@adapts(_Iterator)
@stored("lmdb.iterator")
class _CursorIterator(_Object):
    def is_open(self, iterator: Any) -> bool:
        return is_open(iterator.cursor)

    def inner(self, iterator: Any) -> Any:
        return iterator.cursor

    def state(self, packer: Packer, iterator: Any) -> Any:
        return iterator.cursor, iterator.how, iterator.has_started

    def restore(self, iterator: Any, state: Any) -> None:
        cursor, how, has_started = state
        if has_started and not cursor.place()[0]:
            vars(iterator).update(cursor=cursor, how=how, has_started=True, real=iter(()))
            return
        iterator.__init__(cursor, *how)
        if has_started:
            next(iterator)  # A new one begins with the item that the cursor is at.


def install() -> None:
    """Make the job's code get objects that can be saved."""
    vars(lmdb).update(
        open=Environment, Environment=Environment, Transaction=Transaction, Cursor=Cursor
    )
