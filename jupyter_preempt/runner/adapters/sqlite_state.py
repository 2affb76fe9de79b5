"""Saves an SQLite connection as its file's path, or as a dump if the database is in memory.

A transaction that is open is saved as its statements. On a resume, SQLite rolls back what the file
holds of it, and the statements run again.
"""

from __future__ import annotations

import contextlib
import functools
import os
import re
import sqlite3
from collections.abc import Callable
from typing import Any
from urllib.parse import quote

from ..state.open_files import FileAdapter, adapts, is_open, portable
from ..state.packing import UNPACKING, Packer
from ..state.reducers import Missing
from ..state.registry import UnsaveableError, content_of, reduces, stored
from ..state.unpacking import Purpose, Unpacking
from . import sqlite_recording
from .files.call_log import CallLog
from .patching import wrap
from .sqlite_recording import Connection, Cursor, keep_rows

_PRAGMAS = ("foreign_keys", "recursive_triggers", "synchronous", "cache_size", "query_only")
_ATTRIBUTES = ("isolation_level", "row_factory", "text_factory")
_VARIES = re.compile(
    r"\brandom(blob)?\s*\(|\bcurrent_(time|date)|'now'|unixepoch\(\)", re.IGNORECASE
)
_ONLY_BEGINS = re.compile(r"\s*(begin|pragma)", re.IGNORECASE)
_MOST_ROWS = 200_000


def _ask(connection: sqlite3.Connection, sql: str) -> list[Any]:
    """The rows of a query of our own, which is not recorded and ignores the job's factories."""
    cursor, factory = sqlite3.Cursor(connection), connection.text_factory
    connection.text_factory = str
    try:
        return cursor.execute(sql).fetchall()
    finally:
        connection.text_factory = factory


def _path(connection: sqlite3.Connection) -> str | None:
    """The path of its file: "" if it is in memory, and None if it is closed."""
    try:
        return str(_ask(connection, "pragma database_list")[0][2])
    except sqlite3.ProgrammingError:
        return None


@reduces(sqlite3.Connection)
def _connection(packer: Packer, connection: sqlite3.Connection) -> Any:
    """For a connection that has recorded nothing, such as a kernel's."""
    path = _path(connection)
    if path is None:
        return Missing, ("closed sqlite3.Connection",)
    options = connection.isolation_level, connection.row_factory
    if not path:
        return _connect, (UNPACKING, ":memory:", "\n".join(connection.iterdump()), *options)
    if connection.in_transaction:
        raise UnsaveableError("holds an SQLite connection with a transaction that is not committed")
    packer.note("path", portable(path))
    return _connect, (UNPACKING, portable(path), "", *options)


@stored("sqlite.connection")
def _connect(unpacking: Unpacking, path: str, dump: str, isolation: Any, row_factory: Any) -> Any:
    if unpacking.purpose is Purpose.PULL and not dump:
        return Missing("sqlite3.Connection")
    connection = sqlite3.connect(path, isolation_level=isolation, check_same_thread=False)
    connection.executescript(dump)
    connection.row_factory = row_factory
    return connection


@adapts(Connection)
@stored("sqlite.recorded-connection")
class _Connection(FileAdapter):
    is_opaque = True

    def is_open(self, connection: Any) -> bool:
        return _path(connection) is not None

    def writes(self, connection: Any) -> bool:
        return True

    def path(self, connection: Any) -> str:
        return _path(connection) or ""

    def is_at_rest(self, connection: Any) -> bool:
        return not (connection.in_transaction and _has_written(connection))

    def is_in_memory(self, connection: Any) -> bool:
        return _path(connection) == ""

    def state(self, packer: Packer, connection: Any) -> Any:
        if _ask(connection, "select 1 from sqlite_temp_master limit 1"):
            raise UnsaveableError("holds an SQLite connection that has temporary tables")
        state = _settings(connection)
        if "" in state["attached"].values():
            raise UnsaveableError("holds an SQLite connection with an attached database in memory")
        if not state["path"]:
            state["dump"] = _dump(connection)
            state["is uncommitted"] = connection.in_transaction and not packer.packing.lenient
        elif connection.in_transaction:
            _refuse_unless_repeatable(packer, connection, state["journal"])
            state["calls"] = connection.calls
        return state

    def restore(self, connection: Any, state: Any) -> None:
        with contextlib.suppress(sqlite3.ProgrammingError):  # It is blank.
            sqlite3.Connection.close(connection)
        _open(connection, state)
        if "calls" in state:
            _run_again(connection, state["calls"])
        elif state.get("is uncommitted"):
            connection.go_on_without_rollback()

    def reduce_closed(self, connection: Any) -> Any:
        return super().reduce_closed(None)

    def let_go(self, connection: Any) -> Callable[[], object] | None:
        """It is opened again afterwards, since it may be in the pool of a library that stays."""
        if _ask(connection, "select 1 from sqlite_temp_master limit 1"):
            return None
        state = _settings(connection)
        connection.close()
        return functools.partial(_open_if_there, connection, state)

    def finish(self, connection: Any) -> None:
        pass  # What has been committed is in the file.


