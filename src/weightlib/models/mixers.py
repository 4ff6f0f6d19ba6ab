"""What hybrid models mix tokens with in place of attention. Each is sharded by heads or channels, as in vLLM."""

from collections.abc import Iterator

from weightlib import AtomicWeight, CkptWeightInfo, WeightModule
from weightlib.models.blocks import ATTENTION, LAYER, SEPARATE_QKV, linear, norm, parameter, spanning_norm
from weightlib.models.decoder import Decoder
from weightlib.splits import Dim, Even, Fused, Heads
from weightlib.splits.fused import Stretch

MAMBA = f"{LAYER}.mamba"
DELTA_NET = f"{LAYER}.linear_attn"
MAMBA_DEFAULTS = {"mamba_d_conv": 4, "mamba_expand": 2, "mamba_n_groups": 1, "mamba_conv_bias": True}
KIMI_DELTA_KEYS = {
    "linear_num_heads": "linear_attn_config.num_heads",
    "linear_head_dim": "linear_attn_config.head_dim",
    "linear_conv_kernel_dim": "linear_attn_config.short_conv_kernel_size",
    "use_full_rank_gate": "linear_attn_config.use_full_rank_gate",
}
KIMI_DELTA_NAMES = {name: f"{name}|forget_gate.{name}" for name in ("A_log", "dt_bias", "f_a_proj", "f_b_proj")}


def mamba1(family: Decoder) -> Iterator[WeightModule]:
    """`x_proj` is row-parallel, so the ranks sum its output before the scan."""
    size = family.count("mamba_d_ssm") or family.size("mamba_expand") * family.hidden.extent
    inner, state, rank = Even(size, name="Mamba channels"), family.size("mamba_d_state"), family.size("mamba_dt_rank")
    yield from _mamba(family, Fused(x=inner, z=inner), inner, inner)
    yield linear(f"{MAMBA}.x_proj", Dim(rank + 2 * state), inner)
    yield linear(f"{MAMBA}.dt_proj", inner, Dim(rank), bias=True, quantizable=False)
    yield parameter(f"{MAMBA}.A_log", inner, state, keep_dtype=True)
    yield parameter(f"{MAMBA}.D", inner)


def mamba2(family: Decoder, has_norm: bool = True) -> Iterator[WeightModule]:
    count, groups = family.size("mamba_n_heads"), family.size("mamba_n_groups")
    if family.config.get("mamba_d_head", "auto") == "auto":
        width = (family.count("mamba_d_ssm") or family.size("mamba_expand") * family.hidden.extent) // count
    else:
        width = family.size("mamba_d_head")
    inner, each = Heads(count, width, name="Mamba heads"), Heads(count, name="Mamba heads")
    state = Heads(groups, family.size("mamba_d_state"), replicate=True, name="Mamba groups")
    yield from _mamba(
        family, Fused(z=inner, x=inner, B=state, C=state, dt=each), Fused(x=inner, B=state, C=state), inner
    )
    yield parameter(f"{MAMBA}.A_log", each, keep_dtype=True)
    yield parameter(f"{MAMBA}.D", each)
    yield parameter(f"{MAMBA}.dt_bias", each)
    if has_norm:
        yield spanning_norm(f"{MAMBA}.norm", inner, groups=groups)


def _mamba(family: Decoder, projected: Fused, convolved: Fused | Dim, inner: Dim) -> Iterator[WeightModule]:
    bias = family.flag("mamba_proj_bias")
    yield linear(f"{MAMBA}.in_proj", projected, family.hidden, bias=bias)
    yield from _convolution(f"{MAMBA}.conv1d", convolved, family.size("mamba_d_conv"), family.flag("mamba_conv_bias"))
    yield linear(f"{MAMBA}.out_proj", family.hidden, inner, bias=bias)


def short_conv(family: Decoder) -> Iterator[WeightModule]:
    channels, bias = Even(family.hidden.extent, name="convolution channels"), family.flag("conv_bias")
    yield linear(f"{LAYER}.conv.in_proj", Fused(B=channels, C=channels, x=channels), family.hidden, bias=bias)
    yield from _convolution(f"{LAYER}.conv.conv", channels, family.size("conv_L_cache"), bias)
    yield linear(f"{LAYER}.conv.out_proj", family.hidden, channels, bias=bias)


