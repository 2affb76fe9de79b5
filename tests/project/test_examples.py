from rigs.notebooks import output_of


def test_the_quickstart(folder):
    output = output_of("01_quickstart.ipynb", folder)
    assert "evicted on" in output
    assert "The same weights and losses: True" in output
