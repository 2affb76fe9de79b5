"""The options that several commands share."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import click

from ..api.submit.prepare import SubmitOptions
from ..api.targets import placement
from ..capture.kernel.recorder import Recorder
from ..model.options import OPTIONS, overlay, parse_options
from ..model.units import parse_duration
from .completion import complete_job, complete_profile
from .slurm_habits import Directives, translate

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Caller:
    """Who runs the command: a kernel, with its session and perhaps a cell, or a terminal."""

    recorder: Recorder | None = None
    cell: str = ""

    @property
    def has_a_front_end(self) -> bool:
        """Whether this is a notebook's kernel, which can show more than text."""
        return self.recorder is not None and hasattr(self.recorder.shell, "kernel")


HELP = {"help_option_names": ["-h", "--help"]}
pass_caller = click.make_pass_decorator(Caller, ensure=True)
job_argument = click.argument("job", shell_complete=complete_job)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


class Seconds(click.ParamType):  # type: ignore[type-arg]
    """A click type for a number of seconds, or a time such as 5m."""

    name = "seconds"

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> float:
        try:
            text = str(value)
            return float(text) if text.replace(".", "", 1).isdecimal() else parse_duration(text)
        except ValueError:
            self.fail(
                f"`{value}` is neither a number of seconds nor a time such as 5m.", param, ctx
            )


def _apply(function: F, decorators: list[Callable[[F], F]]) -> F:
    for decorator in reversed(decorators):
        function = decorator(function)
    return function


def job_options(at_capture: bool) -> Callable[[F], F]:
    """Make a decorator that adds a job's options. `at_capture` adds those that shape the bundle."""
    decorators: list[Any] = [
        click.option(
            "--on",
            "profile",
            metavar="PROFILE[,FALLBACK...]",
            help="Where to run it.",
            shell_complete=complete_profile,
        )
    ]
    decorators += [
        click.option(
            f"--{option.name}", metavar=option.metavar, help=option.help, multiple=option.repeats
        )
        if option.metavar
        else click.option(f"--{option.name}", is_flag=True, default=None, help=option.help)
        for option in OPTIONS
        if at_capture or not option.at_capture
    ]
    return lambda function: _apply(function, decorators)


def submit_options(function: F) -> F:
    """Add all options of a submit to a command."""
    return _apply(
        function,
        [
            click.option("--name", help="What to call the job."),
            job_options(at_capture=True),
            click.option(
                "--after",
                metavar="JOB",
                help="Start from that job's final variables.",
                shell_complete=complete_job,
            ),
            click.option(
                "--from",
                "edit_of",
                metavar="JOB",
                help="Go on from its last safe checkpoint.",
                shell_complete=complete_job,
            ),
            click.option(
                "--sweep", multiple=True, metavar="NAME=A,B,C", help="One job for each value."
            ),
            click.option("--shell", is_flag=True, help="The code is a shell script."),
            click.option(
                "--wait", is_flag=True, help="Show the job's output until it ends, then pull."
            ),
            click.option("--replace", is_flag=True, help="Cancel this cell's active job first."),
            click.option("--beside", is_flag=True, help="Run beside this cell's active job."),
            click.option("--rehearse", is_flag=True, help="First prove the resume on a few steps."),
            click.option(
                "--dry-run", is_flag=True, help="Explain what would be sent, and queue nothing."
            ),
        ],
    )


def parsed(given: dict[str, Any]) -> dict[str, Any]:
    """Parse the job's options that were given on the command line."""
    return parse_options(
        {key: value for key, value in given.items() if value not in (None, (), False)}
    )


def submit_options_from(given: dict[str, Any], dry_run: bool, code: str = "") -> SubmitOptions:
    """Build the options of a submit from click's arguments, and from `#SBATCH` lines in its code."""
    own = {
        key: given.pop(key) for key in ("name", "profile", "after", "edit_of", "rehearse", "sweep")
    }
    own["dry_run"] = dry_run
    if "#SBATCH" not in code:
        return SubmitOptions(parsed(given), **own)
    directives = Directives(code)
    places = placement.resolve_all(own["profile"], {})
    is_on_slurm = any(placement.takes(spec, "sbatch") for _, spec in places)
    own["name"] = directives.name if own["name"] is None else own["name"]
    options = overlay(directives.options(is_on_slurm), parsed(given))
    return SubmitOptions(options, **own, notes=directives.notes(is_on_slurm))


class TakesSlurmOptions(click.Command):
    """A command that also takes its options as sbatch spells them."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        options = [p for p in self.params if isinstance(p, click.Option) and not p.is_flag]
        takes_a_value = {name for option in options for name in option.opts}
        if not ctx.resilient_parsing:  # Tab completes a line that is not whole.
            args = translate(args, takes_a_value)
        return super().parse_args(ctx, args)
