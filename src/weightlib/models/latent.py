"""Multi-head latent attention, and the indexer that makes it sparse."""

from collections.abc import Iterator

from weightlib import WeightModule
from weightlib.models.blocks import ATTENTION, cache_scales, linear, norm
from weightlib.models.decoder import Decoder
from weightlib.splits import Dim, Heads

LATENT_DEFAULTS = {
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}
INDEXER = f"{ATTENTION}.indexer"


def latent_attention(
    family: Decoder, rotates: bool = True, has_latent: bool = True, source: Dim | None = None
) -> Iterator[WeightModule]:
    """Unless it `rotates`, whole keys come from the latent. Unless it `has_latent`, it reads an earlier layer's."""
    count, bias, hidden = family.size("num_attention_heads"), family.flag("attention_bias"), source or family.hidden
    plain, rotary = family.size("qk_nope_head_dim"), family.count("qk_rope_head_dim")
    if not rotates:
        plain, rotary = plain + rotary, 0
    value = family.size("v_head_dim")
    queries = Heads(count, plain + rotary)
    if rank := family.count("q_lora_rank"):
        yield linear(f"{ATTENTION}.q_a_proj", Dim(rank), hidden, bias=bias)
        yield norm(f"{ATTENTION}.q_a_layernorm", rank)
        yield linear(f"{ATTENTION}.q_b_proj", queries, Dim(rank))
    else:
        yield linear(f"{ATTENTION}.q_proj", queries, hidden)
    rank = family.size("kv_lora_rank")
    if has_latent:
        yield linear(f"{ATTENTION}.kv_a_proj_with_mqa", Dim(rank + rotary), hidden, bias=bias)
        yield norm(f"{ATTENTION}.kv_a_layernorm", rank)
    yield linear(f"{ATTENTION}.kv_b_proj", Heads(count, plain + value), Dim(rank))
    yield linear(f"{ATTENTION}.o_proj", family.hidden, Heads(count, value), bias=bias)
    yield cache_scales()


def indexer(family: Decoder, source: Dim | None = None) -> Iterator[WeightModule]:
    """It picks the tokens that every head attends to, so each rank holds it whole."""
    count, width = family.size("index_n_heads"), family.size("index_head_dim")
    yield linear(f"{INDEXER}.wq_b", Dim(count * width), source or Dim(family.size("q_lora_rank")))
    yield linear(f"{INDEXER}.wk", Dim(width), family.hidden)
    yield norm(f"{INDEXER}.k_norm", width, bias=True)
    yield linear(f"{INDEXER}.weights_proj", Dim(count), family.hidden, quantizable=False)


def has_indexer(family: Decoder, index: int) -> bool:
    """A layer without one reuses the choice of the last layer that has one."""
    kinds = family.config.get("indexer_types") or family.config.get("index_topk_pattern")
    if index >= family.num_layers:
        return True
    if isinstance(kinds, list | tuple | str) and index < len(kinds):
        return kinds[index] not in ("shared", "S")
    first = family.count("index_skip_topk_offset") if family.config.get("index_skip_topk_offset") is not None else 2
    return max(index + 1 - first, 0) % (family.count("index_topk_freq") or 1) == 0
