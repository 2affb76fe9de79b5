"""Builds a job's working folder from its bundle, its inputs and the notebook's folder."""

from __future__ import annotations

import os
import shutil
from collections.abc import Container, Iterator
from pathlib import Path

from ...formats.bundle import Bundle
from ...formats.folder_plan import FolderPlan
from ...formats.json_files import read_json
from .links import (
    FOLDER,
    LINK,
    Links,
    Original,
    is_disguised,
    is_ours,
    stamp_of,
    target_for,
    target_of,
)


def build(
    links: Links, bundle: Bundle, plan: FolderPlan, inputs: dict[str, str], away: bool
) -> None:
    """Fill a new folder. `inputs` has the source of each large input, by its name in the folder."""
    os.makedirs(links.root)
    if bundle.files.exists():
        _copy_from_bundle(str(bundle.files), links.root, links, set(plan["crowded"]))
    listing = read_json(bundle.listing)
    for name in listing["folders"]:
        if not os.path.lexists(path := links.open_the_way_to(name)):
            os.mkdir(path)
    for name, target in listing["symlinks"].items():
        os.symlink(target, links.open_the_way_to(name))
    for name, source in sorted(inputs.items(), reverse=True):
        _merge(links, links.open_the_way_to(name), source)
    # A folder of that name on another machine is not the notebook's.
    for name, entries in () if away else listing["linked"].items():
        folder = os.path.normpath(os.path.join(links.root, name))
        _link_entries(links, folder, os.path.normpath(f"{plan['origin']}/{name}"), set(entries))


def _copy_from_bundle(source: str, place: str, links: Links, crowded: Container[str]) -> None:
    for entry in sorted(os.scandir(source), key=lambda entry: entry.name):
        path = f"{place}/{entry.name}"
        if not entry.is_dir():
            shutil.copy2(entry.path, path)
        elif links.name_of(path) in crowded:
            os.symlink(target_for(entry.path), path)
        else:
            os.mkdir(path)
            _copy_from_bundle(entry.path, path, links, crowded)


def _merge(links: Links, place: str, source: str) -> None:
    """Make `source` appear at `place`, around what is there already."""
    if not os.path.lexists(place):
        os.symlink(target_for(os.path.realpath(source)), place)
    elif os.path.isdir(place) and os.path.isdir(source):
        links.open_up(place)
        for name in os.listdir(place):
            if os.path.isdir(f"{source}/{name}") and not os.path.islink(f"{source}/{name}"):
                _merge(links, f"{place}/{name}", f"{source}/{name}")
        _link_entries(links, place, os.path.realpath(source), set(os.listdir(source)))


def _link_entries(links: Links, place: str, source: str, names: set[str]) -> None:
    if not os.access(f"{source}/.", os.R_OK):
        return
    links.open_the_way_to(links.name_of(f"{place}/entry"))
    names = names - set(os.listdir(place))
    for entry in sorted(os.scandir(source), key=lambda entry: entry.name):
        if entry.name in names:
            path = f"{place}/{entry.name}"
            os.symlink(links.target_in_place_of(entry, path), path)


def originals_in(folder: Path, prefix: str = "") -> Iterator[tuple[str, Original]]:
    """Describe each entry of a folder that has just been built."""
    for entry in os.scandir(folder):
        name = prefix + entry.name
        target = target_of(entry.path) if entry.is_symlink() else ""
        if is_disguised(target):
            yield name, Original(LINK, target)
        elif target or not entry.is_dir():
            yield name, Original(stamp_of(entry.stat(follow_symlinks=False)), target)
        else:
            yield name, Original(FOLDER)
            yield from originals_in(Path(entry.path), f"{name}/")


def our_links_in(folder: str) -> Iterator[str]:
    """The paths of the links to originals in a working folder."""
    for entry in os.scandir(folder):
        if not entry.is_symlink():
            yield from our_links_in(entry.path) if entry.is_dir() else ()
        elif is_ours(target_of(entry.path)):
            yield entry.path
