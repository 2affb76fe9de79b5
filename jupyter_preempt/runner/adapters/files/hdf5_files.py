"""Saves an open HDF5 file as its path, and each object in it as its name."""

from __future__ import annotations

import os
import re
import weakref
from typing import Any

import h5py

from ...state import files
from ...state.open_files import ClosedFile, FileAdapter, adapts
from ...state.packing import UNPACKING, Packer
from ...state.registry import UnsaveableError, reduces, stored
from ...state.unpacking import Purpose, Unpacking
from ...system import proc
from .hdf5_superblock import clear_status

_OBJECTS = (h5py.File, h5py.Group, h5py.Dataset, h5py.Datatype)
_OWN_ATTRIBUTES = ("_id", "_dxpl", "_cache_props", "_readonly", "_libver", "_local")


class _Opening:
    """One opening of a file. Its objects must share it, since closing the file closes them."""

    def __init__(self, file: Any) -> None:
        self.file = file


def _id_of(value: Any) -> Any:
    return value._id if isinstance(value, h5py.AttributeManager) else value.id


def _file_of(value: Any) -> Any:
    return h5py.File(h5py.h5i.get_file_id(_id_of(value)))


@reduces(_Opening)
def _opening(packer: Packer, opening: _Opening) -> Any:
    file = opening.file
    if file.driver != "sec2":
        raise UnsaveableError(f"holds an HDF5 file with the driver {file.driver}")
    if file.mode != "r":
        file.flush()
    access = file.id.get_access_plist()
    options = dict(zip(("rdcc_nslots", "rdcc_nbytes", "rdcc_w0"), access.get_cache()[1:]))
    options.update(mode=file.mode, libver=file.libver)
    if hasattr(access, "get_file_locking") and not access.get_file_locking()[0]:
        options["locking"] = False
    path = files.path_to(file.id.get_vfd_handle(), file.filename)
    return _open_again, (UNPACKING, path, file.id.id, options, file.userblock_size, file.swmr_mode)


@stored("hdf5.opening")
def _open_again(
    unpacking: Unpacking, path: str, number: int, options: dict[str, Any], start: int, swmr: bool
) -> Any:
    if unpacking.purpose is Purpose.PULL:
        return None
    opened = unpacking.revived.setdefault("hdf5", weakref.WeakValueDictionary())
    if (path, number) in opened and opened[path, number].valid:
        return h5py.File(opened[path, number])
    reads = options["mode"] == "r"
    if not reads and not _is_open_here(path):
        clear_status(path, start)
    file = h5py.File(path, swmr=swmr and reads, **options)
    if swmr and not reads:
        file.swmr_mode = True
    opened[path, number] = file.id
    return file


def _is_open_here(path: str) -> bool:
    return any(file.path == os.path.realpath(path) for file in proc.written_files(os.getpid()))


@adapts(*_OBJECTS, h5py.AttributeManager)
@stored("hdf5.object")
class _Object(FileAdapter):
    is_opaque = True

    def is_open(self, value: Any) -> bool:
        return bool(_id_of(value).valid)

    def writes(self, value: Any) -> bool:
        return bool(_file_of(value).mode != "r")

    def path(self, value: Any) -> str:
        file = _file_of(value)
        if file.driver == "fileobj" and (name := re.search("name='(.*)'>", file.filename)):
            return os.path.realpath(name[1])  # HDF5 gives only the `repr` of the object.
        return proc.path_of(file.id.get_vfd_handle()) if file.driver == "sec2" else ""

    def role(self, value: Any) -> str:
        return os.fsdecode(h5py.h5i.get_name(_id_of(value)) or b"")

    def state(self, packer: Packer, value: Any) -> Any:
        name = h5py.h5i.get_name(_id_of(value))
        if name is None:
            raise UnsaveableError("holds an HDF5 object that has no name in its file")
        file = _file_of(value)
        opening = next(
            (o for o in packer.found.get("hdf5", ()) if o.file.id.id == file.id.id), None
        )
        if opening is None:
            packer.note("hdf5", opening := _Opening(file))
        own = {} if type(value).__module__.startswith("h5py.") else vars(value)
        return opening, name, {k: v for k, v in own.items() if k not in _OWN_ATTRIBUTES}

    def restore(self, value: Any, state: Any) -> None:
        file, name, attributes = state
        found = file if isinstance(value, h5py.File) else file[name]
        vars(value).clear()
        vars(value).update(vars(found.attrs if isinstance(value, h5py.AttributeManager) else found))
        vars(value).update(attributes)

    def reduce_closed(self, value: Any) -> Any:
        return ClosedFile, (f"closed {type(value).__name__}",)

    def let_go(self, value: Any) -> None:
        self.finish(value)

    def finish(self, value: Any) -> None:
        if self.is_open(value):
            _file_of(value).close()
