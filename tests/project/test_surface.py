"""A program that follows the user docs keeps working. The snapshot lists the names that they show.

A name leaves it only where users gain by that, with the upgrade step in the changelog. All other
names may change freely, and no code is kept only so that old programs run.
"""

import inspect
import json
from pathlib import Path

from rigs import terminal
from rigs.jobs import configure

import jupyter_preempt as preempt
from jupyter_preempt.commands.steering import exec_cell
from jupyter_preempt.commands.submitting import submit_cell
from jupyter_preempt.commands.tree import preempt as tree
from jupyter_preempt.model import records
from jupyter_preempt.model.limits import PARSERS
from jupyter_preempt.model.options import OPTIONS, PROFILE_ONLY
from jupyter_preempt.runner.cell.trainings import Training
from jupyter_preempt.server.app import ROUTES

SNAPSHOT = Path(__file__).parents[1] / "fixtures/surface.txt"


def callable_parts(name, function):
    yield name
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        by_place = f" at {place}" * (parameter.kind <= parameter.POSITIONAL_OR_KEYWORD)
        if parameter.name != "self":
            yield f"{name}({parameter.replace(annotation=parameter.empty)}){by_place}"


def python():
    for name, value in [
        *((n, getattr(preempt, n)) for n in preempt.__all__),
        ("Training", Training),
    ]:
        if not inspect.isclass(value):
            yield from callable_parts(name, value)
            continue
        yield name
        for member, part in vars(value).items():
            if not member.startswith("_") and member != "first_step":
                full = f"{name}.{member}"
                yield from callable_parts(full, part) if inspect.isfunction(part) else [full]


def commands():
    magics = {"%%preempt_submit": submit_cell, "%%preempt_exec": exec_cell}
    for name, command in {**tree.commands, **magics}.items():
        yield name
        for parameter in command.params:
            takes = "flag" if getattr(parameter, "is_flag", False) else "value"
            yield from (f"{name} {word} {takes}" for word in parameter.opts)


def fields(name, value):
    for key, item in value.items() if isinstance(value, dict) else ():
        yield f"{name}.{key}"
        yield from fields(f"{name}.{key}", item)
    for item in value if isinstance(value, list) else ():
        yield from fields(f"{name}[]", item)


def printed():
    configure("[profiles.local]", "price = 1")
    terminal.preempt("submit", "--sweep", "n=1", "--", "sh", "-c", "echo $n")
    job = terminal.succeeds(preempt.jobs()[0])
    for words in (["show", job.id], ["why", job.id], ["nodes", "local"]):
        yield from fields(words[0], json.loads(terminal.preempt(*words, "--json")))


def test_the_public_surface_is_that_of_the_snapshot():
    parts = {
        "python": python(),
        "command": commands(),
        "key": [option.name for option in (*OPTIONS, *PROFILE_ONLY)],
        "limit": PARSERS,
        "route": [route for route, _ in ROUTES],
        "state": [
            records.QUEUED,
            records.STARTING,
            records.RUNNING,
            records.RECOVERING,
            *records.ENDED,
        ],
        "json": printed(),
    }
    now = {f"{kind}: {line}" for kind, lines in parts.items() for line in lines}
    promised = set(SNAPSHOT.read_text().splitlines())
    gone = "\n".join(sorted(promised - now))
    assert not gone, f"Programs that use these would break. See CONTRIBUTING.md:\n{gone}"
    added = "\n".join(sorted(now - promised))
    assert not added, f"Document these, and add them to {SNAPSHOT.name}:\n{added}"
