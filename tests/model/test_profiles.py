import os
from pathlib import Path

import pytest

from jupyter_preempt import PreemptError
from jupyter_preempt.api.targets import placement

CONFIG = """default = "café"

[profiles."café"]
backend = "local"
mem = "16G"
setup = \"\"\"
module load cuda
echo é
\"\"\"
"""


def test_with_no_file_the_local_profile_works():
    name, spec = placement.resolve(None, {})
    assert (name, spec.backend) == ("local", "local")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_reads_the_same_however_it_was_saved(folder, encoding, newline):
    (folder / "jupyter_preempt.toml").write_bytes(CONFIG.replace("\n", newline).encode(encoding))
    name, spec = placement.resolve(None, {})
    assert (name, spec.mem, spec.setup) == ("café", 16 << 30, ["module load cuda", "echo é"])


def test_later_files_win_and_options_win_over_all(folder, tmp_path, monkeypatch):
    user = Path(os.environ["JUPYTER_CONFIG_DIR"])
    user.mkdir()
    for path, keys in {
        user
        / "jupyter_preempt.toml": "cpus = 1\nkeep = 1\nmax-restarts = 1\nmem = '1G'\nenv = {A = 1}",
        folder / "jupyter_preempt.toml": "keep = 2\nmax_restarts = 2\nmem = '2G'\nenv = {B = true}",
        tmp_path / "named.toml": "max-restarts = 3\nmem = '3G'",
    }.items():
        path.write_text(f"[profiles.local]\n{keys}")
    monkeypatch.setenv("JUPYTER_PREEMPT_CONFIG", str(tmp_path / "named.toml"))
    _, spec = placement.resolve(None, {"mem": 4})
    assert (spec.cpus, spec.keep, spec.max_restarts, spec.mem) == (1, 2, 3, 4)
    assert spec.env == {"A": "1", "B": "true"}


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("[profiles.local]\npartiton = 'a'", "Did you mean `partition`?"),
        ("[profile.a]\nbackend = 'local'", "Did you mean `profiles`?"),
        ("mem = '1G'", "Options go under [profiles.NAME]"),
        ("default = 'locl'", "Did you mean `local`?"),
        ("[profiles.a]\nmem = '1G'", "names no backend"),
        ("[profiles.local]\nmem = 16", "with its unit"),
        ("[profiles.local]\nmem = \u201c1G\u201d", "straight quotes"),
    ],
)
def test_a_mistake_is_named(folder, text, said):
    (folder / "jupyter_preempt.toml").write_text(text)
    with pytest.raises(PreemptError) as refusal:
        placement.resolve(None, {})
    assert said in str(refusal.value)
