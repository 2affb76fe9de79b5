import pytest
from matplotlib.figure import Figure
from rigs.jobs import configure


@pytest.fixture
def gate(folder, tmp_path, monkeypatch):
    """`lab.TRAINING` ends once this exists."""
    configure('default = "here"', "[profiles.here]", 'backend = "local"')
    figure = Figure(figsize=(3, 2))
    figure.subplots().plot([3, 1, 2])
    figure.savefig(folder / "given.png")
    monkeypatch.setenv("GATE", str(tmp_path / "gate"))
    return tmp_path / "gate"
