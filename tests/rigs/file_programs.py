"""Random programs of file operations, and the folders that they work on.

A program is data. The job imports this file as a library, and calls `perform` for each operation.
"""

import errno
import glob
import hashlib
import json
import mmap
import os
import random
import shutil
import sqlite3
import subprocess
from pathlib import Path

FOLDERS = [
    "",
    "small/",
    "small/in/",
    "big/",
    "big/in/",
    "big/in/deep/",
    "crowd/",
    "new/",
    "big/new/",
]
FILES = ["a.txt", "b.txt", "c.bin", "link.txt", "fresh.txt"]
LARGE = "big/weights"  # It makes its folder too large to copy.


def make_tree(root, large=False):
    for folder in FOLDERS[:-2]:
        (root / folder).mkdir(parents=True, exist_ok=True)
        for name in FILES[:3]:
            (root / folder / name).write_text(f"{folder}{name}\n" * (9000 if "bin" in name else 3))
        (root / folder / "link.txt").symlink_to("a.txt")
    (root / "empty").mkdir()
    (root / "artifacts").mkdir()  # Every job has one.
    for number in range(210 if large else 3):
        (root / "crowd" / str(number)).write_text(str(number))
    if large:
        with open(root / LARGE, "wb") as file:
            file.truncate(33 << 20)


def tree_of(root):
    """Each entry with its kind and content. `os.walk` and `islink` are under test too."""
    found = {}
    for folder, inner, files in os.walk(root):
        for path in (Path(folder, name) for name in inner + files):
            name = str(path.relative_to(root))
            if path.is_symlink():
                found[name] = f"link to {os.readlink(path)}"
            elif path.is_dir():
                found[name] = "folder"
            else:
                with open(path, "rb") as file:
                    digest = hashlib.md5(file.read(1 << 20)).hexdigest()[:8]
                found[name] = f"{path.stat().st_size} {digest} {path.stat().st_mode & 0o111}"
    return found


def _write(path, mode, text, offset=0):
    with open(path, mode) as file:
        file.seek(offset) if offset else None
        file.write(text)


def _through_memory(path, text):
    _write(path, "r+", text, offset=1)  # Or nothing shows that the file is the job's to undo.
    with open(path, "r+b") as file, mmap.mmap(file.fileno(), 0) as memory:
        memory[0] = (memory[0] + len(text)) % 128


def _insert(folder, text):
    database = sqlite3.connect(os.path.join(folder, "rows.db"))
    try:
        database.execute("create table if not exists rows(text)")
        database.execute("insert into rows values (?)", (text,))
        database.commit()
        return database.execute("select count(*) from rows").fetchone()
    finally:
        database.close()


def _by_descriptor(folder, text):
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        file = os.open("a.txt", os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o644, dir_fd=descriptor)
        os.write(file, text.encode())
        os.close(file)
        os.rename("b.txt", "fresh.txt", src_dir_fd=descriptor, dst_dir_fd=descriptor)
    finally:
        os.close(descriptor)


def _from_inside(folder, text):
    before = os.getcwd()
    os.chdir(folder)
    try:
        _write("b.txt", "a", text)
    finally:
        os.chdir(before)


def _replace(path, text):
    _write(f"{path}.part", "w", text)
    os.replace(f"{path}.part", path)


def _shell(script):
    def run(*words):
        done = subprocess.run(["sh", "-c", script, "sh", *words], capture_output=True, text=True)
        return done.returncode, sorted(done.stdout.replace(os.environ["OUTSIDE"], "").split())

    return run


def _listing(folder):
    return sorted((e.name, e.is_dir(), e.is_file(), e.is_symlink()) for e in os.scandir(folder))


# Each with its arguments: a file, a folder, or a text.
OPERATIONS = {
    "write": ("ft", lambda path, text: _write(path, "w", text)),
    "append": ("ft", lambda path, text: _write(path, "a", text)),
    "create": ("ft", lambda path, text: _write(path, "x", text)),
    "patch": ("ft", lambda path, text: _write(path, "r+", text, offset=len(text) * 5000)),
    "replace": ("ft", _replace),
    "map": ("ft", _through_memory),
    "truncate": ("ft", lambda path, text: os.truncate(path, len(text))),
    "remove": ("f", os.remove),
    "rename": ("ff", os.rename),
    "copy": ("ff", lambda one, other: bool(shutil.copy2(one, other))),
    "chmod": ("f", lambda path: os.chmod(path, 0o755)),
    "symlink": ("f", lambda path: os.symlink("b.txt", path)),
    "mkdir": ("d", os.mkdir),
    "rmdir": ("d", os.rmdir),
    "rmtree": ("D", shutil.rmtree),
    "rename folder": ("DD", os.rename),
    "copytree": ("DD", lambda one, other: bool(shutil.copytree(one, other, symlinks=True))),
    "insert": ("dt", _insert),
    "by descriptor": ("dt", _by_descriptor),
    "from inside": ("dt", _from_inside),
    "read": ("f", lambda path: hashlib.md5(Path(path).read_bytes()).hexdigest()),
    "lstat": ("f", lambda path: (os.path.islink(path), os.lstat(path).st_size)),
    "list": ("d", _listing),
    "walk": ("D", lambda folder: sorted(tree_of(folder).items())),
    "glob": ("D", lambda folder: len(glob.glob(f"{folder}/**", recursive=True))),
    "echo": ("tf", _shell('echo "$1" >> "$2"')),
    "sed": ("f", _shell('sed -i s/t/T/ "$1"')),
    "cp": ("DD", _shell('cp -a --remove-destination "$1" "$2"')),
    "mv": ("ff", _shell('mv "$1" "$2"')),
    "rm": ("D", _shell('rm -r "$1"')),
    "find": ("D", _shell('find "$1" -type f -name "*.txt"')),
    "find and delete": ("D", _shell('find "$1" -name b.txt -delete')),
    "execdir": ("D", _shell('find "$1" -name a.txt -execdir truncate -s 2 {} +')),
    "tar": ("Dd", _shell('tar -C "$1" -cf - a.txt link.txt | tar -C "$2" -xf -')),
}


def program(seed, length):
    """The operations as text in which no file's name can be found."""
    generator = random.Random(seed)

    def argument(kind, number):
        if kind == "t":
            return f"step {number} " * generator.randint(1, 3)
        start = generator.choice(["", "", "$HERE/", "$OUTSIDE/", "$OUTSIDE/", "big/in/../../"])
        folders = [f for f in FOLDERS if f not in ("", "big/")] if kind == "D" else FOLDERS
        folder = start + generator.choice(folders)
        return folder + generator.choice(FILES) if kind == "f" else folder.rstrip("/") or "."

    names = generator.choices(list(OPERATIONS), k=length)
    steps = [[name, *(argument(k, n) for k in OPERATIONS[name][0])] for n, name in enumerate(names)]
    return json.dumps(steps).encode().hex()


def steps_of(text):
    return json.loads(bytes.fromhex(text))


def perform(name, *arguments):
    """What the operation returns, or how it fails."""
    words = [os.path.expandvars(word.replace("$HERE", os.getcwd())) for word in arguments]
    places = [os.path.realpath(word) for word in words]
    if name in ("copytree", "cp") and f"{places[1]}/".startswith(f"{places[0]}/"):
        return "into itself"
    try:
        return repr(OPERATIONS[name][1](*words)).replace(os.getcwd(), "")
    except OSError as error:
        return errno.errorcode.get(error.errno, type(error).__name__)
    except (ValueError, sqlite3.Error) as error:
        return str(error)