def gated_delta_net(family: Decoder, storage: str) -> Iterator[WeightModule]:
    """`storage` says how q, k, v and z are stored: "qkv, z", "q, k, v, z", or "interleaved" by key head."""
    key_count, value_count = family.size("linear_num_key_heads"), family.size("linear_num_value_heads")
    keys = Heads(key_count, family.size("linear_key_head_dim"), replicate=True, name="linear key heads")
    values = Heads(value_count, family.size("linear_value_head_dim"), name="linear value heads")
    each, qkv = Heads(value_count, name="linear value heads"), Fused(q=keys, k=keys, v=values)
    repeat = key_count if storage == "interleaved" else 1
    qkvz = Fused(qkv=qkv, z=values) if storage == "qkv, z" else Fused(repeat, **qkv.parts, z=values)
    for name, rows in {"qkvz": qkvz, "ba": Fused(repeat, b=each, a=each)}.items():
        stored = [] if storage == "interleaved" else [f"{DELTA_NET}.in_proj_{part}" for part in rows.parts]
        yield linear(f"{DELTA_NET}.in_proj_{name}", rows, family.hidden, stored=stored)
    yield _qkv_convolution(family, DELTA_NET, qkv)
    yield parameter(f"{DELTA_NET}.A_log", each, keep_dtype=True)
    yield parameter(f"{DELTA_NET}.dt_bias", each)
    yield norm(f"{DELTA_NET}.norm", values.width)
    yield linear(f"{DELTA_NET}.out_proj", family.hidden, values)


def kimi_delta(family: Decoder) -> Iterator[WeightModule]:
    """A delta rule that decays each channel at its own rate. Its gates have a low rank, unless the config says not."""
    heads = Heads(family.size("linear_num_heads"), family.size("linear_head_dim"), name="linear heads")
    each, qkv, hidden = Heads(heads.count, name="linear heads"), Fused(q=heads, k=heads, v=heads), family.hidden
    yield linear(f"{ATTENTION}.qkv_proj", qkv, hidden, stored=SEPARATE_QKV)
    yield _qkv_convolution(family, ATTENTION, qkv)
    yield linear(f"{ATTENTION}.b_proj", each, hidden, quantizable=False)
    for gate in "fg":
        if gate == "g" and family.flag("use_full_rank_gate"):
            yield linear(f"{ATTENTION}.g_proj", heads, hidden)
        else:
            yield linear(f"{ATTENTION}.{gate}_a_proj", Dim(heads.width), hidden)
            yield linear(f"{ATTENTION}.{gate}_b_proj", heads, Dim(heads.width))
    # Kimi Linear stores it with three more axes, and K3 with zeros after the last head.
    stored = family.stored_shape(".A_log") or (heads.count,)
    rates = each if stored[0] <= heads.count else Stretch(stored[0], of=each)
    yield parameter(f"{ATTENTION}.A_log", *((1, 1, each, 1) if len(stored) == 4 else (rates,)), keep_dtype=True)
    yield parameter(f"{ATTENTION}.dt_bias", heads, keep_dtype=True)
    yield norm(f"{ATTENTION}.o_norm", heads.width)
    yield linear(f"{ATTENTION}.o_proj", hidden, heads)


def _convolution(name: str, channels: Fused | Dim, kernel: int, bias: bool) -> Iterator[WeightModule]:
    yield parameter(f"{name}.weight", channels, 1, kernel)
    if bias:
        yield parameter(f"{name}.bias", channels)


def _qkv_convolution(family: Decoder, module: str, channels: Fused) -> WeightModule:
    """Stored as one tensor or as three, which transformers makes of equal length whatever the segments are."""
    one = [CkptWeightInfo(f"{module}.conv1d.weight")]
    three = [CkptWeightInfo(f"{module}.{part}_conv1d.weight") for part in "qkv"]
    third = -(-channels.extent // 3)
    if third != channels.parts["q"].extent and family.stored_shape(".q_conv1d.weight")[:1] == (third,):
        channels = Stretch.pieces(channels, [third, third, channels.extent - 2 * third])
    split = (channels, 1, family.size("linear_conv_kernel_dim"))
    return AtomicWeight(f"{module}.conv1d.weight", one, alternatives=[three], split=split, quantizable=False)
