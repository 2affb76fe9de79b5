"""Takes a long container apart into columns, so that no Python code runs for each object in it.

A replay buffer has hundreds of thousands of small objects, and few kinds of them. So the objects at
the same place in each item are taken together as a *column*: of numbers, of arrays with one shape,
or of tuples, which have further columns inside. What fits no column is pickled as usual.

Each object in a column is a *member* and has a number, by which the rest of the pack refers to it.
So whatever was one object is one object again. `columns` has the functions that load a table.
"""

from __future__ import annotations

import collections
import functools
import itertools
import operator
import struct
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol, TypeVar

from . import blank_objects, columns, own_pickles, registry
from .attributes import attributes_of, by_type, is_only_attributes, slots_of
from .columns import PICKLED, Column
from .memory import OWN_PART

T = TypeVar("T")

ATOMS = frozenset({int, float, bool, str, bytes, complex, type(None)})
CONTAINERS = (list, dict, collections.deque)
SHORTEST = 256  # Of a container that becomes a table.
SPARE_BITS = 4  # All ids end in these zeros, which make them collide in a dict.
_FEWEST = 16  # Of the objects in a column.
_WIDEST = 32  # Of rows whose items have a column each.
_LONGEST_ROW = 8192  # A longer one is a table or a blob by itself.
_DEEPEST = 8
_Take = Callable[[list[Any]], Column]


class _Packer(Protocol):
    packing: Any

    def reducer_of(self, example: Any) -> Any: ...


class _MixedError(Exception):
    """A column has to be split, by one key for each of its objects."""

    def __init__(self, keys: Iterable[Any]) -> None:
        self.keys = list(keys)


def keys_for(ids: Iterable[int]) -> Iterator[int]:
    """The keys under which a pack has these objects' numbers."""
    return map(operator.rshift, ids, itertools.repeat(SPARE_BITS))


def common(values: list[Any], trait: Callable[[Any], T]) -> T:
    """The trait that all these have. If they differ, the column is split and each part tried again.

    `values` are a column's objects, or one thing for each of them.
    """
    found = set(map(trait, values))
    if len(found) > 1:
        raise _MixedError(map(trait, values))
    return found.pop()


