"""Carries out what the rules decide about one job. Intent is written before each outside action."""

from __future__ import annotations

import os
import time
import uuid

from ..backends import backend_named
from ..formats.bundle import ORIGIN
from ..formats.checkpoints import FINAL
from ..formats.errors import PreemptError
from ..model import costs, records, rules
from ..model.machines import Machines
from ..model.observations import Ended, Observation, Pending, Running, Unreachable
from ..model.records import Ending, JobRecord, Launch, changed
from ..store.jobs import NoSuchJobError, Store
from ..store.reports import Reports
from ..transport import LoginNeededError, NoAnswerError, RefusedError
from ..transport.base import NotNowError
from . import fallback, webhook
from .targets import download_checkpoints, target_of, write_settings

BACKEND_FAILURE = "The supervisor cannot use the"


class Steps:
    """Applies the rules to one job, and carries out their decision."""

    def __init__(self, store: Store, reports: Reports, has_turn: bool = True) -> None:
        self._store = store
        self._reports = reports
        self._has_turn = has_turn

    def advance(self, polled: JobRecord, seen: Observation | None) -> None:
        """Record what a poll has seen of the job, decide on the next action, and take it."""
        if not polled.active and polled.announcement:
            webhook.announce(self._store, polled)
            return
        as_it_is = rules.Show(polled.state, polled.message)
        if (
            polled.active
            and self._with_seen(polled, seen) == polled
            and self.decide(polled, seen) == as_it_is
        ):
            return
        with self._store.holding(polled.id) as job:
            if not (job.active or job.announcement):
                self._store.unmark(job.id)
            elif job.active and job.launch == polled.launch:
                updated = self._with_seen(job, seen)
                action = self.decide(updated, seen)
                if isinstance(action, rules.Show):  # One write, or a reader sees half the news.
                    updated = changed(updated, state=action.state, message=action.message)
                job = self._act(job if updated == job else self._store.write(updated), action)
                if polled.launch and job.active and not job.launch:
                    self._act(job, self.decide(job, None))

    def show(self, polled: JobRecord, message: str) -> None:
        """Say why a job cannot be advanced, and change nothing else."""
        if polled.active and polled.message != message:
            with self._store.holding(polled.id) as job:
                if job.active:
                    self._store.write(changed(job, message=message))

    def _with_seen(self, job: JobRecord, seen: Observation | None) -> JobRecord:
        if seen is None:
            return job
        since = None
        if isinstance(seen, Unreachable) or (isinstance(seen, Running) and seen.silent):
            reported = [attempt.last_seen or 0 for attempt in self._reports.attempts()[-1:]]
            known = max(job.launches[-1].made, seen.heard or 0, *reported)
            since = job.stale_since or min(known, time.time())
        needs_login = isinstance(seen, Unreachable) and seen.needs_login
        job = changed(job, needs_login=needs_login, stale_since=since)
        if isinstance(seen, Pending | Running | Ended):
            job = changed(job, findings=list(seen.findings))
        if isinstance(seen, Pending | Running):
            waits = job.fallbacks and rules.has_no_room(seen)
            job = changed(job, waiting_since=(job.waiting_since or time.time()) if waits else None)
            return changed(job.with_launch(handle=seen.handle), queue=seen.queue)
        return job

    def decide(self, job: JobRecord, seen: Observation | None) -> rules.Action:
        """Gather the facts about the job, and ask the rules what to do."""
        parent_state = None
        if job.awaits_parent and job.parent:
            try:
                parent_state = self._store.read(job.parent).state
            except NoSuchJobError:
                parent_state = None
        attempts = self._reports.attempts()
        facts = rules.Facts(
            attempts,
            self._reports.final() is not None,
            seen,
            parent_state,
            self._cost(job) if job.spec.max_cost else None,
            self._has_turn,
            not job.fallbacks or self._can_move(job),
        )
        return rules.next_action(job, facts, time.time())

    def _cost(self, job: JobRecord) -> costs.Cost | None:
        machines = Machines(self._store.folder(job.id).path).all
        return costs.cost_of(job, self._reports.attempts(), machines, time.time())

    def _can_move(self, job: JobRecord) -> bool:
        here = fallback.shares_its_folder(job, job.fallbacks[0])
        return here or fallback.is_portable(job, self._store.folder(job.id))

    def _act(self, job: JobRecord, action: rules.Action) -> JobRecord:
        write = self._store.write
        backend = backend_named(job.spec.backend)
        match action:
            case rules.Show(state, message) if (state, message) != (job.state, job.message):
                return write(changed(job, state=state, message=message))
            case rules.Close(outcome, state, message):
                if state:
                    backend.release(target_of(self._store, job))
                began = len(self._reports.attempts()) > job.settled_attempts
                state = state or (records.RECOVERING if began else job.state)
                job = job.with_launch(ended=outcome)
                if outcome == rules.LOST:  # It may yet arrive, when nobody is watching the job.
                    write_settings(self._store, job)
                    backend.fence_launch(target_of(self._store, job, job.launches[-1]))
                return write(changed(job, state=state, message=message, queue=None))
            case rules.Start():
                return self._start(job)
            case rules.Stop(state, message, force):
                ending = job.ending or Ending(state=state, message=message, asked=time.time())
                job = write(changed(job, ending=ending))
                backend.cancel(target_of(self._store, job), force)
                return write(changed(job, ending=changed(ending, signalled=time.time())))
            case rules.Move(because):
                return self._move(job, because)
            case rules.Grow(mem, message):
                backend.release(target_of(self._store, job))
                job = changed(
                    job.with_launch(ended=records.FAILED), spec=changed(job.spec, mem=mem)
                )
                return write(self._afresh(job, message))
            case rules.Kill(worker):
                backend.evict(target_of(self._store, job), worker, notice=False)
        return job

    def _afresh(self, job: JobRecord, *notes: str) -> JobRecord:
        """Reset the job as a resume does, so that its past counts towards no limit of restarts."""
        attempts = len(self._reports.attempts())
        return changed(
            job,
            state=records.RECOVERING if attempts else records.QUEUED,
            message="",
            notes=[*job.notes, *notes],
            ending=None,
            queue=None,
            waiting_since=None,
            findings=[],
            settled_attempts=attempts,
            settled_launches=len(job.launches),
        )

    def _move(self, job: JobRecord, because: str) -> JobRecord:
        write = self._store.write
        place, *rest = job.fallbacks
        if not self._can_move(job):  # It began to run just as it was taken out of the queue.
            return write(changed(job, ending=None, waiting_since=None))
        try:
            job, notes = fallback.moved(self._store, job, place)
        except (NoAnswerError, RefusedError) as error:
            time.sleep(5)
            message = f"Its checkpoints cannot be fetched for the move to {place.profile}. {error}"
            return write(changed(job, message=message))
        note = f"It has moved to {place.profile}, because {because}."
        return write(self._afresh(changed(job, fallbacks=rest), note, *notes))

    def with_new_launch(self, job: JobRecord, mark: str) -> JobRecord:
        """Add a launch to the job's stored record. The caller then submits it."""
        spec = job.spec
        launch = Launch(tag=f"{job.id}-{mark}", made=time.time())
        if spec.price and not spec.rents:
            on_demand = spec.on_demand_price and spec.on_demand_price * spec.nodes
            launch = changed(launch, price=spec.price * spec.nodes, on_demand=on_demand)
        if spec.price and spec.max_cost and (cost := self._cost(job)):
            ran = sum(attempt.seconds for attempt in self._reports.attempts())
            launch = changed(launch, affords=ran + costs.seconds_afforded(spec.max_cost, cost))
        job = changed(job, launches=[*job.launches, launch], awaits_parent=False, message="")
        write_settings(self._store, job)
        return self._store.write(job)

    def _start(self, job: JobRecord) -> JobRecord:
        store = self._store
        write = self._store.write
        if job.awaits_parent and job.parent:
            try:
                download_checkpoints(store, store.read(job.parent), FINAL)
                origin = store.folder(job.id).bundle.origin.folder
                store.folder(job.parent).checkpoints.lend(FINAL, origin, ORIGIN)
            except NoAnswerError as error:
                time.sleep(5)
                return write(unanswered(job, error))
            except PreemptError as error:
                message = f"Cannot take the results of job {job.parent}: {error}."
                return write(changed(job, state=records.FAILED, message=message))
        job = self.with_new_launch(job, uuid.uuid4().hex[:8])
        try:
            handle = backend_named(job.spec.backend).submit(target_of(store, job))
        except NotNowError as error:
            return write(put_off(job, error))
        except NoAnswerError as error:
            # It may have been accepted. The next poll looks for its tag.
            return write(unanswered(job.with_launch(made=time.time()), error))
        except RefusedError as error:
            job = job.with_launch(ended=records.FAILED)
            return write(changed(job, state=records.FAILED, message=str(error)))
        except Exception as error:  # A fault in the backend. The outcome is unknown here too.
            write(changed(job, message=backend_failure(store, job, error)))
            raise
        return write(job.with_launch(handle=handle))


def backend_failure(store: Store, job: JobRecord, error: Exception) -> str:
    """What the user is told while a job's backend cannot be loaded, or raises an unexpected error."""
    cause = str(error) if isinstance(error, PreemptError) else f"{error!r}."
    return (
        f"{BACKEND_FAILURE} {job.spec.backend} backend: {cause} See "
        f"{store.root}/supervisors/log. Once that is fixed, end process {os.getpid()}, and the "
        "next command starts a new supervisor."
    )


def put_off(job: JobRecord, error: NotNowError) -> JobRecord:
    """Return the record with its new launch closed. Of several such in a row, only the last is kept."""
    *earlier, last = job.with_launch(ended=rules.PUT_OFF, made=time.time()).launches
    if len(earlier) > job.settled_launches and earlier[-1].ended == rules.PUT_OFF:
        earlier.pop()
    return changed(job, launches=[*earlier, last], message=f"{error} It is tried again.")


def unanswered(job: JobRecord, error: NoAnswerError) -> JobRecord:
    """Return the record with a note that its backend has not answered."""
    return changed(job, message=str(error), needs_login=isinstance(error, LoginNeededError))
