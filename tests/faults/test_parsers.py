"""Whatever text comes from a user, a scheduler or a worker gives a value or a refusal."""

import contextlib
import json
import os
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st
from rigs import terminal
from rigs.jobs import folder_of, queue, record_of
from rigs.seed import SEED

from jupyter_preempt import PreemptError
from jupyter_preempt.api.results import comparison, tables
from jupyter_preempt.api.status import describe, status_text, why
from jupyter_preempt.api.sweep import store_of
from jupyter_preempt.backends.slurm import inventory
from jupyter_preempt.backends.slurm import queue as squeue
from jupyter_preempt.commands import line
from jupyter_preempt.formats import checkpoints
from jupyter_preempt.model.options import OPTIONS, PROFILE_ONLY, parse_options
from jupyter_preempt.model.records import changed
from jupyter_preempt.model.spec import Spec
from jupyter_preempt.runner.slurm import commands, endings
from jupyter_preempt.store.last_values import LastValues
from jupyter_preempt.store.reports import Reports
from jupyter_preempt.supervisor.targets import target_of
from jupyter_preempt.views import board, files
from jupyter_preempt.views.charts import Charts

EXAMPLES = 1500 if "CI_FAULT_SEED" in os.environ else 60
ODD = [
    "",
    " ",
    "0",
    "-1",
    "1e999",
    "nan",
    "9" * 30,
    "9" * 5000,
    "\u00b2",
    "\u0663",
    "\0",
    "\n",
    "\ud800",
    "N/A",
    "(null)",
]
TEXT = st.lists(st.sampled_from([*ODD, *"1:-.,=_/|{}'\"\\#GmhsA[]*"]), max_size=4).map("".join)
NUMBERS = st.sampled_from(
    [0, 1, -1, 2**63, 10**400, 0.0, 0.5, 1e9, -1e300, 1e308, float("nan"), float("inf")]
)
VALUES = st.recursive(
    st.none() | st.booleans() | NUMBERS | TEXT,
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(
            st.sampled_from(["loss", "step", "memory", "cpu"]) | TEXT, inner, max_size=2
        )
    ),
    max_leaves=4,
)


