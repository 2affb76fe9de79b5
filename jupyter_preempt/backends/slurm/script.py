"""A job's batch script."""

from __future__ import annotations

import itertools
import math
import re
import shlex
from collections.abc import Sequence
from importlib import resources as package_files
from pathlib import Path

from ...model.records import JobRecord, changed
from ...model.spec import Spec
from ...model.suggest import did_you_mean
from ...model.user_files import read_text
from ...runner.slurm import endings, successor
from ...transport import RefusedError
from ..base import Target

EXPORTED = "job.sbatch"
GUARD_SUFFIX = ".guard"  # The guard lies beside the batch script, under the same name.
_FIELD = re.compile(r"\{\{ *(\w+) *\}\}")
_FIELDS = ("directives", "setup", "command")
_HAS_AN_OPTION = {
    **{
        name: name for name in ("time", "partition", "constraint", "account", "qos", "mem", "nodes")
    },
    "t": "time",
    "p": "partition",
    "C": "constraint",
    "A": "account",
    "q": "qos",
    "N": "nodes",
    "cpus-per-task": "cpus",
    "c": "cpus",
    "job-name": "name",
    "J": "name",
    "tmp": "disk",
}
# With these, a job could not be followed, or would not run exactly once.
_NOT_PASSED = {
    *("array", "a", "chdir", "D", "clusters", "M", "error", "e", "output", "o", "hold", "H"),
    *("ntasks", "n", "ntasks-per-node", "wait", "W", "export", "export-file", "open-mode"),
    *("wrap", "test-only", "parsable", "quiet", "Q", "kill-on-invalid-dep", "help", "h"),
}
_VARIABLES = {"time": "TIMELIMIT", "mem": "MEM_PER_NODE"}


def _resources(spec: Spec) -> dict[str, object]:
    gpus = spec.gpus and ":".join(str(p) for p in ("gpu", spec.gpus.type, spec.gpus.count) if p)
    minutes = spec.time and math.ceil(spec.time / 60)
    options = {
        "partition": spec.partition,
        "account": spec.account,
        "qos": spec.qos,
        "constraint": spec.constraint,
        "nodes": spec.nodes,
        "ntasks": spec.nodes,
        "cpus-per-task": spec.cpus,
        "gres": gpus,
        "mem": spec.mem and f"{math.ceil(spec.mem / 2**20)}M",
        "tmp": spec.disk and f"{math.ceil(spec.disk / 2**20)}M",
        "time": minutes and f"{minutes // 60:02}:{minutes % 60:02}:00",
    }
    return {name: value for name, value in options.items() if value}


def unset_overrides(spec: Spec) -> str:
    """A shell line that unsets the `SBATCH_*` variables for which the job has its own value.

    `SBATCH_*` variables win over a script's directives. A site's defaults for the rest stay.
    """
    passed = [word[2:].partition("=")[0] for word in _passed_through(spec) if word.startswith("--")]
    names = [_VARIABLES.get(n, n.upper().replace("-", "_")) for n in (*_resources(spec), *passed)]
    names += [
        "JOB_NAME",
        "OUTPUT",
        "ERROR",
        "OPEN_MODE",
        "EXPORT",
        "NO_REQUEUE",
        "WAIT",
        "ARRAY_INX",
    ]
    return "unset " + " ".join(f"SBATCH_{name}" for name in names if name.isidentifier())


def _passed_through(spec: Spec) -> list[str]:
    words = []
    for text in spec.sbatch:
        found = re.fullmatch(r"(?:--([\w-]+)|-(\w))[= ]?(.*)", text)
        if not found:
            raise RefusedError(
                f"Cannot read --sbatch {text}. Write one option, as in --sbatch=--exclusive."
            )
        name, value = found[1] or found[2], found[3].strip()
        if name in _HAS_AN_OPTION:
            raise RefusedError(f"Use --{_HAS_AN_OPTION[name]} in place of --sbatch {text}.")
        if name in _NOT_PASSED:
            raise RefusedError(
                f"--sbatch {text} would break the job's recovery or its logs. Leave it out."
            )
        if not found[1]:
            words.append(f"-{name}{value}")
        else:
            words.append(f"--{name}={value}" if value else f"--{name}")
    return words


