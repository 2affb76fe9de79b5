"""Decides how each variable gets to the worker: by value, or by replay."""

from __future__ import annotations

import ast
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from ...formats.errors import PreemptError
from ...runner.rewrite import names
from ...runner.state import groups
from ...runner.state.definitions import is_code
from ...runner.system import machine
from ..kernel.history import END, History, Statement
from ..kernel.values import Values
from .dependence import Dependence
from .effects import Analysis
from .rebuilding import RebuildPlan, RebuildPlanner
from .slicing import CannotReplayError, Slice
from .written_files import READS_FILES

LARGE = 512 << 20  # Above this, a value that the worker can read from a file is not sent.


@dataclass
class TransferPlan:
    """Which variables are sent by value, and which statements are replayed to make the others."""

    main: Slice
    replayed: dict[str, str]  # With the reason.
    depends_on: dict[str, list[str]] = field(default_factory=dict)
    probes: set[str] = field(default_factory=set)  # All that the worker is to be asked.
    rebuild: RebuildPlan | None = None  # What runs in place of `main` where the machine differs.
    swept: set[str] = field(default_factory=set)  # The variables that differ between members.
    using_devices: set[Statement] = field(default_factory=set)  # Of the whole history.
    # If one of those has trained: all the statements whose results reach the job.
    built_on: set[Statement] = field(default_factory=set)


