"""The analysis of bytecode agrees with the compiler's own, on the standard library's code."""

import argparse
import asyncio.base_events
import contextlib
import inspect
import tarfile

import pytest

from jupyter_preempt.runner.interpreter.bytecode import Bytecode
from jupyter_preempt.runner.rewrite.sources import nested_code


@pytest.mark.parametrize("module", [argparse, asyncio.base_events, contextlib, tarfile])
def test_the_stack_is_as_deep_as_the_compiler_has_it(module):
    codes = list(nested_code(compile(inspect.getsource(module), "module", "exec")))
    deepest = [max(Bytecode(code).depths.values()) for code in codes]
    assert deepest == [code.co_stacksize for code in codes]


def test_a_variable_is_live_only_until_its_last_read():
    def function(first, second, third):
        for item in first:
            second = item
            try:
                print(second)
            except OSError:
                print(third)

    bytecode = Bytecode(function.__code__)
    turn = next(one.start for one in bytecode.instructions if one.name == "FOR_ITER")
    assert bytecode.is_between_iterations(turn)
    live = [name for name in function.__code__.co_varnames if bytecode.may_read(name, turn)]
    assert live == ["third"]
