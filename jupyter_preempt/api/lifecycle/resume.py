"""Resumes a job that has ended, perhaps with other options or somewhere else."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from ...capture.credentials import Credentials
from ...environments.provision import Tell
from ...formats.checkpoints import FINAL
from ...formats.errors import PreemptError
from ...formats.secrets import Secrets
from ...model import records
from ...model.hosts import this_host
from ...model.options import BACKEND_OWN, overlay
from ...model.profiles import load_profiles
from ...model.records import Announcement, JobRecord, Place, changed
from ...model.spec import Spec
from ...model.units import format_duration
from ...store.jobs import JobFolder, Store
from ...store.private import Private
from ...store.reports import Reports
from ...supervisor import fallback
from ...supervisor.daemon import ensure_running
from ...supervisor.targets import client_of, download_checkpoints, link_of
from ...sync.bucket_access import SET_ASIDE
from ..targets import placement, trust
from ..targets.provision import WorkerPreparation
from . import control, waiting

_BELONGS_TO_A_PROFILE = {
    "backend",
    "setup",
    "scratch",
    "control_socket",
    "price",
    "on_demand_price",
    "torch_build",
    "trust",
    *BACKEND_OWN,
}
_AWS_IDENTITY = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_PROFILE")
_SHAPES_THE_WORKER = (
    *("backend", "host", "workdir", "control_socket", "setup", "scratch", "storage", "template"),
    *("python", "requirements", "image", "gpus", "torch_build"),
    *("volume", "context", "namespace", "node_selector", "tolerations", "pull_secrets", "spot"),
)


def resume(
    store: Store, job_id: str, on: str | None, options: Mapping[str, Any], tell: Tell
) -> None:
    """Queue an ended job again, on profile `on` if given, and wait until its cluster has it."""
    requeue(store, job_id, on, options, tell)
    ensure_running(store)
    waiting.wait_until_delivered(store, job_id, tell)


def requeue(
    store: Store,
    job_id: str,
    on: str | None,
    options: Mapping[str, Any],
    tell: Tell,
) -> None:
    """Make a job queued again.

    With `on`, an active job is cancelled once its new place is ready.
    """
    folder = store.folder(job_id)
    if trouble := store.trouble():
        raise trouble
    job = waiting.wait_until(store, job_id, lambda job: not job.is_halted, timeout=60)
    trust.refuse_if_imported(job, "be resumed")
    if job.is_halted:
        raise PreemptError(
            f"The cancel of job {job.name} is not recorded yet. `preempt why {job.id}` says what "
            "holds that up."
        )
    if job.active and not on:
        raise PreemptError(
            f"Job {job.name} is {job.state} already. To change its options, cancel it first, or give "
            "--on."
        )
    # Reading these raises if a newer release has written them.
    folder.bundle.manifest()
    Reports(folder).safe()
    _refuse_if_finished(store, job)
    if not job.active:
        placement.check_room(store)
    places, private = _new_places(store, job, on, options, tell)
    _refuse_if_not_portable(job, folder, places[0])
    if job.active and control.cancel(store, job_id, before_resume=True).active:
        raise PreemptError(
            f"Job {job.name} has not left {job.profile} yet, so it is not started elsewhere. Try "
            "again once `preempt show` has it as cancelled."
        )
    with store.holding(job_id) as job:
        if job.active:
            raise PreemptError(f"Job {job.name} has been resumed meanwhile.")
        _refuse_if_finished(store, job)
        _refuse_if_not_portable(job, folder, places[0])
        is_doubtful = trust.has_been_with_a_stranger(store, job)  # It may have begun meanwhile.
        trust.check_moves([place.spec for place in places], is_doubtful, "a checkpoint")
        job, notes = fallback.moved(store, job, places[0])
        for text in notes:
            tell(text)
        _drop_damaged_results(store, job)
        private.write(store.private_file(job_id))
        store.write(
            changed(
                job,
                state=records.QUEUED,
                message="",
                ending=None,
                findings=[],
                waiting_since=None,
                fallbacks=places[1:],
                announcement=Announcement() if private.webhook else None,
                host=this_host(store.root),
                settled_attempts=len(folder.layout.attempt_numbers()),
                settled_launches=len(job.launches),
            )
        )


def _refuse_if_finished(store: Store, job: JobRecord) -> None:
    download_checkpoints(store, job, FINAL)
    if store.folder(job.id).checkpoints.finished():
        raise PreemptError(
            f"Job {job.name} has finished. To run more, edit its cell and submit it with "
            f"--from {job.id}."
        )


def _refuse_if_not_portable(job: JobRecord, folder: JobFolder, place: Place) -> None:
    if not (fallback.shares_its_folder(job, place) or fallback.is_portable(job, folder)):
        raise PreemptError(
            f"Job {job.name} is a command, which goes on from the files that it left where it "
            "ran. Resume it there, or submit it anew."
        )


def _new_places(
    store: Store, job: JobRecord, on: str | None, options: Mapping[str, Any], tell: Tell
) -> tuple[list[Place], Private]:
    """Check and prepare the place where the job resumes, and then each of its fallbacks."""
    folder = store.folder(job.id)
    manifest = folder.bundle.manifest()
    wanted, private = _wanted_places(job, on, store.private(job.id))
    # An option that no profile takes is given to all, so that their checks refuse it.
    untaken = [key for key in options if not any(placement.takes(s, key) for *_, s in wanted)]
    used = sum(attempt.seconds for attempt in Reports(folder).attempts())
    places: list[Place] = []
    for before, name, spec in wanted:
        spec = _with_options(spec, options, untaken)
        specs = [*(place.spec for place in places), spec]
        trust.check_moves(specs, trust.has_been_with_a_stranger(store, job), "a checkpoint")
        if spec.gpus != before.spec.gpus and "ranks" not in options:
            spec = placement.with_ranks(spec, manifest)
        spec, notes = _with_time_left(spec, used, "max_time" in options)
        spec, private = _with_secrets(spec, private, options.get("secret", ()))
        spec = placement.within_limits(spec)
        notes += placement.check(store, name, spec, private.environment)
        place = changed(before, profile=name, spec=spec)
        provision = None
        if _needs_preparing(before.spec, spec, on, options):
            client = client_of(store, private.environment)
            provision = WorkerPreparation(job.id, spec, manifest, client)
            notes += provision.notes
        for text in notes:
            tell(f"On {name}: {text}" if places else text)
        places.append(provision.ready(place, tell, job.worker.fingerprints) if provision else place)
    for text in placement.check_fallbacks([(p.profile, p.spec) for p in places], manifest):
        tell(text)
    return places, private


def _wanted_places(
    job: JobRecord, on: str | None, private: Private
) -> tuple[list[tuple[Place, str, Spec]], Private]:
    """For each profile to run on: the place that it replaces, its name, and the job's spec there."""
    if not on:
        places = [(p, p.profile, _with_todays_allowance(p)) for p in (job.place, *job.fallbacks)]
        return places, Private(private.secrets, _with_fresh_keys(private), private.webhook)
    found = placement.resolve_all(on, {})
    wanted = [(job.place, name, _spec_on(job.spec, there)) for name, there in found]
    # Another backend needs this shell's variables, such as where Slurm's commands are.
    environment = {**_with_fresh_keys(private), **placement.inherited_environment()}
    return wanted, Private(private.secrets, environment, found[0][1].webhook or private.webhook)


