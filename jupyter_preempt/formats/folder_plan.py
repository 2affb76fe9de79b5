"""What a bundle says about the job's working folder. Names are relative to that folder's root."""

from __future__ import annotations

from pathlib import Path
from typing import TypedDict

MIRROR = "mirror"  # The working folder is below this, as deep as `..` leads up from it.
LEVELS_ABOVE = 3
ALIAS = "././"  # How the target begins of a link that a resume has made for a name from the clock.
# A checkpoint has these among its files, and they are not the user's.
CARRIED_OUTPUTS, WRITERS = RUNNERS_FOLDERS = ".preempt-outside", ".preempt-writers"


class FolderPlan(TypedDict, total=False):
    """The `workdir` of `bundle.json`. A job of release 0.1.0 has only the first three keys."""

    origin: str  # The folder on the client that the working folder mirrors.
    cwd: str  # The job's directory in it.
    large: list[str]  # What the code names but is too large for the bundle.
    crowded: list[str]  # The bundle's folders that have so many files that they are linked.
    data: list[str]  # The places of `--data`.
    missing: list[str]  # What a worker that cannot see `origin` does not have.
    partial: bool  # Whether anything is linked or missing because of its size.
    submitted: int  # When, in nanoseconds since the epoch.
    in_place: dict[str, list[int]]  # The first bundles have this in place of `large`.


class Listing(TypedDict):
    """`entries.json`: the entries that the bundle's `files/` cannot hold."""

    folders: list[str]  # Those that have no file of the bundle in them.
    symlinks: dict[str, str]  # The target of each.
    linked: dict[str, list[str]]  # By folder: the entries that are read where they are.


def root_in(folder: Path, plan: FolderPlan) -> Path:
    """The working folder of a job that has this folder, or this scratch folder."""
    if "submitted" not in plan:  # Release 0.1.0.
        return folder / "work"
    names = ("_",) * (LEVELS_ABOVE + 1) + Path(plan["origin"]).parts[1:]
    return folder.joinpath(MIRROR, *names[-LEVELS_ABOVE - 1 :])


def large_inputs(plan: FolderPlan) -> list[str]:
    """What has to be sent, apart from the bundle, to a worker that cannot see the client's files."""
    return plan["large"] if "large" in plan else list(plan["in_place"])
