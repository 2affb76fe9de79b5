"""Names that are written into checkpoints and reports, or sent to pods, never change or go."""

import ast
import importlib.util
import typing
from pathlib import Path

import jupyter_preempt
from jupyter_preempt.formats import agent_requests, event_log, events, launch_events
from jupyter_preempt.runner.pod.folder import Role

SNAPSHOT = Path(__file__).parents[1] / "fixtures/stored-names.txt"
ROOT = Path(jupyter_preempt.__file__).parent
# The client runs these in the copy of the runner that a pod was given, perhaps by an earlier release.
ON_PODS = ["runner.pod.agent", "runner.pod.bucket", "runner.kubernetes.boot"]


def pickled():
    """The source is read, since most adapters import their library."""
    for path in ROOT.glob("runner/**/*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Call) and getattr(node.func, "id", None) == "stored":
                yield ast.literal_eval(node.args[0])


def with_fields(name, kind):
    return [name, *(f"{name}.{field}" for field in kind._fields)]


def test_the_stored_names_are_those_of_the_snapshot():
    kinds = event_log.event_kinds()
    assert {kind.__module__ for kind in kinds.values()} == {events.__name__, launch_events.__name__}
    requests = typing.get_args(agent_requests.AgentRequest)
    parts = {
        "pickle": pickled(),
        "event": [line for name, kind in kinds.items() for line in with_fields(name, kind)],
        "request": [line for r in requests for line in with_fields(agent_requests.name_of(r), r)],
        "pid file": [role.value for role in Role],
        "module": [name for name in ON_PODS if importlib.util.find_spec(f"jupyter_preempt.{name}")],
    }
    found = {f"{kind}: {line}" for kind, lines in parts.items() for line in lines}
    pinned = set(SNAPSHOT.read_text().splitlines())
    assert not pinned - found, "What an earlier release has stored under these would not open."
    added = "\n".join(sorted(found - pinned))
    assert not added, f"Add these to {SNAPSHOT.name}:\n{added}"
