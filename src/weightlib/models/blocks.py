"""The small vocabulary that families are written in. Modules are named without `.weight`."""

from collections.abc import Sequence

from weightlib.splits import Dim, Heads
from weightlib.splits.fused import Axis
from weightlib.weights.atomic import AtomicWeight
from weightlib.weights.declaration import CkptWeightInfo
from weightlib.weights.module import CompositeWeight, WeightModule

LAYER = "model.layers.{i}"
ATTENTION = f"{LAYER}.self_attn"
MLP = f"{LAYER}.mlp"
SEPARATE_QKV = tuple(f"{ATTENTION}.{part}_proj" for part in "qkv")


def kv_heads(count: int, width: int = 1) -> Heads:
    """Key or value heads, which surplus ranks share."""
    return Heads(count, width, replicate=True, name="KV heads")


def linear(
    name: str,
    rows: Axis,
    columns: Dim,
    *,
    stored: str | Sequence[str] = (),
    bias: bool = False,
    transposed: bool = False,
    in_pieces: bool = False,
    quantizable: bool = True,
) -> WeightModule:
    """A linear. `stored` is one module for each segment of `rows`, or one for all; by default, `name`."""
    modules = [stored] if isinstance(stored, str) else stored or [name]
    infos = [CkptWeightInfo(f"{m}.weight", transposed=transposed, in_pieces=in_pieces) for m in modules]
    weights = [AtomicWeight(f"{name}.weight", infos, split=(rows, columns), quantizable=quantizable)]
    if bias:
        infos = [CkptWeightInfo(f"{m}.bias", in_pieces=in_pieces) for m in modules]
        weights.append(AtomicWeight(f"{name}.bias", infos, split=(rows,), summed_over=columns))
    return CompositeWeight(name, weights)


def norm(name: str, size: Dim | int, *, stored: str = "", bias: bool = False) -> WeightModule:
    """A norm's weight, and its bias if it has one. By default it is stored under `name`."""
    kinds = ("weight", "bias") if bias else ("weight",)
    weights = [parameter(f"{name}.{kind}", size, stored=f"{stored or name}.{kind}") for kind in kinds]
    return CompositeWeight(name, weights)


def spanning_norm(name: str, width: Dim, *, groups: int = 1, is_sharded: bool = True) -> WeightModule:
    """A norm over `groups` equal parts of a sharded dimension. The ranks that share a part need a reduction."""
    spans = Heads(groups, replicate=True, name="norm groups", over=width.over)
    infos, split = [CkptWeightInfo(f"{name}.weight")], (width if is_sharded else width.extent,)
    return AtomicWeight(f"{name}.weight", infos, split=split, quantizable=False, reduced_over=spans)


def parameter(
    name: str,
    *split: Axis | int,
    stored: str | Sequence[str] = (),
    optional: bool = False,
    in_pieces: bool = False,
    keep_dtype: bool = False,
) -> WeightModule:
    """One tensor that is never quantized on load, by its full name. `stored` lists its spellings."""
    info = CkptWeightInfo(stored or name, optional=optional, in_pieces=in_pieces)
    return AtomicWeight(name, [info], split=split, keep_dtype=keep_dtype, quantizable=False)


def cache_scales(query: Sequence[Dim | int] = (), cache: Sequence[Dim | int] = ()) -> WeightModule:
    """The scales of a quantized KV cache, wherever a tool put them. `query` and `cache` are their axes."""
    scales = []
    for scale, axes, others in (
        ("q_scale", query, ["q_proj.q_scale", "q_proj.output_scale"]),
        ("k_scale", cache, ["k_proj.k_scale", "k_proj.output_scale", "qkv_proj.k_scale"]),
        ("v_scale", cache, ["v_proj.v_scale", "v_proj.output_scale", "qkv_proj.v_scale"]),
        ("kv_scale", (), []),
        ("prob_scale", (), ["prob_output_scale"]),
    ):
        stored = [f"{ATTENTION}.{name}" for name in (scale, f"attn.{scale}", *others)]
        scales.append(parameter(f"{ATTENTION}.{scale}", *axes, stored=stored, optional=True, keep_dtype=True))
    return CompositeWeight("cache scales", scales)


def hyper_connection(name: str, streams: int, hidden: int, mixes: int, scales: int) -> WeightModule:
    """What mixes the copies of the residual stream. It is small, and every rank holds it whole."""
    shapes = {"fn": (mixes, streams * hidden), "base": (mixes,), "scale": (scales,)}
    return CompositeWeight(name, [parameter(f"{name}.{key}", *axes, keep_dtype=True) for key, axes in shapes.items()])