def fuzzed(*strategies, times=1):
    quick = settings(
        max_examples=EXAMPLES * times,
        database=None,
        report_multiple_bugs=False,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    return lambda test: seed(SEED)(quick(given(st.tuples(*strategies))(test)))


def spoiled(*fields):
    """The fields of a line as Slurm prints it, with any of them replaced."""
    return st.tuples(*(st.just(field) | st.just(field) | TEXT for field in fields))


@fuzzed(
    st.sampled_from([option.name for option in (*OPTIONS, *PROFILE_ONLY)]), TEXT | VALUES, times=10
)
def test_options(given):
    with contextlib.suppress(PreemptError):
        spec = Spec(**parse_options(dict([given]), profile="a profile"))
        assert Spec.model_validate_json(spec.model_dump_json()) == changed(spec, webhook=None)


@fuzzed(TEXT, TEXT, times=5)
def test_a_magics_line(given):
    with contextlib.suppress(PreemptError):
        assert all(isinstance(word, str) for word in line.split(" ".join(given), {"A": 1}))


@pytest.fixture
def job():
    return terminal.succeeds(queue("x = 1"))


def test_what_slurm_prints(job, monkeypatch):
    record = record_of(job)
    target = target_of(store_of(job), record, changed(record.launches[0], handle="7"))
    script = f"/j/launches/{target.launch.tag}.sh"
    row = spoiled(
        "7", "PENDING", "a,b", "99", "1700000000", "1700000000", "1:00", "Resources", script
    )
    node = spoiled("n1", "a", "idle", "0/2/0/2", "8000", "0", "gpu:a100:2", "gpu:a100:0", "(null)")

    @fuzzed(
        row,
        node,
        spoiled("1", "1:00", "10"),
        st.sampled_from(["PENDING", "RUNNING", "FAILED"]),
        times=3,
    )
    def check(given):
        row, node, partition, state = given
        said = {"squeue": "|".join(row).replace("PENDING", state), "sinfo": "|".join(node)}
        said["scontrol"] = "PartitionName=a PriorityTier={} MaxTime={} GraceTime={}".format(
            *partition
        )
        for module in (squeue, inventory):
            monkeypatch.setattr(
                module, "call", lambda _, words, *rest, **more: SimpleNamespace(out=said[words[0]])
            )
        monkeypatch.setattr(
            inventory.Accounting,
            "read",
            lambda _: SimpleNamespace(preemptible=set(), own_qos=list, accounts=[]),
        )
        assert squeue.QueueListing.take(None).observe(target)
        assert [p.name for p in inventory.read(None).partitions] == ["a"]
        assert endings.ending("7", None, said["squeue"]) in (endings.CANCELLED, None)
        assert (commands.job_id(row[0]) or "0").isascii()

    check()


KINDS = "start process running progress saving checkpoint unsaved paused peaks stalled diverged gpu warning error exit metrics scalars usage"
FIELDS = "step total bytes seconds values logged number name value text message reason code stack usual finite_at idle host launch"
EVENT = st.builds(
    lambda kind, time, fields: {"event": kind, "time": time, **fields},
    st.sampled_from(KINDS.split()),
    st.just(1.7e9) | NUMBERS,
    st.dictionaries(st.sampled_from(FIELDS.split()), NUMBERS | VALUES, max_size=5),
)


def shown_everywhere(job, record):
    reports = Reports(folder_of(job))
    now = describe.describe(record, folder_of(job), reports)
    texts = [
        status_text.as_text(now),
        why.as_text(now),
        *("".join(tables.export(store_of(job), [record], usage)) for usage in (0, 1)),
    ]
    views = [
        board._row(record, folder_of(job), reports, disk=0),
        Charts(folder_of(job).layout, reports).news(),
    ]
    json.dumps(
        [*views, comparison.numbers(LastValues(folder_of(job).layout), reports)], allow_nan=False
    )
    assert "\0" not in "\n".join(texts[:2]).encode().decode()


def test_a_workers_events(job):
    layout, record = folder_of(job).layout, record_of(job)
    begun = [{"event": "start", "time": 1.7e9}, {"event": "running", "time": 1.7e9, "step": 0}]

    @fuzzed(
        st.lists(EVENT, max_size=4),
        st.sampled_from(["running", "succeeded", "failed", "stopped"]),
        times=3,
    )
    def check(given):
        for path in (layout.events(1), layout.metrics(1)):
            path.write_text("".join(f"{json.dumps(event)}\n" for event in begun + given[0]))
        shown_everywhere(job, changed(record, state=given[1]))

    check()


def test_a_manifest_whose_checksum_is_right(job):
    folder, record = folder_of(job).checkpoints, record_of(job)
    entry = st.fixed_dictionaries(
        {"kind": st.sampled_from(["file", "link", "folder"])},
        optional=dict.fromkeys(["pieces", "mode", "bytes"], VALUES),
    )
    parts = dict.fromkeys(["bytes", "packs", "details"], VALUES)
    parts["files"] = VALUES | st.dictionaries(st.just("a") | TEXT, entry, max_size=2)

    @fuzzed(st.fixed_dictionaries({"step": st.just(1) | VALUES}, optional=parts), times=3)
    def check(given):
        stored = {"format": 1, "sha256": checkpoints._checksum(given[0]), "checkpoint": given[0]}
        folder.path("final").write_text(json.dumps(stored))
        shown_everywhere(job, record)
        found = Reports(folder_of(job)).final()
        assert not found or not [
            name for name in found.files if name.startswith("/") or ".." in name.split("/")
        ]
        json.dumps(files.FileList(Reports(folder_of(job))).news(), allow_nan=False)

    check()
