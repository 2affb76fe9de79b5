import ast
import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jupyter_preempt import PreemptError
from jupyter_preempt.model.sweeps import members


@pytest.mark.parametrize(
    ("text", "like", "values"),
    [
        ("x=1e-3, 3e-4,", 0.1, [0.001, 0.0003]),
        ("x=[1, 2]", 0, [1, 2]),
        ("x=range(1, 6, 2)", 0, [1, 3, 5]),
        ("x=[64,64],[32]", [1], [[64, 64], [32]]),
        ("x=adam,'a,b',007,1", "sgd", ["adam", "a,b", "007", "1"]),
        ("x=true,False,none", True, [True, False, None]),
    ],
)
def test_values_are_read_as_the_kernels_variable_suggests(text, like, values):
    assert members([text], {"x": like}) == [{"x": repr(value)} for value in values]


@pytest.mark.parametrize(
    ("texts", "said"),
    [
        (["cfg.lr=1,2"], "a variable of its own"),
        (["x=1,l"], "`l` is not a number"),
        (["x=1,1"], "has a value twice"),
        (["x=1", "x=2"], "is given twice"),
        (["x="], "is empty"),
        (["model=a,b"], "it is a object"),
        (["x=range(10000000000)"], "1000 members at most"),
    ],
)
def test_what_is_refused(texts, said):
    with pytest.raises(PreemptError, match=said):
        members(texts, {"x": 1, "model": object()})


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(st.text("1e-.,[](){}:'\"\\a \n\0", max_size=12))
def test_any_text_gives_literals_or_a_refusal(text):
    with contextlib.suppress(PreemptError):
        for member in members([f"x={text}"], {}):
            assert repr(ast.literal_eval(member["x"])) == member["x"]
