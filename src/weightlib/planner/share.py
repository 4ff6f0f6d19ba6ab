"""Which part of a model a rank holds."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from weightlib.planner.binding import Bound
from weightlib.planner.slicing import dims_of
from weightlib.splits import Experts, Heads, Mesh, Vocab
from weightlib.weights.names import module_of


@dataclass(frozen=True)
class Share:
    """Which part of the model a rank holds. What does not apply to a model is empty."""

    layers: range = range(0)
    heads: range = range(0)
    kv_heads: range = range(0)
    #: The token ids of the real rows of the embedding and the head. Rows after them are padding.
    vocab: range = range(0)
    #: By layer: the global id of each local expert, in order.
    experts: Mapping[int, tuple[int, ...]] = field(default_factory=dict)
    #: By module: the tensor-parallel ranks that must average their statistics, for a norm that spans several.
    reductions: Mapping[str, range] = field(default_factory=dict)


def share_of(
    weights: Sequence[Bound], layers: range, mesh_for: Callable[[int | None], Mesh], reductions: Mapping[str, range]
) -> Share:
    """It describes the text model alone, whatever heads and experts a tower has."""
    mesh = mesh_for(None)
    heads: dict[str, range] = {}
    vocab = range(0)
    experts = {}
    for weight in weights:
        axes, layer = weight.first.axes, weight.text_layer
        if layer is None:
            if weight.is_text and axes and isinstance(axes[0], Vocab):
                vocab = _real_rows(axes[0], mesh)
        elif axes and isinstance(axes[0], Experts):
            if layer not in experts and (layer in layers or not weight.is_text):
                experts[layer] = tuple(e for e in mesh_for(layer).share(axes[0]) if e is not None)
        elif not heads.keys() >= {"heads", "KV heads"}:
            for dim in (dim for part in weight.modules for axis in part.axes for dim in dims_of(axis)):
                if isinstance(dim, Heads) and dim.name not in heads:
                    heads[dim.name] = dim.heads(mesh)
    query_heads = heads.get("heads", range(0))
    return Share(layers, query_heads, heads.get("KV heads", query_heads), vocab, experts, reductions)


def reductions_of(weights: Iterable[Bound], mesh: Mesh, is_fused: bool) -> dict[str, range]:
    """The norms whose groups span several ranks, under their names in the layout."""
    found = {}
    for weight in weights:
        if (groups := weight.declaration.reduced_over) is not None:
            part = mesh.part(groups)
            if (ranks := part.size // groups.count) > 1:
                first = part.rank - part.rank % ranks
                found[module_of(weight.name if is_fused else weight.first.stored.label())] = range(first, first + ranks)
    return found


def _real_rows(vocab: Vocab, mesh: Mesh) -> range:
    rows = mesh.share(vocab)
    start = min(mesh.part(vocab).rank * len(rows), vocab.extent)
    return range(start, start + len(rows.real))
