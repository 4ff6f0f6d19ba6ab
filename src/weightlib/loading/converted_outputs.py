"""A plan's outputs as a transformers model holds them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from weightlib.conversions.tables import Conversion, ConversionTables
from weightlib.errors import Problems
from weightlib.options import shards_anything
from weightlib.planner.outputs import Output
from weightlib.planner.rank_plan import RankPlan
from weightlib.weights.names import module_of


@dataclass
class ConvertedOutputs:
    #: The model's spelling of outputs' names, with or without the base model's prefix.
    renamed: dict[str, str] = field(default_factory=dict)
    #: The model's tensors that are joined, split or reordered from outputs, and the names of those outputs.
    made: dict[str, Output] = field(default_factory=dict)
    consumed: set[str] = field(default_factory=set)
    #: For each output whose conversion would not hold for a share or for packed values, the reason.
    held_back: dict[str, str] = field(default_factory=dict)


def convert_outputs(
    model: Any, own_names: Iterable[str], plan: RankPlan, outputs: Mapping[str, Output], names: Mapping[str, str]
) -> ConvertedOutputs:
    """`names` has, for each name to give to the tables, the name of its output."""
    tables = ConversionTables(model, set(own_names), names)
    converted = ConvertedOutputs({names[name]: renamed for name, renamed in tables.renamed.items()})
    problems = Problems()
    for conversion in tables.conversions:
        sources = {name: outputs[plan.ties.aliases.get(names[name], names[name])] for name in conversion.sources}
        own = [names[name] for name in conversion.sources]
        if remedy := _obstacle(plan, sources.values()):
            for name in own:
                del converted.renamed[name]
                converted.held_back[name] = f"{conversion.label}, which {remedy}"
            continue
        with problems.collect():
            converted.made |= _results(conversion, sources)
            converted.consumed.update(own)
    problems.raise_any()
    return converted


def _obstacle(plan: RankPlan, sources: Iterable[Output]) -> str | None:
    if any(output.packed for output in sources):
        return "cannot be done to packed weights: pass dequantize=True"
    if shards_anything(plan.config):
        return "needs whole tensors: leave out the mesh, and give the module DTensors to load shares"
    return None


def _results(conversion: Conversion, sources: Mapping[str, Output]) -> dict[str, Output]:
    stored = {name: output.value for name, output in sources.items()}
    if conversion.transposes_by_shape:
        # The family knows the orientation even of a square stack, from the shape of the other.
        stored |= {name: stored[name].transposed() for name, output in sources.items() if output.transposed}
    values = conversion.apply(stored)
    return {name: Output(name, module_of(name), "weight", value.shape, value) for name, value in values.items()}
