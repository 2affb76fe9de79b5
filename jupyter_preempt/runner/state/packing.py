"""Pickles a graph of objects into a *pack*, without copying its arrays.

A pack is a list of parts: a JSON index, the pickle, all small buffers together, then one part for
each large buffer. The pickle refers to an array's memory by a persistent id, so a large part only
points at live memory until it is stored. A long container is pickled in columns: see `tables`.
Adapters teach the pickler about each library's objects through `registry`. `unpacking` reads packs.
"""

from __future__ import annotations

import contextlib
import copyreg
import dataclasses
import functools
import io
import itertools
import json
import operator
import pickle
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

from ...formats.secrets import Secrets
from . import (
    array_batches,
    blank_objects,
    memory,
    object_ids,
    own_containers,
    own_pickles,
    redirection,
    registry,
    sentinels,
    set_order,
    tables,
)
from .array_batches import ArrayBatch
from .columns import PICKLED
from .deep_stack import DeepStack, require_headroom
from .memory import OWN_PART, Blob, Part, Span
from .registry import UnsaveableError
from .tables import SPARE_BITS, Table

UNPACKING = object()  # Among a reducer's arguments, stands for the `Unpacking` that will read them.
ATOMS = tables.ATOMS
_NUMBERS = frozenset({int, float, bool, type(None)})
_LONG = 64
_BETWEEN_DEPTH_CHECKS = 8
WORK = "\0work\0"  # Stands for the working directory in a saved string.
UNPACKING_ID, NAMESPACE_ID = "session", "home"  # Stored kinds of persistent id.


@dataclass
class Packing:
    """The options and caches that a process's packs share."""

    namespace: dict[str, Any]
    secrets: Secrets = field(default_factory=Secrets)
    # Objects that the reader will have already, by id, with their variable's name.
    named: dict[int, str] = field(default_factory=dict)
    handles: Any = None
    lenient: bool = False  # Put a placeholder where a part cannot be saved.
    trial: bool = False  # The pack will be thrown away.
    trusts_pickles: bool = False  # What an object's own pickle leaves out stays out.
    backpropagates: bool = False
    work: str | None = None  # The working directory, which may be elsewhere when this is read.
    blobs: dict[int, tuple[Any, Blob]] = field(default_factory=dict)
    anchored: dict[int, Any] = field(default_factory=dict)  # `Anchor.paths`, if any.
    # Objects that a library keeps in a module, by id, with that module and the path in it.
    of_libraries: dict[int, tuple[str, str]] = field(default_factory=dict)
    places: memory.Places = field(default_factory=memory.Places)
    # Names the anchored memory in which a region of this address and size lies: see `Homes`.
    home_of: Callable[[int, int], Any] = lambda address, size: None


def is_flat(items: Any) -> bool:
    """Whether a sequence holds only atoms, or only tuples of atoms."""
    kinds = set(map(type, items))
    if kinds == {tuple}:
        return ATOMS.issuperset(map(type, itertools.chain.from_iterable(items)))
    return kinds <= ATOMS


def _has_rows(flat: Any) -> bool:
    return type(flat[0]) is tuple


def _shared_rows(flat: Any, is_copied: bool) -> list[int]:
    """The indexes of a blob's tuples that something else refers to. Those have to stay one object."""
    if not _has_rows(flat):
        return []
    return tables.held_elsewhere(flat, holders=2 if is_copied and type(flat) is list else 1)


