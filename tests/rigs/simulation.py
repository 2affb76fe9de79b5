"""The supervisor's own steps and rules, between a simulated clock, store and scheduler.

As in the runner, a launch starts an attempt only if the job's settings name it, and a new attempt ends the last.
"""

import contextlib
import random
from dataclasses import dataclass
from types import SimpleNamespace

from jupyter_preempt.api.lifecycle import control
from jupyter_preempt.formats.attempt_report import AttemptReport
from jupyter_preempt.model import records, rules
from jupyter_preempt.model.observations import Absent, Cause, Ended, Pending, Running, Unreachable
from jupyter_preempt.model.records import JobRecord
from jupyter_preempt.model.spec import Spec
from jupyter_preempt.supervisor import steps
from jupyter_preempt.transport import NoAnswerError

WORK = 4  # Checkpoints until the job is done.
_FIRST = JobRecord.model_construct(
    id="job", name="job", profile="simulated", spec=Spec(backend="simulated")
)


class Death(BaseException):
    pass


@dataclass
class Queued:
    arrives: float
    late: bool  # Later than a supervisor can be expected to wait.
    state: str = "pending"
    attempt: AttemptReport | None = None


class World:
    """It is the store, the reports and the backend, all three."""

    def __init__(self, seed, patch):
        self.chance = chance = random.Random(seed)
        self.now, self.skew, self.faulty = 1000.0, 0.0, True
        self.skews = [0.0, chance.choice([0.0, 2.0, -2.0, 300.0, -300.0])]
        self.record, self.allowed, self.saved = _FIRST, None, 0
        self.queue, self.reports, self.polled, self.story = {}, [], {}, []
        self.cancelled = False
        clock = SimpleNamespace(time=lambda: self.now + self.skew, sleep=lambda seconds: None)
        patch(steps, "time", clock)
        patch(control, "time", clock)
        patch(steps, "backend_named", lambda name: self)
        patch(steps, "target_of", lambda store, job, launch=None: job.launches[-1].tag)
        patch(steps, "write_settings", self._write_settings)

    def _sometimes(self, share):
        return self.faulty and self.chance.random() < share

    def _may_die(self):
        if self._sometimes(0.06):
            self.story.append("dies")
            raise Death

    # The store.

    root = "/simulated"

    @contextlib.contextmanager
    def holding(self, job_id):
        yield self.record

    def write(self, record):
        self._may_die()
        assert self.record.active or record.state == self.record.state, "an ended job has changed"
        self.record = record
        self._may_die()
        return record

    def unmark(self, job_id):
        pass

    def _write_settings(self, store, job):
        self._may_die()
        self.allowed = job.run_settings([]).launch

    def attempts(self):
        return self.reports

    def final(self):
        return self.saved >= WORK or None

    # The backend.

    def submit(self, tag):
        rivals = [t for t, q in self._arrived().items() if q.state != "ended" and not q.late]
        assert not rivals, "a second launch is submitted beside a live one"
        self._may_die()
        if self._sometimes(0.1):
            self.story.append("request lost")
            raise NoAnswerError("lost")
        delay = self.chance.choice([1, 6, 30]) if self._sometimes(0.3) else 0
        skew = abs(self.skews[1])
        self.queue[tag] = Queued(
            self.now + delay, late=bool(delay) and delay + skew >= rules.LOST_REQUEST
        )
        self.story.append(f"submit {tag} +{delay}")
        if delay or self._sometimes(0.2):
            raise NoAnswerError("no answer")
        self._may_die()
        return tag

    def cancel(self, tag, force):
        if self._sometimes(0.2):
            raise NoAnswerError("lost")
        if queued := self._arrived().get(tag):
            self._end(queued, None if force else "evicted")

    def release(self, tag):
        self._may_die()

    fence_launch = release

    def _arrived(self):
        return {tag: q for tag, q in self.queue.items() if q.arrives <= self.now}

    def _observe(self, tag):
        if self._sometimes(0.15):
            return Unreachable("no answer")
        if not (queued := self._arrived().get(tag)):
            return Absent(asked=self.now + self.skew)
        if queued.state == "ended":
            return Ended(Cause.TAKEN_AWAY)
        return Pending(tag) if queued.state == "pending" else Running(tag)

    def _end(self, queued, reason):
        if queued.state == "running":
            queued.attempt.exit = reason
        queued.state = "ended"

    # What may happen next.

    def work(self):
        for tag, queued in self._arrived().items():
            if queued.state == "running":
                self.saved += 1
                queued.attempt.saved_step = queued.attempt.step = self.saved
                if self.final():
                    self._end(queued, "succeeded")
            elif queued.state == "pending" and (tag != self.allowed or self.final()):
                queued.state = "ended"
            elif queued.state == "pending":
                assert self.record.active, "an attempt starts for a job that has ended"
                for other in self.queue.values():
                    self._end(other, None) if other.state == "running" else None
                queued.state = "running"
                queued.attempt = AttemptReport(
                    len(self.reports) + 1, launch=tag, running_since=self.now, resumed_at=self.saved
                )
                self.reports.append(queued.attempt)

    def evict(self):
        for queued in self._arrived().values():
            self._end(queued, self.chance.choice([None, "evicted"]))

    def wait(self):
        self.now += self.chance.choice([0.5, 3, 12])

    def ask_to_cancel(self):
        self.skew = self.chance.choice(self.skews)
        with contextlib.suppress(Death):
            control.ask_to_cancel(self, "job")
        self.cancelled = bool(self.record.ending) or self.record.state == records.CANCELLED

    def supervise(self, which=None):
        """A supervisor polls, or acts on what it polled some time ago."""
        which = self.chance.randrange(2) if which is None else which
        job, self.skew = self.record, self.skews[which]
        if which not in self.polled:
            self.polled[which] = job, job.launch and self._observe(job.launch.tag)
            return
        self.story.append(f"{which} acts on {self.polled[which][1]}")
        with contextlib.suppress(Death, NoAnswerError):
            steps.Steps(self, self).advance(*self.polled.pop(which))

    def run(self):
        events = {
            self.supervise: 30,
            self.wait: 8,
            self.work: 6,
            self.evict: 2,
            self.ask_to_cancel: 0.4,
        }
        for event in self.chance.choices(
            list(events), list(events.values()), k=self.chance.randint(5, 90)
        ):
            self.story.append(f"{self.now:g} {event.__name__}")
            event()
        self.faulty = False
        for _ in range(200):
            for event in (
                self.wait,
                lambda: self.supervise(0),
                lambda: self.supervise(0),
                self.work,
            ):
                event()
            if not self.record.active and len(self._arrived()) == len(self.queue):
                break
        self.work()
        wanted = (
            records.SUCCEEDED if self.final() else records.CANCELLED if self.cancelled else None
        )
        late = any(queued.late for queued in self.queue.values())
        assert self.record.state == wanted or (late and self.cancelled), (
            f"it is {self.record.state}"
        )
        assert late or all(q.state == "ended" for q in self.queue.values()), (
            "a launch outlives its job"
        )