class Table:
    """One container, in columns."""

    def __init__(
        self, packer: _Packer, numbers: dict[int, int], first: int, container: Any
    ) -> None:
        """`numbers` has all that the pack has met, by `keys_for`. Members are added from `first`."""
        self.container = container
        self.first = self.end = first
        self.held: list[list[Any]] = []  # The members and the strings.
        # The members that what is pickled as usual has needed before the table could be loaded.
        self.early: dict[int, Any] = {}
        self.packing = packer.packing
        self._packer, self._numbers = packer, numbers
        self._open: list[range] = []  # The numbers of the rows that are being taken apart.
        # For each depth, the last column of members with their numbers.
        self._latest: dict[int, tuple[Sequence[Any], Sequence[int]]] = {}
        kind = type(container)
        self.empty = kind((), container.maxlen) if kind is collections.deque else kind()
        parts = [list(container), *([list(container.values())] if kind is dict else ())]
        if len(parts[0]) != len(parts[-1]):
            raise RuntimeError("a container has changed its size meanwhile")
        self.columns = [self._column(part, holders=2) for part in parts]
        del self._packer, self._latest

    def _column(self, values: list[Any], holders: int = 0) -> Column:
        """`holders` counts the references that each object has from its row and from our lists."""
        kinds = set(map(type, values))
        if kinds <= ATOMS:
            return self._atoms(values, kinds)
        if len(values) < _FEWEST or len(self._open) > _DEEPEST:
            return self._pickled(values)
        if len(kinds) > 1:
            return _split(values, map(type, values), self._column, self._pickled)
        kind = kinds.pop()
        if not _has_a_column(kind):
            return self._pickled(values)
        if kind not in (tuple, list, dict):
            self._packer.reducer_of(values[0])
        if kind in registry.SCALARS:
            return self._taken_apart(values) or self._pickled(values)
        return self._members(values, holders if issubclass(kind, tuple) else 0)

    def _atoms(self, values: list[Any], kinds: set[type]) -> Column:
        if kinds.isdisjoint((str, bytes)):
            return columns.as_it_is, values
        self.held.append(values)
        has_long_ones = max(map(operator.length_hint, values)) >= OWN_PART  # Each is a blob.
        return self._pickled(values) if has_long_ones else (columns.as_it_is, values)

    def _pickled(self, values: list[Any]) -> Column:
        """A column that is pickled as usual: a deque that the pack has met is no blob or table."""
        items = collections.deque(values)
        self._numbers[id(items) >> SPARE_BITS] = PICKLED
        return columns.as_it_is, items

    def _given_up(self, members: list[Any]) -> Column:
        for member in members:
            self._numbers.pop(id(member) >> SPARE_BITS, None)
        return self._pickled(members)

    def _members(self, values: list[Any], holders: int) -> Column:
        """Number the objects, and take up those that the pack has not met."""
        first, repeats = self.end, None
        self.end += len(values)
        numbers, new = self._number(values, first, holders)
        self._latest[len(self._open)] = values, numbers
        if len(new) < len(values):
            repeats = self._repeats(values, list(numbers))
        self.held.append(new)
        self._open.append(range(first, self.end))
        column = self._alike(new)
        self._open.pop()
        return columns.members, first, column, repeats

    def _number(
        self, values: list[Any], first: int, holders: int
    ) -> tuple[Sequence[int], list[Any]]:
        """Each object's number, and the objects that the pack had not met.

        Noting and looking up numbers takes most of a table's time, so two cases do without.
        """
        known, note = len(self._numbers), self._numbers.setdefault
        numbers: Any = range(first, self.end)
        earlier, their_numbers = self._latest.get(len(self._open), ((), ()))
        if len(earlier) == len(values) and any(map(operator.is_, values[:4], earlier[1:5])):
            # Each row's next state is the state of the row after it.
            differ = map(operator.is_not, values, [*earlier[1:], None])
            others, numbers = _indexes(differ), [*their_numbers[1:], PICKLED]
            for index in others:
                numbers[index] = note(id(values[index]) >> SPARE_BITS, first + index)
            return numbers, [values[index] for index in others if numbers[index] == first + index]
        if holders and len(shared := held_elsewhere(values, holders)) * 4 < len(values):
            # Nothing else leads to the other tuples.
            found = [note(id(values[index]) >> SPARE_BITS, first + index) for index in shared]
            if len(self._numbers) - known == len(shared):
                return numbers, values
            numbers = list(numbers)
            for index, number in zip(shared, found):
                numbers[index] = number
        else:
            found = list(map(note, keys_for(map(id, values)), numbers))
            if len(self._numbers) - known == len(values):
                return numbers, values
            numbers = found
        is_new = map(operator.eq, numbers, itertools.count(first))
        return numbers, list(itertools.compress(values, is_new))

    def _repeats(self, values: list[Any], numbers: list[int]) -> tuple[bytes, Column]:
        """Each object's number, and the objects that the table will not have made by then."""
        pickled = []
        sure = self._open[-1].stop if self._open else self.first
        if min(numbers) < sure:
            for index in _indexes(map(sure.__gt__, numbers)):
                number = numbers[index]
                if number < self.first or any(number in rows for rows in self._open):
                    numbers[index] = PICKLED
                    pickled.append(values[index])
        return struct.pack(f"<{len(numbers)}q", *numbers), self._pickled(pickled)

    def _alike(self, values: list[Any]) -> Column:
        """The column of new objects of one type."""
        try:
            column = self._taken_apart(values) if len(values) >= _FEWEST else None
        except _MixedError as mixed:
            keys = mixed.keys
        else:
            return column or self._given_up(values)
        return _split(values, keys, self._alike, self._given_up)

    def _taken_apart(self, values: list[Any]) -> Column | None:
        kind = type(values[0])
        if adapter := registry.COLUMNS.get(kind):
            column: Column | None = adapter(self, values)
            return column
        if issubclass(kind, (tuple, list)):
            rows = self._rows(values, values)
            return rows and (columns.sequences, kind, rows)
        tables = values if kind is dict else list(map(_attributes(kind), values))
        if not ATOMS.issuperset(map(type, itertools.chain.from_iterable(tables))):
            return None
        if not (keys := self._rows(tables, tables)):
            return None
        return columns.records, kind, keys, self._rows(tables, map(dict.values, tables))

    def _rows(self, rows: list[Any], items: Iterable[Any]) -> Column | None:
        """The columns inside some rows. `items` has those of each row."""
        widths = set(map(len, rows))
        width = max(widths)
        if width > _LONGEST_ROW:
            common(rows, lambda row: len(row) > _LONGEST_ROW)
            return None
        flat: list[Any] = functools.reduce(operator.iconcat, items, [])
        if len(widths) == 1 and 0 < width <= _WIDEST and len(flat) == width * len(rows):
            return columns.even_rows, [self._column(flat[at::width], 3) for at in range(width)]
        lengths = list(map(len, rows))
        if len(flat) != sum(lengths):
            raise RuntimeError("a container has changed its size meanwhile")
        return columns.ragged_rows, lengths, self._column(flat)