class Packer(pickle.Pickler):
    """Makes one pack: `add` values, then take its `parts`. `found` has what reducers noted."""

    def __init__(self, packing: Packing) -> None:
        registry.load_tables()
        self._stream = io.BytesIO()
        super().__init__(self._stream, protocol=4)
        self.packing = packing
        self.spans: list[Span] = []
        self.batches: list[ArrayBatch] = []  # The memory of small arrays that is in no span.
        self.found: dict[str, list[Any]] = {}
        self.flat: dict[int, tuple[int, Any, Blob]] = {}
        self.addresses: set[int] = set()  # The numbers in it that may be ids.
        self._by_id: dict[int, Any] = {}  # The objects whose ids those are.
        self._sets: dict[int, Any] = {}
        self._with_layouts: list[bool] = []  # For each value, whether its sets' layouts follow it.
        self._sentinels = sentinels.of_libraries()
        self._span_numbers: dict[int, int] = {}
        self._tables: dict[int, Table] = {}  # By their container's id.
        self._numbers: dict[int, int] = {}  # For all that has been met: PICKLED, or a member's.
        self._next_number = 0
        self._being_saved: list[Table] = []
        self._reducers: dict[type, Any] = {}
        self._reduced = 0  # How many objects have been.
        self._deep_stack: DeepStack | None = None  # While pickle runs on one.
        self._tried: dict[int, tuple[Any, str | None]] = {}
        self.graphs: dict[tuple[str, str], own_pickles.Graph] = {}
        self.carried = own_pickles.Carried()
        self._fixed: dict[int, Any] = {
            key: ("stored", name) for key, name in registry.STORED.items()
        }
        self._fixed.update({key: ("variable", name) for key, name in packing.named.items()})
        self._fixed.update({key: ("library", at) for key, at in packing.of_libraries.items()})
        self._fixed[id(UNPACKING)] = (UNPACKING_ID, "")
        self._fixed[id(packing.namespace)] = (NAMESPACE_ID, "")
        own = redirection.own_streams(packing.work)
        for name in ("__stdout__", "__stderr__", "stdin", "stdout", "stderr"):
            if name not in own:
                # Once the job has its own `stdout`, that is no longer the process's.
                known_as = name if name.strip("_") in own else name.strip("_")
                self._fixed[id(getattr(sys, name))] = ("stream", known_as)

    def note(self, kind: str, value: Any) -> None:
        """Record something for the caller in `found`, such as a warning or a module that is needed."""
        self.found.setdefault(kind, []).append(value)

    def add(self, value: Any) -> Packer:
        """Pickle a value into the pack. Raises `UnsaveableError` if that cannot be done."""
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                self._dump_at_any_depth(value)
                self._dump_layouts()
        except UnsaveableError:
            raise
        except RecursionError:
            raise UnsaveableError("is nested too deeply") from None
        except Exception as error:  # A user's `__getstate__` can raise anything.
            raise UnsaveableError(f"cannot be pickled ({error})") from None
        return self

    def _dump_at_any_depth(self, value: Any) -> None:
        """Pickle a value, and again on a deep stack if it turns out to need one."""
        go_back = self._mark()
        with contextlib.suppress(RecursionError):
            return self._dump_with_ids(value, go_back)
        go_back()
        self._deep_stack = DeepStack()
        try:
            self._deep_stack.run(lambda: self._dump_with_ids(value, go_back))
        finally:
            self._deep_stack = None
        return None

    def _dump_with_ids(self, value: Any, go_back: Callable[[], None]) -> None:
        """Pickle a value, and again if it turns out to hold both an object and that object's id."""
        self.dump(value)
        if self.packing.trial:
            return None
        unknown = self.addresses - self._by_id.keys()
        objects = {**self.objects(), **self._rows_of_blobs()} if unknown else {}
        found = {key: objects[key] for key in unknown if key in objects}
        # An id comes with its object, which cannot be had if it takes that id to make it.
        for by_id in ({**self._by_id, **found}, self._by_id) if found else ():
            go_back()
            self._by_id = by_id
            with contextlib.suppress(RecursionError):
                return self.dump(value)
            self.note("warning", object_ids.NOT_CARRIED)
        return None

    def _rows_of_blobs(self) -> dict[int, Any]:
        flats = (value for _, value, _ in self.flat.values() if _has_rows(value))
        return {id(row): row for flat in flats for row in flat}

    def _mark(self) -> Callable[[], None]:
        """A function that takes back all that is pickled from here on."""
        start, memo = self._stream.tell(), self.memo.copy()
        growing: list[Any] = [self.spans, self.batches, self.flat]
        growing += self._span_numbers, self._tables, self._numbers
        lengths = list(map(len, growing))

        def go_back() -> None:
            self._stream.seek(start)
            self._stream.truncate()
            self.memo, self._being_saved = memo, []
            for record, length in zip(growing, lengths):
                for _ in range(len(record) - length):
                    record.pop() if type(record) is list else record.popitem()

        return go_back

    def _dump_layouts(self) -> None:
        sets, self._sets = () if self.packing.trial else self._sets.values(), {}
        layouts = [(one, layout) for one in sets if (layout := set_order.layout_of(one))]
        self._with_layouts.append(bool(layouts))
        for members in filter(set_order.goes_by_address, sets):
            self.note("set by address", members)
        if layouts:
            self.dump(layouts)
            self._sets = {}

    def _id_reference(self, number: int) -> Any:
        if number in self.packing.anchored:
            return "id", self.packing.anchored[number]
        if number in self._by_id:
            return "id of", self._by_id[number]
        if object_ids.may_be_one(number):
            self.addresses.add(number)
        return None

    def persistent_id(self, value: Any) -> Any:  # noqa: C901, PLR0912
        """A `(kind, key)` reference for what is stored outside the pickle, or None.

        Pickle calls this for every object, so it is not split into further calls. The kinds are
        part of the stored format: `Unpacker.persistent_load` reads them.
        """
        kind = type(value)
        if kind in _NUMBERS:
            # Libraries keep tables by `id()`.
            return self._id_reference(value) if kind is int and value > 1 << 20 else None
        if kind is str or kind is bytes:
            if len(value) >= OWN_PART and (blob := self._blob(value)):
                return blob
            secrets = self.packing.secrets
            if secrets:
                hidden = secrets.hide(value) if kind is str else secrets.hide_bytes(value)
                if hidden != value:
                    return "secret", hidden
            if kind is str and self.packing.work and self.packing.work in value:
                return "path", value.replace(self.packing.work, WORK)
            return None
        if fixed := self._fixed.get(id(value)):
            if fixed[0] in ("variable", "library"):
                self.note(*fixed)
            return fixed
        if id(value) in self.packing.anchored:
            return "anchored", self.packing.anchored[id(value)]
        if id(value) in self._sentinels and sentinels.is_empty(value):
            return "sentinel", (*self._sentinels[id(value)][:2], kind)
        number = self._numbers.get(id(value) >> SPARE_BITS)
        if number is None:
            self._numbers[id(value) >> SPARE_BITS] = PICKLED
        elif number != PICKLED and self._is_loadable(number, value):
            return "member", number
        elif id(value) in self._tables:
            return "same", self._tables[id(value)].empty
        if issubclass(kind, set_order.SETS):
            self._sets[id(value)] = value
        elif kind is Span:
            if id(value) not in self._span_numbers:
                self._span_numbers[id(value)] = len(self.spans)
                self.spans.append(value)
            return "span", self._span_numbers[id(value)]
        elif kind is ArrayBatch:
            self.batches.append(value)
            return "batch", len(self.batches) - 1
        elif kind is Table:  # The last part of its own reference.
            return "same", self._being_saved.pop().early
        if (kind is list or kind is tuple) and len(value) >= _LONG and (blob := self._blob(value)):
            return blob
        if number is None and kind in tables.CONTAINERS and len(value) >= tables.SHORTEST:
            return self._table(value)
        return None

    def _table(self, container: Any) -> Any:
        """Refer to a long container by its columns, if it has any."""
        if not tables.is_worth_a_table(container):
            return None
        if not self._tables:  # These have references of their own.
            named = self._fixed, self._sentinels, self.packing.anchored, self.packing.handles or ()
            self._numbers.update(dict.fromkeys(tables.keys_for(itertools.chain(*named)), PICKLED))
        table = Table(self, self._numbers, self._next_number, container)
        self._tables[id(container)], self._next_number = table, table.end
        self._being_saved.append(table)
        return "table", (table.empty, table.columns, table)

    def _is_loadable(self, number: int, member: Any) -> bool:
        """Whether a member's table is loaded by this point. If not, it takes the member from here."""
        for table in self._being_saved:
            if table.first <= number < table.end:
                table.early[number] = member
                self._numbers[id(member) >> SPARE_BITS] = PICKLED
                return False
        return True

    def _blob(self, value: Any) -> Any:
        """Refer to a long string or flat sequence, which is pickled apart, and only when it changes."""
        if id(value) in self.flat:
            return "blob", self.flat[id(value)][0]
        blob = self._unchanged_blob(value)
        if blob is None and not (isinstance(value, (str, bytes)) or is_flat(value)):
            return None
        shared = _shared_rows(value, is_copied=blob is not None)
        if shared and (type(value) is tuple or len(shared) * 4 > len(value)):
            return None
        if blob is None:
            blob = Blob(pickle.dumps(value, 4))
            if any(secret in blob.data for secret in self.packing.secrets.encoded):
                return None
            if len(blob.data) >= OWN_PART:
                self.packing.blobs[id(value)] = value[:], blob
        numbers = object_ids.among(value, blob.data)
        self.addresses |= numbers
        if any(number in self._by_id or number in self.packing.anchored for number in numbers):
            return None
        number = len(self.flat)
        self.flat[id(value)] = number, value, blob
        if shared:
            return "blob with rows", (number, [(index, value[index]) for index in shared])
        return "blob", number

    def _unchanged_blob(self, value: Any) -> Blob | None:
        """An earlier pack's blob of this value. One that is out of date is forgotten."""
        earlier, blob = self.packing.blobs.get(id(value), (None, None))
        if earlier is value or (
            type(earlier) is type(value) is list
            and len(earlier) == len(value)
            and all(map(operator.is_, earlier, value))
        ):
            return blob
        self.packing.blobs.pop(id(value), None)
        return None

    def reducer_override(self, value: Any) -> Any:
        if self._deep_stack:
            return self._deep_stack.in_the_caller(lambda: self._reduce_or_leave_out(value))
        self._reduced += 1
        if self._reduced % _BETWEEN_DEPTH_CHECKS == 0:
            require_headroom()
        return self._reduce_or_leave_out(value)

    def _reduce_or_leave_out(self, value: Any) -> Any:
        try:
            return self.reduce(value)
        except UnsaveableError:
            if not self.packing.lenient or isinstance(value, type):
                raise
            self.note("missing", value)
            return registry.resolve("builtin.missing"), (registry.type_name(value),)

    def reduce(self, value: Any) -> Any:
        """What `__reduce__` would return for a value, from its adapter if it has one."""
        kind = type(value)
        handles = self.packing.handles
        if handles is not None and id(value) in handles:
            return handles.reduce(self, value)
        if isinstance(value, PurePath) and self.packing.work and self.packing.work in str(value):
            return kind, (str(value),)  # Pickle would take it apart.
        reducer = self.reducer_of(value)
        reduced = reducer(self, value) if reducer else None
        return own_pickles.reduce(self, value, reduce_plainly) if reduced is None else reduced

    def reducer_of(self, example: Any) -> Any:
        """The adapter for an object's type, if any. The first of each type is noted."""
        kind = type(example)
        if kind not in self._reducers:
            found = registry.lookup(registry.REDUCERS, kind)
            if blank_objects.needs_mending(kind):
                found = functools.partial(_adapted_or_mended, found) if found else _mended
            self._reducers[kind] = found or (_mended if own_containers.is_one(kind) else None)
            self.note("type", kind)
            self.note("example", example)
        return self._reducers[kind]

    def why_not(self, value: Any) -> str | None:
        """Why a value could not be added, as the end of "it ...". None if it could."""
        if id(value) not in self._tried:
            self._tried[id(value)] = value, None  # The trial may come to the value's holder again.
            trial = Packer(dataclasses.replace(self.packing, lenient=False, trial=True, blobs={}))
            trial._tried, trial.graphs = self._tried, self.graphs
            try:
                trial.add(value)
            except UnsaveableError as error:
                self._tried[id(value)] = value, str(error)
        return self._tried[id(value)][1]

    def parts(self) -> list[Part]:
        """The finished pack. Its large parts still point at live memory."""
        registry.wait_for_devices()
        small = bytearray()
        large: list[Part] = []

        def place(part: Part) -> list[int]:
            size = memory.size_of([part])
            if size >= OWN_PART:
                large.append(part)
                return [2 + len(large), 0, size]
            small.extend(memory.data_of(part))
            return [2, len(small) - size, size]

        all_spans, shared = self._stored_spans()
        regions, spans, homes = [], [[0, 0]] * len(all_spans), {}
        for number, (region, allocator, members) in enumerate(memory.merge(all_spans)):
            regions.append([*place(region), memory.alignment_of(region), allocator, len(members)])
            if type(region) is memory.Live and (
                home := self.packing.home_of(region.address, region.size)
            ):
                homes[number] = home
            for index in members:
                spans[index] = [number, all_spans[index].address - region.address]
        blobs = [place(blob) for _, _, blob in self.flat.values()]
        contents: dict[str, Any] = {
            "regions": regions,
            "spans": spans,
            "blobs": blobs,
            "work": self.packing.work,
        }
        if self.batches:
            contents["batches"] = [
                [place(Blob(batch.data(without=list(own)))), list(own.items())]
                for batch, own in zip(self.batches, shared)
            ]
        if any(self._with_layouts):
            contents["layouts"] = self._with_layouts
        if homes:
            contents["homes"] = place(Blob(pickle.dumps(homes, 4)))
        index_part = json.dumps(contents).encode()
        return [Blob(index_part), Blob(self._stream.getvalue()), Blob(bytes(small)), *large]

    def every_span(self) -> list[Span]:
        """The memory of each array in the pack, also of those in batches."""
        return self.spans + [b.span_of(owner) for b in self.batches for owner in b.owners]

    def _stored_spans(self) -> tuple[list[Span], list[dict[int, int]]]:
        """The spans, with one for each array of a batch that shares its memory.

        Also gives, for each batch, the numbers of those spans by their arrays' indexes.
        """
        spans, shared = self.spans[:], []
        for batch, indexes in zip(self.batches, array_batches.sharing(self.batches, self.spans)):
            if self.packing.anchored:
                sizes = itertools.repeat(batch.size)
                homes = map(self.packing.home_of, batch.addresses.tolist(), sizes)
                indexes = sorted({*indexes, *itertools.compress(itertools.count(), homes)})
            shared.append(dict(zip(indexes, itertools.count(len(spans)))))
            spans += [batch.span_of(batch.owners[index]) for index in indexes]
        return spans, shared

    def size(self) -> int:
        """About how many bytes the pack has."""
        spans, shared = self._stored_spans()
        parts: list[Part] = [region for region, _, _ in memory.merge(spans)]
        parts += [blob for _, _, blob in self.flat.values()]
        alone = sum((len(b.owners) - len(own)) * b.size for b, own in zip(self.batches, shared))
        return self._stream.tell() + memory.size_of(parts) + alone

    def objects(self) -> dict[int, Any]:
        """Everything that was pickled, by id."""
        return {id(value): value for group in self._held() for value in group}

    def objects_of(self, is_wanted: Callable[[type], bool]) -> list[Any]:
        """Those of `objects` whose type is wanted. Some may be repeated."""
        found: list[Any] = []
        for group in self._held():
            if wanted := set(filter(is_wanted, set(map(type, group)))):
                found += itertools.compress(group, map(wanted.__contains__, map(type, group)))
        return found

    def _held(self) -> Iterator[list[Any]]:
        yield [value for _, value in self.memo.copy().values()]
        yield [value for _, value, _ in self.flat.values()]
        for table in self._tables.values():
            yield from ([table.container], *table.held)


