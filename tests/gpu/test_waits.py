"""Every wait on a stream or an event is needed: without it, some program gets wrong bytes on the simulator."""

import ast
import contextlib
import functools
import importlib
import inspect
import types
from pathlib import Path

import pytest

import weightlib
from tests.cluster.job import Job
from tests.gpu import orderings, ranks
from tests.support import tiny

pytestmark = [pytest.mark.gpu, pytest.mark.simulated]

SOURCE = Path(weightlib.__file__).parent
WAITS = ("wait_for", "block_stream", "block_thread", "stream.synchronize", "_event.synchronize", "_event.wait")


def waits():
    """The module, function and line of each."""
    for file in sorted(SOURCE.rglob("*.py")):
        text = file.read_text()
        if "devices" in text or file.name == "devices.py":
            module = ".".join(file.relative_to(SOURCE.parent).with_suffix("").parts)
            for name, function in _functions(ast.parse(text)):
                for node in ast.walk(function):
                    called = ast.unparse(node.func) if isinstance(node, ast.Call) else ""
                    if called.endswith(WAITS):
                        yield pytest.param(module, name, node.lineno, id=f"{file.stem}.{name}:{called}")


def _functions(scope, prefix=""):
    for node in scope.body:
        if isinstance(node, ast.ClassDef):
            yield from _functions(node, f"{prefix}{node.name}.")
        elif isinstance(node, ast.FunctionDef):
            yield prefix + node.name, node


def _codes(code):
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes(constant)


@contextlib.contextmanager
def removed(module, name, line):
    """Run a function with one of its lines replaced by `pass`."""
    module = importlib.import_module(module)
    lines = inspect.getsource(module).splitlines()
    lines[line - 1] = lines[line - 1].removesuffix(lines[line - 1].lstrip()) + "pass"
    function = inspect.unwrap(functools.reduce(getattr, name.split("."), module))
    original, compiled = function.__code__, compile("\n".join(lines), module.__file__, "exec")
    function.__code__ = next(code for code in _codes(compiled) if code.co_qualname == name)
    try:
        yield
    finally:
        function.__code__ = original


def run_without(group, wait, program, *arguments):
    with removed(*wait):
        program(group, *arguments)


@pytest.mark.parametrize(("module", "name", "line"), list(waits()))
def test_a_wait_is_missed(tmp_path, module, name, line):
    if module.startswith(("weightlib.cluster", "weightlib.sync")):
        model = tmp_path / "model"
        program = [ranks.sync] if "sync" in module else [ranks.merge_on_the_cpu, model, tiny.save_llama(model)]
        with contextlib.closing(Job(2, tmp_path, backend="cpu:gloo,cuda:nccl")) as job, pytest.raises(AssertionError):
            job.run(run_without, (module, name, line), *program)
        return
    with removed(module, name, line), pytest.raises((AssertionError, weightlib.WeightlibError)):
        for program in orderings.PROGRAMS:
            orderings.run(program, tmp_path)


def test_reading_ahead_needs_the_callers_stream(tmp_path, monkeypatch):
    monkeypatch.setattr(orderings.iterator, "on_callers_streams", lambda function, devices: function)
    with pytest.raises(AssertionError):
        orderings.run(orderings.an_iterator_spares_memory_that_the_caller_still_reads, tmp_path)
