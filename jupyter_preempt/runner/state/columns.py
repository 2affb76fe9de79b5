"""Loads the tables that `tables` makes.

A stored column is a function and its arguments. It is called with the `Reader` first, and gives the
column's objects. Columns are read in the order in which they were made, since a later one may
repeat the members of an earlier one.
"""

from __future__ import annotations

import functools
import itertools
import operator
import struct
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from .attributes import set_attributes
from .registry import stored

Column = tuple[Any, ...]
PICKLED = -1  # In place of a number, for an object that is no member.


class Reader:
    """Reads one table."""

    def __init__(self, made: dict[int, Any], early: dict[int, Any]) -> None:
        """`made` gets the members by their numbers. Those in `early` have been loaded already."""
        self.made, self.early = made, early

    def read(self, column: Column) -> Iterable[Any]:
        """The objects of a column."""
        found: Iterable[Any] = column[0](self, *column[1:])
        return found

    def fill(self, container: Any, columns: list[Column]) -> Any:
        """Give an empty container its items, or its keys and values. Returns it."""
        parts = [self.read(column) for column in columns]
        if type(container) is dict:
            container.update(zip(*parts))
        else:
            container.extend(*parts)
        return container


@stored("column.as-it-is")
def as_it_is(reader: Reader, values: Iterable[Any]) -> Iterable[Any]:
    """Atoms, or objects that have been pickled."""
    return values


@stored("column.mixed")
def mixed(reader: Reader, order: list[int], groups: tuple[Column, ...]) -> Iterator[Any]:
    """Objects of several sorts. `order` has the number of the group of each."""
    waiting = [iter(reader.read(group)) for group in groups]
    return map(next, map(waiting.__getitem__, order))


@stored("column.members")
def members(
    reader: Reader, first: int, new: Column, repeats: tuple[bytes, Column] | None
) -> list[Any]:
    """Objects that are numbered from `first`. With `repeats`, not all of them are new."""
    values, made = list(reader.read(new)), reader.made
    numbers: Any = range(first, first + len(values))
    if repeats:
        numbers = struct.unpack(f"<{len(repeats[0]) // 8}q", repeats[0])
    own = list(itertools.compress(numbers, map(operator.eq, numbers, itertools.count(first))))
    made.update(zip(own, map(reader.early.get, own, values)))
    pickled = iter(reader.read(repeats[1]) if repeats else ())
    return [next(pickled) if number == PICKLED else made[number] for number in numbers]


@stored("column.even-rows")
def even_rows(reader: Reader, columns: list[Column]) -> Iterator[tuple[Any, ...]]:
    """The items of rows of one length."""
    return zip(*[reader.read(column) for column in columns])


@stored("column.ragged-rows")
def ragged_rows(reader: Reader, lengths: list[int], column: Column) -> list[tuple[Any, ...]]:
    """The items of rows of these lengths."""
    items = iter(reader.read(column))
    return [tuple(itertools.islice(items, length)) for length in lengths]


@stored("column.sequences")
def sequences(reader: Reader, kind: Any, rows: Column) -> Iterator[Any]:
    """Lists, tuples or named tuples."""
    if kind in (list, tuple):
        return map(kind, reader.read(rows))
    return itertools.starmap(functools.partial(kind.__new__, kind), reader.read(rows))


@stored("column.records")
def records(reader: Reader, kind: Any, keys: Column, values: Column) -> Iterator[Any]:
    """Dicts, or objects with these attributes."""
    tables = map(dict, map(zip, reader.read(keys), reader.read(values)))
    return tables if kind is dict else map(functools.partial(_with_attributes, kind), tables)


def _with_attributes(kind: Any, attributes: dict[Any, Any]) -> Any:
    value = kind.__new__(kind)
    set_attributes(
        value, {sys.intern(k) if type(k) is str else k: v for k, v in attributes.items()}
    )
    return value