def reduce_plainly(value: Any) -> Any:
    """Reduce a value as pickle itself would."""
    try:
        custom = copyreg.dispatch_table.get(type(value))
        return custom(value) if custom else value.__reduce_ex__(4)
    except Exception:
        raise UnsaveableError(
            f"holds a {registry.type_name(value)}, which cannot be pickled"
        ) from None


def _adapted_or_mended(adapter: Any, packer: Packer, value: Any) -> Any:
    """An adapter may leave some of its objects to pickle, as that of torch's modules does."""
    reduced = adapter(packer, value)
    return _mended(packer, value) if reduced is None else reduced


def _mended(packer: Packer, value: Any) -> Any:
    reduced = own_pickles.reduce(
        packer, value, lambda v: blank_objects.mended(v, reduce_plainly(v))
    )
    if own_containers.is_one(type(value)):
        return own_containers.with_items_as_they_are(value, reduced)
    return reduced


def why_unsaveable(value: Any, packing: Packing) -> str | None:
    """Try to pack a value. Returns why it fails, as the end of "it ...", or None if it works."""
    trial = Packing(packing.namespace, named=packing.named, handles=packing.handles, trial=True)
    trial.anchored, trial.work = packing.anchored, packing.work
    try:
        Packer(trial).add(value)
    except UnsaveableError as error:
        return str(error)
    return None


def device_memory_of(variables: Mapping[str, Any], packing: Packing) -> dict[str, list[Any]]:
    """For each variable that has memory on a device, the owners of that memory."""
    found = {}
    for name in sorted(variables):
        packer = Packer(
            Packing(packing.namespace, handles=packing.handles, lenient=True, trial=True)
        )
        with contextlib.suppress(UnsaveableError):
            packer.add(variables[name])
        if owners := [span.owner for span in packer.spans if span.device]:
            found[name] = owners
    return found
