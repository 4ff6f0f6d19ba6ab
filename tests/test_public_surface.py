"""Every public name is kept for good. To add one, run `python -m tests.test_public_surface` and review the diff."""

import ast
import dataclasses
import importlib
import inspect
import re
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from types import FunctionType

import pydantic

from weightlib.lora.adapter_config import AdapterConfig
from weightlib.lora.factors import BlockUpdate
from weightlib.lora.open_adapter import OpenAdapter

ROOT = Path(__file__).parent.parent
SNAPSHOT = ROOT / "tests/data/public-surface.txt"
MODULES = ["weightlib"] + [
    f"weightlib.{name}"
    for name in ("checkpoint", "integrations", "lazy", "lora", "models", "quant", "splits", "testing", "tools")
]
#: Only weightlib makes these, so their constructors are private.
RESULTS = {"Checkpoint", "FillReport", "LoadStats", "LoraFactors", "LoraShare", "PackedModule", "Plan", "Share"}
RESULTS |= {"Inspection", "Published", "Sharded", "Synthesized", "TensorRow", "TraceReport", "Verified", "Weights"}
RESULTS |= {"AdapterConfig", "Container", "Mesh", "OpenAdapter", "Selection", "StoredModule", "StoredTensor"}
RESULTS |= {"BlockUpdate", "Lazy", "Quantizer", "StagedUpdate"}
#: The members that are public though they begin with an underscore.
HOOKS = {"WeightModule": ["_postprocess"], "AtomicWeight": ["_get_split_func"], "StagedUpdate": ["__enter__"]}
#: A `LoraWeight` is handed these, and need not import them.
HANDED = {
    "LoraWeight.merge.update": BlockUpdate,
    "LoraWeight.quant": OpenAdapter,
    "LoraWeight.quant.config": AdapterConfig,
}


def public_names():
    for module in map(importlib.import_module, MODULES):
        for name in sorted(module.__all__):
            yield f"{module.__name__}.{name}", getattr(module, name)


def signature(function):
    """Without annotations, whose text differs between versions of Python."""
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return re.sub(r" at 0x\w+", "", str(inspect.Signature(parameters)))


def is_ours(kind):
    return kind.__module__.startswith("weightlib")


def describe(name, value):
    if inspect.isfunction(value):
        yield name + signature(value)
    elif inspect.isclass(value) and is_ours(value):
        yield f"class {name}({', '.join(base.__name__ for base in value.__mro__[1:] if is_public(base))})"
        yield from (f"{name}.{member}" for member in sorted(members(value)))
    else:
        yield name


def is_public(kind):
    return kind in (ValueError, KeyError, Mapping) or any(value is kind for _, value in public_names())


def marked(kind, word):
    """The members that a class's docstring lists after "Public:" or "Private:"."""
    return re.findall(r"`(\w+)`", (kind.__doc__ or "").partition(f"{word}: ")[2])


def members(kind):
    found = {}
    inherited = {owner for base in kind.__mro__[1:] if is_public(base) for owner in base.__mro__}
    for owner in (owner for owner in reversed(kind.__mro__) if is_ours(owner) and owner not in inherited):
        fields = [field.name for field in dataclasses.fields(owner)] if dataclasses.is_dataclass(owner) else []
        found |= dict.fromkeys([*fields, *inspect.get_annotations(owner)], "")
        for name, member in dict(vars(owner)).items():
            member = getattr(member, "__func__", member)
            if inspect.isfunction(member) and not name.startswith("model_"):
                found[name] = signature(member)
            elif isinstance(member, property | cached_property):
                found[name] = ""
    if issubclass(kind, pydantic.BaseModel):
        found |= {
            name: f" = {field.default!r}".removesuffix(" = PydanticUndefined")
            for name, field in kind.model_fields.items()
        }
    if issubclass(kind, tuple):
        found["__init__"] = signature(kind)
    public, private = marked(kind, "Public"), marked(kind, "Private")
    assert {*public, *private} <= found.keys(), kind
    # Overriding a private method does not publish it.
    private += [name for base in kind.__mro__[1:] for name in marked(base, "Private")]
    names = public or [name for name in found if not name.startswith("_") and name not in private]
    names += HOOKS.get(kind.__name__, [])
    constructor = ["__init__"] if "__init__" in found and kind.__name__ not in RESULTS else []
    return [name + found[name] for name in (*constructor, *names)]


def vllm_trainer_info():
    """Read from its source, since its base class is vLLM's."""
    name, source = "WeightlibTrainerInitInfo", ROOT / "src/weightlib/integrations/vllm/transfer_trainer.py"
    (kind,) = (node for node in ast.parse(source.read_text()).body if getattr(node, "name", None) == name)
    fields = [node for node in kind.body if isinstance(node, ast.AnnAssign)]
    parameters = [
        "*" if field.target.id == "_" else field.target.id + (f"={ast.unparse(field.value)}" if field.value else "")
        for field in fields
        if not ast.unparse(field.annotation).startswith("ClassVar")
    ]
    yield f"class weightlib.integrations.vllm.{name}({', '.join(map(ast.unparse, kind.bases))})"
    yield f"weightlib.integrations.vllm.{name}.__init__(self, {', '.join(parameters)})"


def surface():
    lines = [line for name, value in public_names() for line in describe(name, value)]
    lines += vllm_trainer_info()
    return lines + [f"{name}.{member}" for name, kind in HANDED.items() for member in sorted(members(kind))]


def test_the_surface_is_the_recorded_one():
    assert surface() == SNAPSHOT.read_text().splitlines()


def test_every_name_has_a_docstring_and_is_in_the_reference():
    reference = (ROOT / "docs/api.md").read_text()
    for name, value in public_names():
        short = name.rpartition(".")[2]
        assert re.search(rf"`{short}\b", reference), name
        if inspect.isfunction(value) or (inspect.isclass(value) and is_ours(value)):
            # Dataclasses and named tuples make one up from their fields.
            assert value.__doc__ and not value.__doc__.startswith(f"{short}("), name


def test_every_public_method_and_property_has_a_docstring():
    for name, value in public_names():
        for member in members(value) if inspect.isclass(value) and is_ours(value) else ():
            attribute = re.split("[( ]", member)[0]
            found = inspect.getattr_static(value, attribute, None)
            if isinstance(found, FunctionType | classmethod | staticmethod | property | cached_property):
                assert attribute == "__init__" or inspect.getdoc(getattr(value, attribute)), f"{name}.{attribute}"


if __name__ == "__main__":
    SNAPSHOT.write_text("\n".join(surface()) + "\n")