def _directive(word: str) -> str:
    """sbatch reads quotes as a shell does, but a backslash escapes inside either kind."""
    name, equals, value = word.partition("=") if word.startswith("--") else (word[:2], "", word[2:])
    if not re.fullmatch(r"[\w@%+=:,./-]*", value):
        value = '"{}"'.format(re.sub(r'(["\\])', r"\\\1", value))
    return f"#SBATCH {name}{equals}{value}"


def read_template(spec: Spec) -> str | None:
    """The text of the profile's script template, if it has one."""
    if not spec.template:
        return None
    text = read_text(Path(spec.template))
    used = _FIELD.findall(text)
    for name in set(used) - set(_FIELDS):
        raise RefusedError(
            f"{spec.template} has the field `{name}`.{did_you_mean(name, _FIELDS)} The fields are: "
            f"{', '.join(_FIELDS)}."
        )
    head = [line for line in _FIELD.split(text)[0].splitlines() if line.strip()]
    if (
        [name for name in used if name != "setup"] != ["directives", "command"]
        or used[0] != "directives"
        or not text.startswith("#!")
        or not all(line.lstrip().startswith("#") for line in head)
    ):
        raise RefusedError(
            f"{spec.template} must begin with #!/bin/bash, have {{{{directives}}}} before its first "
            "command, and have {{command}} once."
        )
    return text


def _render(
    spec: Spec,
    template: str | None,
    own: Sequence[str],
    command: Sequence[str],
    in_array: bool = False,
) -> str:
    resources = [f"--{name}={value}" for name, value in _resources(spec).items()]
    words = [*own[:1], *resources, *own[1:], *_passed_through(spec)]
    greeting = f'echo "{endings.greeting("$SLURM_JOB_ID")} $SLURMD_NODENAME"'
    if in_array:
        task = endings.greeting(
            "${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}"
        )
        greeting = f'echo "{task} $SLURMD_NODENAME as $SLURM_JOB_ID"'
    setup = [greeting, *(["set -e", *spec.setup] if spec.setup else [])]
    # `module` is a function that only a login shell has.
    shell = "/bin/bash -l" if spec.setup else "/bin/bash"
    template = template or f"#!{shell}\n" + "{{directives}}\n\n{{command}}\n"
    first = [] if "setup" in _FIELD.findall(template) else [*setup, ""]
    fields = {"directives": map(_directive, words), "setup": setup, "command": [*first, *command]}
    return _FIELD.sub(lambda found: "\n".join(fields[found[1]]), template)


def guard() -> str:
    """The script that every batch script runs itself under."""
    return package_files.files(__package__).joinpath("guard.bash").read_text(encoding="utf-8")


def _split_head(text: str) -> tuple[list[str], list[str]]:
    """A script's lines before its first command, in which sbatch reads directives, and the rest."""
    lines = text.splitlines()
    head = list(itertools.takewhile(lambda line: line.strip()[:1] in ("#", ""), lines))
    return head, lines[len(head) :]


def _under_guard(text: str, arguments: str) -> str:
    """Make a script start itself again as a child of the guard, with the shell that it names."""
    head, body = _split_head(text)
    while not head[-1].startswith("#SBATCH"):  # These comments are about the first command.
        body.insert(0, head.pop())
    start = [
        "",
        "# The guard queues this script again if it is preempted before the job is up.",
        f'[ "${{1-}}" = guarded ] || exec /bin/bash {arguments} {head[0][2:].strip()} "$0" guarded',
        "shift",
    ]
    return "\n".join(["#!/bin/bash", *head[1:], *start, *body, ""])