def _has_written(connection: Any) -> bool:
    is_unknown = connection.calls.is_spoiled or "has other cursors" in connection.options
    return is_unknown or any(not _ONLY_BEGINS.match(sql) for sql in connection.statements)


def _dump(connection: Any) -> str:
    factories = connection.row_factory, connection.text_factory
    connection.row_factory, connection.text_factory = None, str
    connection.is_recording = False
    try:
        return "\n".join(connection.iterdump())
    finally:
        connection.row_factory, connection.text_factory = factories
        connection.is_recording = True


def _settings(connection: Any) -> dict[str, Any]:
    files = {
        name: path and portable(path) for _, name, path in _ask(connection, "pragma database_list")
    }
    files.pop("temp", None)
    attributes = {name: getattr(connection, name) for name in _ATTRIBUTES}
    if hasattr(connection, "autocommit"):  # Since Python 3.12.
        attributes["autocommit"] = connection.autocommit
    return {
        "path": files.pop("main"),
        "attached": files,
        "is read-only": connection.is_read_only,
        "options": connection.options,
        "attributes": attributes,
        "definitions": connection.definitions,
        "journal": _ask(connection, "pragma journal_mode")[0][0],
        "last row": _ask(connection, "select last_insert_rowid()")[0][0],
        "pragmas": {name: _ask(connection, f"pragma {name}")[0][0] for name in _PRAGMAS},
    }


def _open(connection: Any, state: dict[str, Any]) -> None:
    path, options = state["path"] or ":memory:", dict(state["options"])
    options.pop("has other cursors", None)
    if state["is read-only"]:
        path, options["uri"] = f"file:{quote(path)}?mode=ro", True
    Connection.__init__(connection, path, check_same_thread=False, **options)
    for name, args, keywords in state["definitions"]:
        getattr(connection, name)(*args, **keywords)
    connection.executescript(state.get("dump", ""))
    for name, path in state["attached"].items():
        connection.execute("attach ? as ?", (path, name))
    if state["last row"]:  # Only an insert sets it.
        connection.executescript(
            f"create temp table t (a); insert into temp.t (rowid) values ({state['last row']});"
            "drop table temp.t"
        )
    if state["journal"] not in ("wal", "delete"):  # The file itself remembers these.
        _ask(connection, f"pragma journal_mode = {state['journal']}")
    for name, value in state["pragmas"].items():
        _ask(connection, f"pragma {name} = {value}")
    for name, value in state["attributes"].items():
        if hasattr(connection, name):
            setattr(connection, name, value)


def _open_if_there(connection: Any, state: dict[str, Any]) -> None:
    if os.path.exists(state["path"]):
        _open(connection, state)


def _refuse_unless_repeatable(packer: Packer, connection: Any, journal: str) -> None:
    if not _has_written(connection):
        return
    texts = set(connection.statements)
    texts.update(sql for (sql,) in _ask(connection, "select sql from sqlite_master") if sql)
    names = [args[0] for _, args, _ in connection.definitions if args]
    reason = ""
    if packer.packing.lenient or "has other cursors" in connection.options:
        reason = "is not committed"
    elif journal in ("off", "memory"):
        reason = f"is not committed, and has the journal mode {journal}"
    elif any(_VARIES.search(text) or any(f"{name}(" in text for name in names) for text in texts):
        reason = "is not committed, and may use the time, random numbers or a function of yours"
    if reason:
        raise UnsaveableError(f"holds an SQLite connection with a transaction that {reason}")


