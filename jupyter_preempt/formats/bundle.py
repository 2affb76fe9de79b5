"""A bundle on disk: `job.py`, `bundle.json`, and the folders beside them."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from .checkpoints import Checkpoints
from .folder_plan import FolderPlan
from .json_files import checking, read_json, write_json
from .pieces import Pieces
from .run_layout import RunLayout

ORIGIN = "origin"  # The name of the checkpoint that `--after` or `--from` starts from.


@dataclass
class BundleManifest:
    """`bundle.json`: what a bundle holds, and what was found out about it at the submit."""

    workdir: FolderPlan
    command: list[str] | None = None  # Set when the job is a command and not a cell.
    script: int | None = None  # Where in the command a script whose loops are tracked is named.
    has_explicit_loop: bool = False  # The command saves itself with `preempt.loop`.
    modules: list[str] = field(default_factory=list)  # The user's own, in the working folder.
    adapters: dict[str, str] = field(default_factory=dict)  # See `adapters.registered`.
    prepare: str | None = None  # A project's script, sourced before the command.
    imports: list[str] = field(default_factory=list)  # Top-level modules that are not the user's.
    # The kernel's top-level modules, each with those of `imports` that have imported from it.
    loaded: dict[str, list[str]] = field(default_factory=dict)
    env: dict[str, str | None] = field(default_factory=dict)  # None removes a variable.
    # Entries of `sys.path`: where each goes, and a path that is absolute or in the working folder.
    sys_path: list[list[str]] = field(default_factory=list)
    flags: int = 0
    packs: dict[str, list[list[str]]] = field(default_factory=dict)
    pack_of: dict[str, str] = field(default_factory=dict)
    fingerprints: dict[str, str] = field(default_factory=dict)
    places: dict[str, str] = field(default_factory=dict)  # The cell and line that made each.
    plain: list[str] = field(default_factory=list)  # Variables that are only numbers and text.
    rebuilt: list[str] = field(default_factory=list)  # Variables that are made on the worker.
    of_the_machine: list[str] = field(default_factory=list)  # Each attempt has its own value.
    checksums: dict[str, str] = field(default_factory=dict)  # Quick ones, of what is remade.
    loose_checksums: dict[str, str] = field(default_factory=dict)  # See `loose_fingerprint`.
    unsendable: list[str] = field(default_factory=list)  # What can only be remade.
    probes: dict[str, str] = field(default_factory=dict)  # The kernel's answers, as digests.
    depends_on: dict[str, list[str]] = field(default_factory=dict)  # Each variable's probes.
    # For a rebuild. Statements are named by their place.
    made_by: dict[str, list[str]] = field(default_factory=dict)  # Each variable's statements.
    essential: list[str] = field(default_factory=list)  # The kernel's values cannot replace these.
    unobserved: list[str] = field(default_factory=list)  # These may have drawn numbers unseen.
    on_the_cpu: bool = False  # The kernel had no accelerator.
    optimizers: dict[str, list[str]] = field(default_factory=dict)  # Each one's model and place.
    # For a model, the training that was left out although it has a `.cuda()`.
    unseen_moves: dict[str, str] = field(default_factory=dict)
    graph_nodes: int = 0  # How many autograd had made in the kernel: see `backward_order`.
    ranks_work_together: bool = False
    has_a_rank_for_each_gpu: bool = False
    joins_ranks: bool = False  # It needs the variables that `torchrun` sets, even when it is alone.
    random: dict[str, str] = field(default_factory=dict)  # Digests of the kernel's generators.
    assigned: list[str] = field(default_factory=list)  # See `variables.assigned_attributes`.
    called: list[str] = field(default_factory=list)  # See `ambient.capture`.
    machine: dict[str, Any] = field(default_factory=dict)
    origin: dict[str, Any] | None = None
    sweep: str | None = None  # The id of the sweep whose members share this bundle.
    swept: dict[str, str] = field(default_factory=dict)  # The kernel's values of the swept names.

    @property
    def tracked(self) -> bool:
        return self.command is None or self.script is not None


class Bundle:
    """A bundle's folder: the job's code, values and files, and a copy of the runner."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.program = folder / "job.py"
        self.files = folder / "files"
        self.listing = folder / "entries.json"
        self.runtime = folder / "runtime.zip"
        self.settings = folder / "run.json"
        self.pieces = Pieces(folder / "pieces")
        self.origin = Checkpoints(folder / ORIGIN)

    def manifest(self) -> BundleManifest:
        path, known = self.folder / "bundle.json", BundleManifest.__dataclass_fields__
        with checking(path):
            return BundleManifest(**{k: v for k, v in read_json(path).items() if k in known})

    def checkpoints(self, layout: RunLayout) -> Checkpoints:
        """The checkpoints of a run of this bundle. They may use the bundle's pieces."""
        return Checkpoints(layout.checkpoints, [self.pieces.folder])

    def write_manifest(self, manifest: BundleManifest) -> None:
        write_json(self.folder / "bundle.json", asdict(manifest))


def checkpoints_in(folder: Path) -> Checkpoints:
    """The checkpoints in a job's folder."""
    return Bundle(folder / "bundle").checkpoints(RunLayout(folder))
