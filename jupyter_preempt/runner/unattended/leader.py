"""The restart loop of a job's first pod, which for most jobs is the only one."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import signal
import subprocess
import sys
import threading
import time

from ...formats import restart_limits
from ...formats.atomic_files import replacing
from ...formats.errors import PreemptError
from ...formats.exits import LEFT_ON_NOTICE
from ...formats.json_files import write_json
from ...formats.launch_events import LaunchEnded, Ready
from ..pod.folder import DOOMED, REPLACED, UNSTARTABLE, PodFolder, PodPlan, Role
from ..pod.restart_loop import RestartLoop
from .fetch_inputs import FetchInterruptedError, InputFetcher, NoClientError
from .pod_config import NO_CLIENT, OVER, PodConfig
from .rendezvous import Rendezvous

_NOT_SENT = "nobody has sent the job"
_STATUS = {
    restart_limits.HAS_SUCCEEDED: 0,
    DOOMED: LEFT_ON_NOTICE,
    UNSTARTABLE: 1,
    _NOT_SENT: NO_CLIENT,
}
_FOR_THE_CLIENT = 5.0  # How long a pod whose work is safe waits for a listener to hear its end.


class Leader(RestartLoop):
    """Fetches the job, runs its attempts, and exits with a status that says whether to go on."""

    def __init__(self, config: PodConfig, name: str) -> None:
        pod = PodFolder(config.folder)
        pod.log_folder.mkdir(parents=True, exist_ok=True)
        pod.path.mkdir(exist_ok=True)
        pod.owner.write_text(name)
        super().__init__(pod, PodPlan(name, 0, secrets=config.secrets, storage=config.storage))
        self._config = config
        self._holder = config.folder / "holder"
        self._inputs = InputFetcher(pod, config, lambda: self._doomed or pod.stop.exists())
        self._rendezvous = Rendezvous(config) if config.settings["nodes"] > 1 else None
        self._python = sys.executable
        self._claimed = 0
        self.why: str | None = None  # Why it has ended.
        self._set_plan(lasting=config.on_claim)
        pod.register(Role.RESTART_LOOP, os.getpid())

    def _set_plan(self, **fields: object) -> None:
        self._plan = dataclasses.replace(self._plan, **fields)  # type: ignore[arg-type]
        write_json(self._pod.path / "plan.json", dataclasses.asdict(self._plan))

    def serve(self) -> int:
        """Returns the pod's exit status."""
        pod = self._pod
        signal.signal(signal.SIGTERM, self._doom)
        if why := self._prepare():
            pod.note(LaunchEnded(why=why))
            self._wait_until_safe(None, unsaved=False)
        else:
            threading.Thread(target=self._echo, args=(self._claimed,), daemon=True).start()
            why = self.run()
        if why == UNSTARTABLE:  # The end of a pod's output goes into its status.
            sys.stderr.write(pod.log.read_text(errors="replace")[-2000:])
        self.why = why
        return _STATUS.get(str(why), OVER)

    def _prepare(self) -> str | None:
        """Returns why the job cannot run here, if so."""
        pod, config = self._pod, self._config
        try:
            with self._inputs.building_meanwhile():
                if (number := self._inputs.job_folder()) is None or not self._take_over():
                    return REPLACED
                self._python = self._inputs.packages_and_data()
        except FetchInterruptedError:
            return pod.stop.read_text() if pod.stop.exists() else DOOMED
        except NoClientError:
            return _NOT_SENT
        except (PreemptError, OSError) as error:
            print(error, file=sys.stderr)
            return UNSTARTABLE
        program = [self._python, str(config.folder / "bundle/job.py"), "--run", str(config.folder)]
        self._set_plan(
            number=number,
            command=[*program, "--secrets", config.secrets, "--launch", config.tag],
            storage_python=self._inputs.storage_python,
        )
        self._claimed = self._next_attempt()
        pod.note(Ready(first_attempt=self._claimed))
        return None

    def _next_attempt(self) -> int:
        return max(self._pod.layout.attempt_numbers(), default=0) + 1

    def _take_over(self) -> bool:
        """A pod that was given up may live on, on a node that has lost touch with the cluster."""
        with contextlib.suppress(FileNotFoundError):
            if int(self._holder.read_text().split()[0]) > self._config.number:
                return False
        with replacing(self._holder) as file:
            file.write(f"{self._config.number} {self._plan.machine}".encode())
        if self._rendezvous:
            self._rendezvous.withdraw()
        return True

    def _reason_to_stop(self) -> str | None:
        if self._holder.read_text().split()[1] != self._plan.machine:
            return REPLACED
        return super()._reason_to_stop()

    def _attempt(self, command: list[str]) -> int | None:
        config, rendezvous = self._config, self._rendezvous
        if config.storage and self._next_attempt() > self._claimed:
            self._claimed = self._next_attempt()
            with contextlib.suppress(FetchInterruptedError):
                claim = {"number": self._plan.number, "attempt": self._claimed}
                self._inputs.from_bucket("claim", config.storage, patient=False, **claim)
        if not rendezvous:
            return super()._attempt(command)
        while rendezvous.open(self._python):
            if self._doomed or self._pod.stop.exists():
                return None
            time.sleep(0.1)
        os.environ.update(rendezvous.variables(0))
        over = threading.Event()
        threading.Thread(target=self._end_if_short, args=(rendezvous, over), daemon=True).start()
        try:
            return super()._attempt(command)
        finally:
            over.set()
            rendezvous.withdraw()

    def _end_if_short(self, rendezvous: Rendezvous, over: threading.Event) -> None:
        """A node that vanishes closes no connection, so the ranks would wait for it for long."""
        while not over.wait(1):
            if rendezvous.has_lost_a_node() and not over.wait(3):
                self._pod.signal(Role.ATTEMPT, signal.SIGKILL)

    def _wait_until_safe(
        self, uploader: subprocess.Popen[bytes] | None, unsaved: bool = True
    ) -> None:
        pod = self._pod
        while unsaved and not (self._config.on_claim or pod.dismissed.exists()):
            if uploader and uploader.poll() is not None and pod.delivered.exists():
                break
            time.sleep(0.05)
        deadline = time.monotonic() + _FOR_THE_CLIENT
        while time.monotonic() < deadline and (
            (uploader and uploader.poll() is None)
            or (pod.heard.exists() and not pod.dismissed.exists())
        ):
            time.sleep(0.02)

    def _echo(self, number: int) -> None:
        """For `kubectl logs` or `sky jobs logs`, and whatever collects the cluster's logs."""
        layout, offset = self._pod.layout, 0
        while True:
            last = layout.superseded(number)
            with contextlib.suppress(OSError), open(layout.log(number), "rb") as log:
                log.seek(offset)
                while data := log.read(1 << 16):
                    offset += sys.stdout.buffer.write(data)
                sys.stdout.buffer.flush()
            number, offset = (number + 1, 0) if last else (number, offset)
            time.sleep(0.2)
