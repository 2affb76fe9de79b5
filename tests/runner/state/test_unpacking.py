import pytest

import jupyter_preempt as preempt
from jupyter_preempt.formats.pieces import Pieces
from jupyter_preempt.runner.cell import display, shell, trainings
from jupyter_preempt.runner.state.unpacking import Purpose, Unpacker, Unpacking


@pytest.mark.parametrize(
    ("module", "value"),
    [
        ("injob", preempt.log),
        ("injob", preempt.loop),
        ("trainings", preempt.training),
        ("formats", preempt.PreemptError),
        ("trainings", trainings.Training),
        ("display", display.clear_output),
        ("display", display._Handle),
        ("shell", shell.Lines),
    ],
)
def test_a_variable_that_names_a_module_of_the_first_release_is_loaded(tmp_path, module, value):
    pieces = Pieces(tmp_path / "pieces")
    pickled = f"cjupyter_preempt.runner.{module}\n{value.__name__}\n.".encode()
    pack = [[pieces.put(b'{"regions": []}')], [pieces.put(pickled)], []]
    assert Unpacker(Unpacking({}, Purpose.PULL), pieces, pack).load() is value


def test_a_variable_that_holds_open_gets_the_open_of_each_attempt(cells):
    job = cells.assert_exact("""
        opener, result = open, []
        for i in range(3):
            result.append(opener is open); tick()
    """)
    pieces = (job.run / "checkpoints/pieces").iterdir()
    assert not [piece for piece in pieces if b"OpenedFiles" in piece.read_bytes()]