def held_elsewhere(values: list[Any], holders: int) -> list[int]:
    """The indexes of the objects that have more than so many references."""
    most = min(map(sys.getrefcount, [object()] * holders))
    return _indexes(map(most.__lt__, map(sys.getrefcount, values)))


def _indexes(flags: Iterable[bool]) -> list[int]:
    return list(itertools.compress(itertools.count(), flags))


def _split(values: list[Any], keys: Iterable[Any], take: _Take, take_the_rest: _Take) -> Column:
    """A column of the groups that have equal keys. Those that are too small are taken together."""
    keys = list(keys)
    large = [key for key, count in collections.Counter(keys).items() if count >= _FEWEST]
    places = dict(zip(large, itertools.count(1)))
    order = list(map(places.get, keys, itertools.repeat(0)))
    groups: list[list[Any]] = [[] for _ in range(len(large) + 1)]
    collections.deque(map(list.append, map(groups.__getitem__, order), values), maxlen=0)
    return columns.mixed, order, (take_the_rest(groups[0]), *map(take, groups[1:]))


def _attributes(kind: type) -> Callable[[Any], dict[str, Any]]:
    return attributes_of if slots_of(kind) or not kind.__dictoffset__ else vars


def _has_a_column(kind: type) -> bool:
    if kind in (tuple, list, dict) or kind in registry.COLUMNS:
        return True
    return _is_a_record(kind) and not registry.lookup(registry.REDUCERS, kind)


@by_type
def _is_a_record(kind: Any) -> bool:
    """Whether it is a named tuple or a class of attributes, which pickle saves in the usual way."""
    if own_pickles.has_its_own(kind) or str(kind.__module__).startswith("jupyter_preempt"):
        return False
    names = {name: part for base in kind.__mro__[-2::-1] for name, part in vars(base).items()}
    if issubclass(kind, tuple):
        is_named = getattr(names["__getnewargs__"], "__module__", None) == "collections"
        is_plain = all(names[name] is vars(tuple)[name] for name in ("__iter__", "__len__"))
        return is_named and is_plain and not (kind.__dictoffset__ or "__getnewargs_ex__" in names)
    hooks = "__new__", "__getnewargs__", "__getnewargs_ex__", "__getattribute__", "__del__"
    is_plain = is_only_attributes(kind) and names.keys().isdisjoint(hooks)
    return is_plain and not blank_objects.needs_mending(kind)


def is_worth_a_table(container: Any) -> bool:
    """Whether a long container has something that a column takes, and no keys but atoms."""
    kind = type(container)
    if kind is dict and not ATOMS.issuperset(map(type, container)):
        return False
    kinds = set(map(type, container.values() if kind is dict else container))
    if kinds <= ATOMS:
        return kind is not list  # That would be its own column.
    return any(map(_has_a_column, kinds))
