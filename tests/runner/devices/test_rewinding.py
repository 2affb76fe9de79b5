"""A kernel's value is taken back to an earlier outline of it, wholly or not at all."""

import copy
from types import SimpleNamespace

import pytest

from jupyter_preempt.runner.devices.outline import outline_of
from jupyter_preempt.runner.devices.rewinding import rewind


def state():
    groups = [{"lr": 0.1, "betas": (0.9, 0.99)}]
    return SimpleNamespace(groups=groups, losses=[1.0] * 100, text="x" * 500, mode=None)


def test_settings_and_additions_are_undone():
    value = state()
    then = outline_of(value)
    value.groups[0].update(lr=0.5, initial_lr=0.1)
    value.groups.append({"lr": 1})
    value.losses += [2.0, 3.0]
    value.mode, value.head = "eval", [1]
    assert rewind(value, then) and value == state()


@pytest.mark.parametrize(
    "change",
    [
        lambda value: value.losses.pop(),
        lambda value: value.groups[0].pop("betas"),
        lambda value: value.groups[0].update(betas=(0.5, 0.99)),
        lambda value: setattr(value, "groups", {}),
        lambda value: setattr(value, "text", "short"),
    ],
)
def test_what_is_lost_leaves_the_value_alone(change):
    value = state()
    then = outline_of(value)
    value.mode = "eval"
    change(value)
    changed = copy.deepcopy(value)
    assert not rewind(value, then) and value == changed