def _with_todays_allowance(place: Place) -> Spec:
    """The job keeps its options, but its machines get only the credentials that are allowed now."""
    if place.spec.backend != "skypilot" or not (now := load_profiles().options.get(place.profile)):
        return place.spec
    return changed(place.spec, machine_credentials=now.get("machine_credentials", []))


def _with_fresh_keys(private: Private) -> dict[str, str]:
    """The job's environment, with this shell's credentials for buckets in place of its own."""
    environment, now = dict(private.environment), placement.inherited_environment()
    if now.keys() & {"AWS_ACCESS_KEY_ID", "AWS_PROFILE"}:
        environment = {n: v for n, v in environment.items() if n not in _AWS_IDENTITY}
    fresh = (*_AWS_IDENTITY, SET_ASIDE)
    return environment | {name: value for name, value in now.items() if name.startswith(fresh)}


def _with_options(spec: Spec, options: Mapping[str, Any], untaken: Sequence[str]) -> Spec:
    given = {k: v for k, v in options.items() if k in untaken or placement.takes(spec, k)}
    return Spec(**overlay({key: getattr(spec, key) for key in spec.model_fields_set}, given))


def _needs_preparing(before: Spec, spec: Spec, on: str | None, options: Mapping[str, Any]) -> bool:
    """Whether the worker's environment, image or inputs have to be made ready again."""
    if "requirements" in options or (on and spec.template):  # The file may have been edited.
        return True
    return any(getattr(spec, name) != getattr(before, name) for name in _SHAPES_THE_WORKER)


def _spec_on(spec: Spec, there: Spec) -> Spec:
    """The job's spec, with what belongs to its old profile replaced by the new profile's."""
    dropped = set(_BELONGS_TO_A_PROFILE)
    if (there.away, there.host) != (spec.away, spec.host) or spec.image:
        dropped.add("python")
    if not there.has_a_price:
        dropped.add("max_cost")
    kept = {name: getattr(spec, name) for name in spec.model_fields_set - dropped}
    own = {name: getattr(there, name) for name in there.model_fields_set - {"data"}}
    return Spec(**overlay(kept, own))


def _with_secrets(spec: Spec, private: Private, renewed: Sequence[str]) -> tuple[Spec, Private]:
    credentials = Credentials(n for n in spec.secret if n not in private.secrets or n in renewed)
    env = credentials.sift(spec.env)
    secrets = {**private.secrets, **credentials.values}
    hidden = {name: Secrets(secrets).hide(value or "") for name, value in env.items()}
    return changed(spec, env=hidden), dataclasses.replace(private, secrets=secrets)


def _drop_damaged_results(store: Store, job: JobRecord) -> None:
    final = store.folder(job.id).checkpoints.path(FINAL)
    if final.exists() and (transfers := link_of(store, job)):
        transfers.ask("remove", paths=[f"{transfers.site.folder(job.id)}/checkpoints/{final.name}"])
    final.unlink(missing_ok=True)


def _with_time_left(spec: Spec, used: float, asked: bool) -> tuple[Spec, list[str]]:
    if spec.max_time is None or spec.max_time - used > min(60, spec.max_time / 10):
        return spec, []
    if asked:
        raise PreemptError(
            f"--max-time counts all attempts, and the job has run for {format_duration(used)} "
            "already. Give a longer time."
        )
    note = (
        f"The job has used up its --max-time, and is given {format_duration(spec.max_time)} more."
    )
    return changed(spec, max_time=used + spec.max_time), [note]
