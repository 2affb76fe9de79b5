import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_typescript_types_are_those_of_the_python_types():
    command = [sys.executable, ROOT / "scripts" / "typescript-types"]
    committed = (ROOT / "labextension" / "src" / "messages.ts").read_text()
    assert subprocess.check_output(command, text=True) == committed, (
        "Run: python scripts/typescript-types > labextension/src/messages.ts"
    )
