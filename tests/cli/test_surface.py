"""Flags and JSON keys are kept for good. To add one, run `python -m tests.cli.test_surface` and review the diff."""

import contextlib
import dataclasses
import io
import json
import os
import tempfile
from pathlib import Path
from unittest import mock

from tests.support.samples import DATA
from weightlib import tools
from weightlib.cli import main
from weightlib.cli.arguments import _parser

SNAPSHOT = DATA / "cli-surface.txt"
MODEL = str(DATA / "checksums-v1")
#: Their keys are data, such as files, dtypes and layers, or another snapshot has them.
OPEN_MAPPINGS = {"config", "options", "files", "quant", "experts", "elements_by_dtype", "bytes_by_dtype"}


def flags():
    for command, parser in _parser()[1].items():
        for action in parser._actions:
            yield f"{command} {' '.join(action.option_strings) or action.metavar}"


def keys(value, path):
    if isinstance(value, list):
        for item in value:
            yield from keys(item, f"{path}[]")
    elif isinstance(value, dict):
        for key, item in value.items():
            yield f"{path}.{key}"
            if key not in OPEN_MAPPINGS:
                yield from keys(item, f"{path}.{key}")


def json_keys(folder):
    runs = {
        "load": ["load", MODEL],
        "plan": ["plan", MODEL, "--tp-size=2", "--ep-size=2"],
        "plan --explain": ["plan", MODEL, "--explain=model.norm.weight"],
        "inspect": ["inspect", MODEL],
        "verify": ["verify", MODEL],
        "shard": ["shard", MODEL, f"{folder}/sharded"],
        "synth": ["synth", f"{folder}/random", "--like", MODEL],
        "publish": ["publish", MODEL, "acme/tiny", "--rank=1"],
        "plugins": ["plugins"],
        "error": ["load"],
    }
    for label, arguments in runs.items():
        with contextlib.redirect_stdout(io.StringIO()) as out, mock.patch.dict(os.environ, RANK="0", WORLD_SIZE="1"):
            assert main([*arguments, "--json"]) == (2 if label == "error" else 0)
        yield from keys(json.loads(out.getvalue()), f"{label} json")


def surface(folder):
    return sorted({*flags(), *json_keys(folder)})


def test_the_surface_is_the_recorded_one(tmp_path):
    assert surface(tmp_path) == SNAPSHOT.read_text().splitlines()


def test_every_tool_and_result_has_a_docstring():
    for name in tools.__all__:
        value = getattr(tools, name)
        # A dataclass without one is given its signature.
        assert value.__doc__ and not (dataclasses.is_dataclass(value) and value.__doc__.startswith(f"{name}(")), name


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        SNAPSHOT.write_text("".join(f"{line}\n" for line in surface(Path(temporary))))
