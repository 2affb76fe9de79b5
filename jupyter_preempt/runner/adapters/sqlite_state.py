"""Saves an SQLite connection as its file's path, or as a dump if the database is in memory."""

from __future__ import annotations

import os
import sqlite3
from typing import Any

from ..state.packing import UNPACKING, Packer
from ..state.reducers import Missing
from ..state.registry import UnsaveableError, reduces, stored
from ..state.unpacking import Purpose, Unpacking


@reduces(sqlite3.Connection)
def _connection(packer: Packer, connection: sqlite3.Connection) -> Any:
    try:
        cursor = connection.cursor()
        cursor.row_factory = None
        path = cursor.execute("pragma database_list").fetchone()[2]
    except sqlite3.ProgrammingError:  # Closed.
        return Missing, ("closed sqlite3.Connection",)
    options = connection.isolation_level, connection.row_factory
    if not path:
        return _connect, (UNPACKING, ":memory:", "\n".join(connection.iterdump()), *options)
    if connection.in_transaction:
        raise UnsaveableError("holds an SQLite connection with a transaction that is not committed")
    relative = os.path.relpath(path)
    path = path if relative.startswith("..") else relative
    packer.note("path", path)
    return _connect, (UNPACKING, path, "", *options)


@stored("sqlite.connection")
def _connect(unpacking: Unpacking, path: str, dump: str, isolation: Any, row_factory: Any) -> Any:
    if unpacking.purpose is Purpose.PULL and not dump:
        return Missing("sqlite3.Connection")
    connection = sqlite3.connect(path, isolation_level=isolation, check_same_thread=False)
    connection.executescript(dump)
    connection.row_factory = row_factory
    return connection


@reduces(sqlite3.Cursor)
def _cursor(packer: Packer, cursor: sqlite3.Cursor) -> Any:
    if cursor.description is not None:
        raise UnsaveableError("holds an SQLite cursor that may have rows left")
    return _new_cursor, (cursor.connection,)


@stored("sqlite.cursor")
def _new_cursor(connection: Any) -> Any:
    return connection if isinstance(connection, Missing) else connection.cursor()
