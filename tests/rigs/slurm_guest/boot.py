"""Boots the QEMU guest of `scripts/test-slurm`, which runs pytest with these arguments.

The guest has no network. It sees the project and its interpreter, read-only, at the same paths.
"""

import os
import shlex
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

BUILT = Path(".tools/slurm-guest").resolve()
DEFAULT = ["tests/backends", "tests/faults", "-k", "slurm", "-m", "confined and not soak"]


def shared_folders():
    paths = {Path(path).resolve() for path in (sys.prefix, sys.base_prefix, ".")}
    return sorted(path for path in paths if not paths & set(path.parents))


def main(words):
    with tempfile.TemporaryDirectory() as name:
        folder, shared = Path(name), shared_folders()
        settings = {
            "shared": list(map(str, shared)),
            "project": [str(Path.cwd())],
            "command": [sys.executable, "-m", "pytest", *(words or DEFAULT)],
        }
        lines = [f"{key}=({shlex.join(value)})\n" for key, value in settings.items()]
        (folder / "settings").write_text("".join(lines))
        with tarfile.open(folder / "given.tar", "w") as archive:
            archive.add(folder / "settings", "settings")
            archive.add(Path(__file__).with_name("init"), "init")
        # Emulated, the guest's clock follows its instructions, so that the tests' time limits hold.
        emulated = [("-accel", "tcg"), ("-icount", "shift=0")]
        native = [("-accel", "kvm"), ("-smp", "2")]
        kernel_line = (
            "root=/dev/vda init=/init console=ttyS0 mitigations=off quiet noresume panic=-1"
        )
        options = [
            *(native if os.environ.get("QEMU_ACCEL") == "kvm" else emulated),
            ("-cpu", "Nehalem"),
            ("-m", "6G"),
            ("-display", "none"),
            ("-nic", "none"),
            ("-serial", "stdio"),
            ("-serial", f"file:{folder / 'status'}"),
            ("-kernel", BUILT / "kernel"),
            ("-initrd", BUILT / "initrd"),
            ("-append", kernel_line),
            ("-drive", f"file={BUILT / 'disk'},format=raw,if=virtio,snapshot=on"),
            ("-drive", f"file={folder / 'given.tar'},format=raw,if=virtio"),
        ]
        for number, path in enumerate(shared):
            share = f"local,path={path},mount_tag=share{number},security_model=none,readonly=on"
            options.append(("-virtfs", f"{share},multidevs=remap"))
        flat = [word for pair in options for word in pair]
        subprocess.run(
            ["qemu-system-x86_64", "-no-reboot", *flat], stdin=subprocess.DEVNULL, check=True
        )
        return int((folder / "status").read_text().strip() or 1)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
