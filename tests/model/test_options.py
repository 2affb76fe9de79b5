import pytest

from jupyter_preempt import PreemptError
from jupyter_preempt.model.options import parse_options
from jupyter_preempt.model.spec import Every, Gpus


@pytest.mark.parametrize(
    ("option", "forms", "value"),
    [
        ("mem", ["16G", "16GB", "16Gi", "16g", "16GiB", " 16 G ", "16384M"], 16 << 30),
        ("mem", ["1.5G", "1536m"], 3 << 29),
        ("time", ["2h", "120m", "02:00:00", "2:00:00", "1h60m", "7200s", "2 hours"], 7200),
        ("time", ["90m", "1.5h", "1h30m", "01:30:00"], 5400),
        ("time", ["1-06:00:00", "30h", "1d6h"], 108_000),
        ("gpus", ["a100:2"], Gpus(type="a100", count=2)),
        ("gpus", ["1", 1], Gpus(count=1)),
        ("every", ["250", 250], Every(steps=250)),
        ("every", ["5m"], Every(seconds=300)),
    ],
)
def test_the_forms_that_people_type(option, forms, value):
    assert [parse_options({option: form})[option] for form in forms] == [value] * len(forms)


@pytest.mark.parametrize(
    ("option", "typed", "said"),
    [
        ("mem", "16", "16G, 16GB, 16Gi"),
        ("mem", 16, "16G, 16GB, 16Gi"),
        ("mem", "-1G", "above zero"),
        ("mem", "0G", "above zero"),
        ("time", "90", "2h, 90m"),
        ("time", "30:00", "02:00:00"),
        ("cpus", "0", "1 or more"),
        ("cpus", "2.5", "whole number"),
        ("gpus", "a100", "a100:2"),
        ("every", "0", "250"),
        ("env", "no value", "NAME=VALUE"),
        ("partition", "a\nb", "one line"),
        ("partiton", "a", "Did you mean `partition`?"),
    ],
)
def test_a_refusal_names_the_forms(option, typed, said):
    with pytest.raises(PreemptError) as refusal:
        parse_options({option: typed})
    assert said in str(refusal.value)
