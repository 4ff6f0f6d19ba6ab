"""The layers are held by `make lint`. This holds that there are no circles, and that plugins use public names."""

import ast
import importlib
from graphlib import TopologicalSorter
from pathlib import Path

from tests.test_public_surface import MODULES as PUBLIC

SOURCE = Path(__file__).parent.parent / "src"
MODULES = {
    ".".join(p.relative_to(SOURCE).with_suffix("").parts).removesuffix(".__init__"): p for p in SOURCE.rglob("*.py")
}
#: `WeightModule.load` calls the loader, which is built on the hierarchy.
LATE_IMPORT = ("weightlib.weights.module", "weightlib.loading.declared_weights")


def imports(node, with_types):
    if isinstance(node, ast.ImportFrom):
        for alias in node.names:
            yield name if (name := f"{node.module}.{alias.name}") in MODULES else node.module
    elif with_types or not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from imports(child, with_types)


def test_no_files_import_each_other_in_a_circle():
    graph = {}
    for name, path in MODULES.items():
        # Elsewhere, a few types refer to each other, as a Lazy and its Step must.
        found = imports(ast.parse(path.read_text()), with_types=name.startswith("weightlib.weights"))
        graph[name] = {other for other in found if other in MODULES and (name, other) != LATE_IMPORT}
    assert set(TopologicalSorter(graph).static_order()) == MODULES.keys()


def test_built_in_plugins_import_only_public_names_and_each_other():
    packages = ("weightlib.quant.", "weightlib.adapter_kinds.", "weightlib.gguf.")
    vocabulary = ("weightlib.quant.codes", "weightlib.quant.grid")
    plugins = [name for name in MODULES if name.startswith(packages) and name not in vocabulary]
    assert len(plugins) > 15
    for name in plugins:
        own = [other for other in MODULES if other.rpartition(".")[0] == name.rpartition(".")[0]]
        for node in ast.walk(ast.parse(MODULES[name].read_text())):
            if isinstance(node, ast.Import):
                assert not any(alias.name.startswith("weightlib") for alias in node.names), name
            elif isinstance(node, ast.ImportFrom) and node.module.startswith("weightlib") and node.module not in own:
                assert node.module in PUBLIC, name
                assert {a.name for a in node.names} <= set(importlib.import_module(node.module).__all__), name


def test_built_in_plugins_use_no_private_member_of_the_core():
    for name in (name for name in MODULES if name.split(".")[1:2] in (["quant"], ["adapter_kinds"], ["gguf"])):
        for node in ast.walk(ast.parse(MODULES[name].read_text())):
            if isinstance(node, ast.Attribute) and node.attr.startswith("_") and not node.attr.endswith("__"):
                assert ast.unparse(node.value) in ("self", "cls", "super()") or node.attr == "_replace", name
            assert not (isinstance(node, ast.FunctionDef) and node.name in ("read", "pieces", "applied_later")), name