def _run_again(connection: Any, calls: CallLog) -> None:
    cursor = sqlite3.Cursor(connection)
    for method, sql, parameters, had_failed in calls:
        try:
            getattr(cursor, method)(sql, parameters).fetchall()
        except sqlite3.Error:
            if not had_failed:
                raise
        connection.statements.add(sql)
    connection.calls = calls


@content_of(sqlite3.Connection, Connection)
def _content(connection: Any) -> Any:
    path = _path(connection)
    if path != "":
        return (path is None,)
    is_ours = isinstance(connection, Connection)
    return (_dump(connection) if is_ours else "\n".join(connection.iterdump()),)


@reduces(sqlite3.Cursor)
def _cursor(packer: Packer, cursor: sqlite3.Cursor) -> Any:
    if cursor.description is not None:
        raise UnsaveableError("holds an SQLite cursor that may have rows left")
    return _new_cursor, (cursor.connection,)


@stored("sqlite.cursor")
def _new_cursor(connection: Any) -> Any:
    is_there = isinstance(connection, sqlite3.Connection)
    return connection.cursor() if is_there else connection


@adapts(Cursor, pickles=False)
class _Cursor(FileAdapter):
    """A query cannot be taken up in its middle, so its remaining rows are fetched and saved."""

    is_opaque = True

    def is_open(self, cursor: Any) -> bool:
        return is_open(cursor.connection)

    def writes(self, cursor: Any) -> bool:
        return False

    def inner(self, cursor: Any) -> Any:
        return cursor.connection

    def state(self, packer: Packer, cursor: Any) -> Any:
        columns = [column[0] for column in cursor.description or ()]
        if columns:
            _fetch_ahead(cursor)
        kept = list(cursor.kept or ()), cursor.lastrowid, cursor.rowcount
        return columns, kept, cursor.row_factory, cursor.arraysize

    def restore(self, cursor: Any, state: Any) -> None:
        columns, kept, cursor.row_factory, cursor.arraysize = state
        if columns:  # For its `description`.
            quoted = (name.replace('"', '""') for name in columns)
            cursor.execute("select " + ", ".join(f'0 as "{name}"' for name in quoted) + " limit 0")
        keep_rows(cursor, *kept)


def _fetch_ahead(cursor: Any) -> None:
    keep_rows(cursor, cursor.kept or (), cursor.lastrowid, cursor.rowcount)
    factory, cursor.row_factory = cursor.row_factory, None
    try:
        if len(cursor.kept) <= _MOST_ROWS:
            with contextlib.suppress(sqlite3.ProgrammingError):  # It is closed.
                cursor.kept += sqlite3.Cursor.fetchmany(cursor, _MOST_ROWS + 1 - len(cursor.kept))
    finally:
        cursor.row_factory = factory
    if len(cursor.kept) > _MOST_ROWS:
        raise UnsaveableError(f"holds an SQLite cursor that has over {_MOST_ROWS:,} rows left")


@reduces(Cursor)
def _recording_cursor(packer: Packer, cursor: Any) -> Any:
    if not is_open(cursor):
        return _new_cursor, (cursor.connection,)
    return _cursor_again, (cursor.connection, _Cursor().state(packer, cursor))


@content_of(sqlite3.Cursor, Cursor)
def _cursor_content(cursor: Any) -> Any:
    return ("cursor",)


@stored("sqlite.recorded-cursor")
def _cursor_again(connection: Any, state: Any) -> Any:
    cursor = _new_cursor(connection)
    if isinstance(cursor, Cursor):
        _Cursor().restore(cursor, state)
    return cursor


def install() -> None:
    """Make the job's connections record their transactions."""
    for module in (sqlite3, sqlite3.dbapi2):
        wrap(module, "connect", sqlite_recording.connect)
