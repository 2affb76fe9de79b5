"""Keeps what a rented machine has written from being run on the user's own machines."""

from __future__ import annotations

from collections.abc import Sequence

from ...formats.errors import PreemptError
from ...model.machines import Machines
from ...model.records import JobRecord
from ...model.spec import Spec
from ...store.jobs import Store

_WHY = "A checkpoint is code that the machine which wrote it can choose."


def has_been_with_a_stranger(store: Store, job: JobRecord) -> bool:
    """Whether the job has run on a rented machine that the user has not trusted."""
    folder = store.folder(job.id)
    machines = Machines(folder.path).all
    if job.spec.trust or not any(m.worker and not m.is_trusted for m in machines):
        return False
    # SkyPilot's are entered before there is one.
    return bool(folder.layout.attempt_numbers() or any(folder.layout.checkpoints.glob("*.json")))


def refuse_if_imported(job: JobRecord, what: str) -> None:
    """An imported job has only its results, and none of its code is ever run as a job."""
    if job.is_imported:
        raise PreemptError(
            f"Job {job.name} was imported, so it cannot {what}. Pull its results, and submit a cell "
            "that uses them."
        )


def check_moves(places: Sequence[Spec], comes_from_a_stranger: bool, whose: str) -> None:
    """Raise if a job could go from a stranger's machine to one of these, in their order."""
    for spec in places:
        if comes_from_a_stranger and not (spec.rents or spec.trust):
            raise PreemptError(
                f"This would load {whose} from a rented machine on the {spec.backend} backend. {_WHY} "
                "If you trust that machine, add --trust."
            )
        comes_from_a_stranger = comes_from_a_stranger or spec.is_a_strangers
