"""What a job gets in place of SQLite's connection and cursor: ones that record their calls."""

from __future__ import annotations

import collections
import inspect
import itertools
import sqlite3
from collections.abc import Iterable, Iterator
from typing import Any

from ...formats.errors import PreemptError
from ..state import unsaved_files
from ..state.registry import stored
from .files.call_log import CallLog

_BATCH = 1000
_PARAMETERS = ("timeout", "detect_types", "isolation_level", "check_same_thread", "factory")
_DEFINERS = ("create_function", "create_aggregate", "create_collation", "create_window_function")


@stored("sqlite.Cursor")
class Cursor(sqlite3.Cursor):
    """Records the statements of its connection's open transaction."""

    connection: Any
    kept: collections.deque[Any] | None = None  # Rows that a checkpoint has fetched ahead.

    def execute(self, sql: str, parameters: Any = (), /) -> Any:
        return self._run(super().execute, "execute", sql, parameters)

    def executemany(self, sql: str, rows: Any, /) -> Any:
        if isinstance(rows, (list, tuple)):
            return self._run(super().executemany, "executemany", sql, rows)
        given: list[Any] = []
        return self._run(
            super().executemany, "executemany", sql, given, self._noting(sql, rows, given)
        )

    def _noting(self, sql: str, rows: Any, given: list[Any]) -> Iterator[Any]:
        for row in rows:
            if len(given) == _BATCH:
                self.connection.note("executemany", sql, given, False)
                given.clear()
            given.append(list(row) if isinstance(row, list) else row)
            yield row

    def executescript(self, script: str, /) -> Any:
        try:
            return super().executescript(script)
        finally:
            self.connection.forget()
            if self.connection.in_transaction:
                self.connection.calls.spoil("holds an SQLite transaction that a script has begun")

    def _run(self, method: Any, name: str, sql: str, recorded: Any, given: Any = None) -> Any:
        connection = self.connection
        if self.kept is not None:
            self.kept = None
            self.__class__ = Cursor
        if not connection.in_transaction and (connection.calls or connection.cannot_roll_back):
            connection.forget()
        if connection.cannot_roll_back and sql.lstrip()[:8].lower() == "rollback":
            connection.refuse_rollback()
        has_failed = True
        try:
            result = method(sql, recorded if given is None else given)
            has_failed = False
            return result
        finally:
            connection.note(name, sql, recorded, has_failed)


def keep_rows(cursor: Any, rows: Iterable[Any], lastrowid: int | None, rowcount: int) -> None:
    """Make a cursor give these rows and numbers, until its next statement."""
    cursor.__class__ = FetchedCursor
    cursor.kept, cursor.lastrowid, cursor.rowcount = collections.deque(rows), lastrowid, rowcount


class FetchedCursor(Cursor):
    """What a cursor becomes once a checkpoint has fetched rows from it. It gives those first."""

    # In place of SQLite's own, which a resume cannot set.
    lastrowid: int | None = None
    rowcount: int = -1

    def __next__(self) -> Any:
        if not self.kept:
            return super().__next__()
        row, factory = self.kept.popleft(), self.row_factory
        return factory(self, row) if factory else row

    def fetchone(self) -> Any:
        return next(self, None)

    def fetchmany(self, size: int | None = None) -> list[Any]:
        return list(itertools.islice(self, self.arraysize if size is None else size))

    def fetchall(self) -> list[Any]:
        return list(self)


# A resume inside a library's loop finds a cursor by the name of its type.
FetchedCursor.__name__ = Cursor.__name__


@stored("sqlite.Connection")
class Connection(sqlite3.Connection):
    """Remembers its options, its functions, and the statements of its open transaction."""

    def __init__(self, database: Any, *args: Any, **keywords: Any) -> None:
        super().__init__(database, *args, **keywords)
        given = {**dict(zip(_PARAMETERS, args)), **keywords}
        self.options: dict[str, Any] = {
            name: given[name] for name in ("timeout", "detect_types") if name in given
        }
        self.is_read_only = bool(given.get("uri")) and "mode=ro" in str(database)
        self.calls = CallLog()
        self.statements: set[str] = set()  # The texts in `calls` that a checkpoint looks over.
        self.is_recording = True
        self.cannot_roll_back = False
        self.definitions: list[tuple[str, Any, Any]] = []
        unsaved_files.SHARING.add(self)

    def note(self, method: str, sql: str, parameters: Any, has_failed: bool) -> None:
        """Record a statement, if it may be a part of a transaction that has yet to end."""
        if self.is_recording and self.in_transaction and str(sql).lstrip()[:6].lower() != "select":
            if isinstance(parameters, (list, tuple)) and memoryview in map(type, parameters):
                parameters = [bytes(p) if type(p) is memoryview else p for p in parameters]
            self.calls.add(method, sql, parameters, has_failed)
            self.statements.add(sql)

    def forget(self) -> None:
        """Drop the record, because the transaction has ended."""
        self.calls.clear()
        self.statements.clear()
        self.cannot_roll_back = False

    def go_on_without_rollback(self) -> None:
        """For a database in memory that was saved with its uncommitted changes."""
        if not self.in_transaction:
            self.execute("begin")
        self.cannot_roll_back = True

    def refuse_rollback(self) -> None:
        """Raise if a rollback would not undo all that it should."""
        if self.cannot_roll_back:
            raise PreemptError(
                "The job has resumed within a transaction of an SQLite database in memory, and "
                "cannot roll back what came before that. Keep the database in a file."
            )

    def cursor(self, factory: Any = Cursor) -> Any:
        if not (inspect.isclass(factory) and issubclass(factory, Cursor)):
            self.options["has other cursors"] = True
        return super().cursor(factory)

    def execute(self, sql: str, parameters: Any = (), /) -> Any:
        return self.cursor().execute(sql, parameters)

    def executemany(self, sql: str, rows: Any, /) -> Any:
        return self.cursor().executemany(sql, rows)

    def executescript(self, script: str, /) -> Any:
        return self.cursor().executescript(script)

    def commit(self) -> None:
        super().commit()
        self.forget()

    def rollback(self) -> None:
        self.refuse_rollback()
        super().rollback()
        self.forget()

    def close(self) -> None:
        super().close()
        self.forget()

    def __exit__(self, *error: Any) -> Any:
        if error[0]:
            self.refuse_rollback()
        result = super().__exit__(*error)
        self.forget()
        return result


def _definer(name: str) -> Any:
    def define(connection: Connection, *args: Any, **keywords: Any) -> None:
        getattr(sqlite3.Connection, name)(connection, *args, **keywords)
        connection.definitions.append((name, args, keywords))

    return define


for _name in _DEFINERS:
    setattr(Connection, _name, _definer(_name))


def connect(real: Any, *args: Any, **keywords: Any) -> Any:
    """`sqlite3.connect`, which gives a `Connection` unless it is asked for another class."""
    if len(args) <= len(_PARAMETERS):
        keywords.setdefault("factory", Connection)
    return real(*args, **keywords)
