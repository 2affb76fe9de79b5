"""The command tree, and how its errors reach a terminal."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from typing import Any

import click
from click.shell_completion import shell_complete

from .. import __version__
from ..formats.errors import PreemptError
from ..model.suggest import did_you_mean
from ..store.jobs import Store
from . import access, clusters, lifecycle, sharing, status, steering, submitting, tracing
from .demo import demo
from .options import HELP, Caller

_COMPLETE = "_PREEMPT_COMPLETE"


class _Tree(click.Group):
    def resolve_command(self, ctx: click.Context, args: list[str]) -> Any:
        if args[0] not in self.commands and not args[0].startswith("-"):
            ctx.fail(f"There is no command `{args[0]}`.{did_you_mean(args[0], self.commands)}")
        return super().resolve_command(ctx, args)


@click.group(cls=_Tree, invoke_without_command=True, context_settings=HELP)
@click.version_option(__version__)
@click.pass_context
def preempt(context: click.Context) -> None:
    """Jobs that survive eviction. JOB is a name, an id, or the start of an id."""
    if context.invoked_subcommand is None:
        click.echo(context.get_help())


for _command in (
    *(demo, submitting.submit, status.list_jobs, status.show, status.logs, status.wait),
    *(
        lifecycle.pull,
        lifecycle.cancel,
        lifecycle.resume,
        lifecycle.evict,
        lifecycle.rm,
    ),
    *(clusters.init, clusters.nodes, clusters.doctor, status.panel, status.why),
    *(status.metrics, access.shell, access.forward, steering.exec_code),
    *(tracing.diff, tracing.recipe, sharing.export, sharing.import_job, lifecycle.clean),
):
    preempt.add_command(_command)


class UsageError(PreemptError):
    """The command line cannot be parsed. The command exits with status 2."""


def run(command: click.Command, words: Sequence[str], name: str, caller: Caller) -> Any:
    """Run a command, and return its value or exit status.

    A user's mistake raises a PreemptError.
    """
    try:
        with command.make_context(name, list(words), obj=caller) as context:
            return command.invoke(context)
    except click.exceptions.Exit as leaving:
        return leaving.exit_code
    except click.UsageError as error:
        path = error.ctx.command_path if error.ctx else name
        raise UsageError(f"{error.format_message()}\nSee `{path} --help`.") from None
    except BrokenPipeError:
        raise
    except OSError as error:
        raise PreemptError(Store().explain(error)) from None


def main() -> None:
    """The entry point of `preempt`."""
    if instruction := os.environ.get(_COMPLETE):
        sys.exit(shell_complete(preempt, {}, "preempt", _COMPLETE, instruction))
    try:
        sys.exit(run(preempt, sys.argv[1:], "preempt", Caller()))
    except PreemptError as error:
        print(error, file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # As in `preempt logs JOB | head`.
        os._exit(0)
