"""The options that several commands share."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import click

from ..api.submit.prepare import SubmitOptions
from ..capture.kernel.recorder import Recorder
from ..model.options import OPTIONS, parse_options
from ..model.units import parse_duration
from .completion import complete_job, complete_profile

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Caller:
    """Who runs the command: a kernel, with its session and perhaps a cell, or a terminal."""

    recorder: Recorder | None = None
    cell: str = ""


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


def submit_options_from(given: dict[str, Any], dry_run: bool) -> SubmitOptions:
    """Build the options of a submit from click's arguments."""
    own = {
        key: given.pop(key) for key in ("name", "profile", "after", "edit_of", "rehearse", "sweep")
    }
    return SubmitOptions(parsed(given), dry_run=dry_run, **own)