class TransferPlanner:
    """Sends each variable by value, unless it cannot be pickled, is large, or is swept."""

    def __init__(
        self,
        history: History,
        analysis: Analysis,
        values: Values,
        send: Sequence[str],
        replay: Sequence[str],
        large: int,
        room: int,
        swept: Mapping[str, str],
    ) -> None:
        """`swept` has the variables that come from a swept name, each with that name.

        `room` is the size that the bundle may have.
        """
        self._history = history
        self._analysis = analysis
        self._values = values
        self._send = set(send)
        self._forced = set(replay)
        self._large = large
        self._replayed = dict.fromkeys(replay, "--replay")
        self._swept = {name: origin for name, origin in swept.items() if name not in send}
        self._replayed.update({n: f"it comes from `{o}`" for n, o in self._swept.items()})
        self._room = room

    def plan(
        self, needs: Mapping[str, bool], setups: Sequence[Statement], named: Collection[str]
    ) -> TransferPlan:
        """Plan how the job gets its variables.

        `needs` says of each name whether it is surely read. `named` has the cell's strings.
        """
        wanted = {**needs, **dict.fromkeys(sorted(self._send | self._forced), True)}
        for name in self._forced:
            if reason := self._why_not_replayable(name):
                raise PreemptError(f"Cannot replay `{name}`: {reason}. Leave out --replay {name}.")
        self._check_swept(wanted)
        while True:
            main = self._slice(self._replayed)
            try:
                for statement in self._history.drawn_before(END):
                    main.include(statement)
                for name in wanted:
                    main.need(name)
                for statement in setups:
                    main.include(statement)
            except CannotReplayError as error:
                raise PreemptError(
                    f"A value that the job needs has changed in this kernel since it was used, and "
                    f"cannot be made again on the worker, because {error}. Run the cells that use "
                    "it again."
                ) from None
            if not self._revise(main, wanted):
                return self._with_rebuild(main, wanted, setups, named)

    def _check_swept(self, wanted: dict[str, bool]) -> None:
        advice = (
            "Run again the cells that set the training up, from the one that seeds or makes the "
            "model, or move them into the submitted cell."
        )
        for name in sorted(wanted.keys() & self._swept.keys()):
            if (reason := self._why_not_replayable(name)) and wanted.pop(name):
                raise PreemptError(
                    f"`{name}` comes from `{self._swept[name]}`, so each member needs its own. It "
                    f"cannot be made again, because {reason}. {advice}"
                )
        try:
            for statement in self._history.drawn_before(END):
                self._slice(self._replayed).include(statement)
        except CannotReplayError as error:
            raise PreemptError(
                "The random generators' state comes from a swept name, so each member needs its "
                f"own. It cannot be made again, because {error}. {advice}"
            ) from None

    def _slice(self, replayed: Iterable[str]) -> Slice:
        return Slice(self._history, self._analysis, self._values, frozenset(replayed))

    def _alone(self, name: str, also: Iterable[str] = ()) -> Slice:
        found = self._slice({*self._replayed, *also, name})
        found.need(name)
        return found

    def _why_not_replayable(self, name: str, also: Iterable[str] = ()) -> str | None:
        try:
            self._alone(name, also)
        except CannotReplayError as error:
            return str(error)
        return None

    def _revise(self, main: Slice, wanted: dict[str, bool]) -> bool:
        """Move one variable from being sent to being replayed. False when none has to be."""
        sent = sorted(main.from_kernel)
        for name in sent:
            inspection = self._values.inspect(name, self._replayed)
            if inspection.problem:
                self._replace_unsendable(name, inspection.problem, wanted)
                return True
            if name not in self._send and (reason := self._better_replayed(name, inspection.size)):
                self._replayed[name] = reason
                return True
        return self._keep_sharing(main, sent)

    def _better_replayed(self, name: str, size: int) -> str | None:
        if size <= self._large or self._why_not_replayable(name):
            return None
        nodes = [
            part for s in self._sources_of(name) for node in s.nodes for part in ast.walk(node)
        ]
        reads = any(
            isinstance(n, ast.Call) and READS_FILES.fullmatch(names.callee_name(n)) for n in nodes
        )
        return "it is large, and the worker can read it" if reads else None

    def _sources_of(self, name: str) -> set[Statement]:
        """Its statements, and those of the large values and the functions that it is made from."""
        through = {name}
        while True:
            try:
                found = self._alone(name, through)
            except CannotReplayError:
                return set()
            more = {
                other
                for other in found.from_kernel - self._send
                if is_code(self._values.variables[other])
                or self._values.inspect(other).size > self._large
                if self._history.binder(other)
            }
            if not more:
                return found.statements
            through |= more

    def _replace_unsendable(self, name: str, problem: str, wanted: dict[str, bool]) -> None:
        binder = self._history.binder(name)
        place = f" ({binder.place})" if binder else ""
        refusal = f"Cannot send `{name}`{place}: it {problem}."
        if "already been advanced" in problem:
            if wanted.get(name) is False:  # The cell may well assign it before it reads it.
                del wanted[name]
                return
            raise PreemptError(
                f"{refusal}\nCreate it inside the submitted cell, or pass --replay {name} to start "
                "it afresh on the worker."
            )
        # Where the part that cannot be sent has a name of its own, the rest keeps its state.
        parts = {id(part) for part in self._values.inspect(name, self._replayed).noted("missing")}
        for other, value in self._values.variables.items():
            is_part = id(value) in parts and value is not self._values.variables[name]
            if is_part and other not in self._replayed and not self._why_not_replayable(other):
                self._replayed[other] = f"`{name}` holds it, and it cannot be pickled"
                return
        reason = "--send forbids that" if name in self._send else self._why_not_replayable(name)
        if reason is None:
            self._replayed[name] = f"it {problem}"
        elif wanted.get(name) is False:
            del wanted[name]
        else:
            raise PreemptError(
                f"{refusal}\nIt cannot be made again on the worker either, because {reason}.\n"
                "Remove that part of it, or create that part inside the submitted cell."
            )

    def _keep_sharing(self, main: Slice, sent: list[str]) -> bool:
        """Replay one sent variable that shares memory with a replayed one.

        False if there is none.
        """
        replayed = [name for name in main.made if name in self._values.variables]
        if not replayed:
            return False
        memory = groups.memory_of(
            {name: self._values.inspect(name, self._replayed).packer for name in (*sent, *replayed)}
        )
        for name in replayed:
            inputs = self._alone(name).from_kernel if name in self._replayed else set(sent)
            own = memory[name].difference(*(memory.get(other, ()) for other in inputs))
            for other in sent:
                if own & memory[other]:
                    reason = (
                        "--send forbids that"
                        if other in self._send
                        else self._why_not_replayable(other)
                    )
                    if reason:
                        raise PreemptError(
                            f"`{other}` shares memory with `{name}`, which is made again on the "
                            f"worker. `{other}` cannot be, because {reason}. Make `{other}` a copy."
                        )
                    self._replayed[other] = f"it shares memory with `{name}`"
                    return True
        return False

    def _with_rebuild(
        self,
        main: Slice,
        wanted: Iterable[str],
        setups: Sequence[Statement],
        named: Collection[str],
    ) -> TransferPlan:
        transfer = TransferPlan(main, {n: r for n, r in self._replayed.items() if n in main.made})
        transfer.swept = set(self._swept)
        dependence = Dependence(self._history, self._analysis, self._values.variables)
        transfer.using_devices = {
            statement
            for statement, probes in dependence.of_statements.items()
            if any(map(machine.is_about_devices, probes))
        }
        if any(self._analysis.of(statement).trains for statement in transfer.using_devices):
            transfer.built_on = dependence.files.leading_to(main.from_kernel | main.made, named)
        sent = self._values.size_of(main.from_kernel, self._replayed) if dependence.of else 0
        planner = RebuildPlanner(
            self._history,
            self._analysis,
            self._values,
            dependence,
            main,
            self._replayed,
            self._send,
            named,
            room=min(self._large, (self._room - sent) // 2),
        )
        plan = planner.plan(wanted, setups)
        transfer.rebuild = plan
        if plan:
            made = plan.slice.made & plan.depends_on.keys()
            transfer.depends_on = {name: sorted(plan.depends_on[name]) for name in made}
            transfer.probes = set().union(
                *transfer.depends_on.values(),
                *(dependence.of_statements.get(s, ()) for s in plan.events),
            )
        torch = sys.modules.get("torch")
        if machine.DEVICES in transfer.probes and torch and torch.cuda.is_initialized():
            transfer.probes.add(machine.CARD)
            for probes in transfer.depends_on.values():
                if machine.DEVICES in probes:
                    probes.append(machine.CARD)
        return transfer