def _for_job(
    job: JobRecord,
    places: Sequence[str],
    variables: Sequence[str],
    command: Sequence[str],
    guard_arguments: str,
) -> str:
    own = [f"--job-name={job.name}", *places, "--open-mode=append", "--export=ALL", "--requeue"]
    # Since Slurm 22.05, srun does not inherit --cpus-per-task.
    srun = [
        "srun",
        "--export=ALL",
        # One monitor on each node. The others outlast the first, unless the job does not start.
        *(["--ntasks-per-node=1", "--wait=10"] if job.spec.nodes > 1 else []),
        *([f"--cpus-per-task={job.spec.cpus}"] if job.spec.cpus else []),
    ]
    lines = [
        "# The job queues this script once more, to take over if it is evicted.",
        *(f"export {variable}" for variable in variables),
        "trap : TERM  # Stay while the job saves.",
        "# A preemption's notice reaches job steps only, so the job runs as one.",
        " \\\n  ".join([shlex.join(srun), *command]) + " || exit",
    ]
    text = _render(job.spec, job.worker.template, own, lines, in_array=bool(job.sweep))
    return _under_guard(text, guard_arguments)


def environment_file(target: Target) -> Path:
    return target.worker_secrets.with_suffix(".env")


def for_launch(target: Target) -> str:
    """The batch script of a launch."""
    output = target.worker_folder / target.output.relative_to(target.folder)
    paths = {
        successor.SCRIPT: output.with_suffix(".sh"),
        successor.ENVIRONMENT: environment_file(target),
    }
    words = target.command
    return _for_job(
        changed(target.job, spec=changed(target.job.spec, setup=target.setup)),
        [f"--chdir={target.worker_folder}", f"--output={_literal(str(output))}"],
        [f"{name}={shlex.quote(str(path))}" for name, path in paths.items()],
        [shlex.join(words[n : n + 2]) for n in range(0, len(words), 2)],
        shlex.join(map(str, [output.with_suffix(GUARD_SUFFIX), *paths.values()])),
    )


def for_array(first: Target) -> tuple[str, list[str]]:
    """A script that runs the member of its task's index, and the options that go with it."""
    assert first.job.sweep
    head = _split_head(for_launch(first))[0]
    jobs, sweep = first.worker_folder.parent, first.job.sweep
    mark = first.launch.tag.partition("-")[2]
    body = [
        f'member={sweep.id}$(printf %03d "$SLURM_ARRAY_TASK_ID")',
        f'cd {shlex.quote(str(jobs))}/"$member" || exit',
        f'exec /bin/bash "launches/$member-{mark}.sh"',
    ]
    if "\\" in str(jobs):
        raise RefusedError("Slurm cannot number the logs of a folder with a backslash in its path.")
    log = f"{_literal(str(jobs))}/{sweep.id}%3a/launches/{sweep.id}%3a-{mark}.log"
    options = [f"--job-name={sweep.name}", f"--chdir={jobs}", f"--output={log}"]
    return "\n".join([*head, *body, ""]), options


def for_export(job: JobRecord) -> str:
    """The batch script of an exported bundle, which is submitted from the bundle's folder."""
    command = f'{shlex.quote(job.python)} "$SLURM_SUBMIT_DIR/job.py"'
    kept = f'"$SLURM_SUBMIT_DIR/{EXPORTED}"'
    return _for_job(
        job,
        [f"--output={Path(EXPORTED).with_suffix('.log')}"],
        [f"{successor.SCRIPT}={kept}"],
        [command],
        f'"$SLURM_SUBMIT_DIR/{Path(EXPORTED).with_suffix(GUARD_SUFFIX)}" {kept} ""',
    )


def for_trial(spec: Spec) -> str:
    """A batch script for `sbatch --test-only`."""
    return _render(spec, read_template(spec), [], ["true"])


def _literal(path: str) -> str:
    """Slurm expands `%j` in an output path, unless the path has a backslash, which it drops."""
    return path.replace("\\", "\\\\") if "\\" in path else path.replace("%", "%%")
