"""Plain torch in place of the C++ kernels in `vllm._cpu_ops`, under their names and with their arguments."""

import torch
import torch.nn.functional as F

KERNELS = []


def kernel(function):
    KERNELS.append(function)
    return function


def _requests(slots, starts):
    """Each request's place in the batch, its slot in the runner's state, and the span of its tokens."""
    return zip(range(len(slots)), slots.tolist(), starts.tolist(), starts[1:].tolist(), strict=False)


@kernel
def prepare_prefill_inputs_cpu(ids, next_tokens, slots, starts, all_ids, prefill_length, computed):
    for _, slot, start, stop in _requests(slots, starts):
        if computed[slot] < prefill_length[slot]:
            ids[start:stop] = all_ids[slot, computed[slot] : computed[slot] + stop - start]


@kernel
def prepare_pos_seq_lens_cpu(slots, starts, computed, positions, lengths):
    lengths.zero_()
    for n, slot, start, stop in _requests(slots, starts):
        lengths[n] = computed[slot] + stop - start
        positions[start:stop] = computed[slot] + torch.arange(stop - start)


@kernel
def combine_sampled_and_draft_tokens_cpu(ids, slots, last_sampled, starts, lengths, prefill_length, *_):
    for n, slot, _, stop in _requests(slots, starts):
        if lengths[n] > prefill_length[slot]:
            ids[stop - 1] = last_sampled[slot].item()
    return starts[1 : len(slots) + 1].long() - 1


@kernel
def post_update_cpu(slots, computed, last_sampled, bins, sampled, num_sampled, num_rejected, starts, all_ids, total):
    for n, slot in enumerate(slots.tolist()):
        if slot < 0:
            continue
        if num_sampled[n]:
            last_sampled[slot] = all_ids[slot, total[slot]] = sampled[n, 0].item()
            total[slot] += 1
        if starts is not None:
            computed[slot] += starts[n + 1] - starts[n]


@kernel
def gather_block_table_cpu(table, output, slots, num_blocks, rows):
    for n, slot in enumerate(slots.tolist()):
        output[n, : num_blocks[slot]] = table[slot, : num_blocks[slot]]


@kernel
def compute_slot_mapping_cpu(table, mapping, slots, starts, positions, block_size, enabled, padding):
    mapping.fill_(padding)
    if enabled:
        for _, slot, start, stop in _requests(slots, starts):
            own = positions[start:stop]
            mapping[start:stop] = table[slot][own // block_size].long() * block_size + own % block_size


@kernel
def gumbel_sample_cpu(logits, *_):
    return logits.argmax(-1)


@kernel
def cpu_attn_get_scheduler_metadata(**_):
    return None


@kernel
def cpu_attn_reshape_and_cache(key, value, key_cache, value_cache, mapping, isa, **_):
    rows = (mapping[: len(key)] >= 0).nonzero()[:, 0]
    blocks, offsets = mapping[rows] // key_cache.shape[2], mapping[rows] % key_cache.shape[2]
    key_cache[blocks, :, offsets], value_cache[blocks, :, offsets] = key[rows], value[rows]


@kernel
def cpu_attention_with_kv_cache(
    query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, sliding_window, **features
):
    assert features["alibi_slopes"] is None and not features["softcap"] and features["s_aux"] is None
    for n, length in enumerate(seq_lens.tolist()):
        start, stop = query_start_loc[n : n + 2].tolist()
        blocks = block_table[n, : -(-length // key_cache.shape[2])].long()
        key, value = (cache[blocks].transpose(0, 1).flatten(1, 2)[:, :length] for cache in (key_cache, value_cache))
        distance = torch.arange(length - (stop - start), length)[:, None] - torch.arange(length)
        mask = (distance >= 0) & (distance < (sliding_window if sliding_window > 0 else length))
        heads = query[start:stop].transpose(0, 1)
        mixed = F.scaled_dot_product_attention(heads, key, value, mask, scale=scale, enable_gqa=True)
        output[start:stop] = mixed.transpose(0, 1)


@kernel
def cpu_prepack_moe_weight(weight, isa):
    return weight


@kernel
def cpu_fused_moe(output, x, w13, w2, bias13, bias2, weights, experts, activation, isa, skip_weighted=False):
    assert activation == "silu" and bias13 is None and not skip_weighted
    total = torch.zeros_like(x)
    for expert in experts.unique().tolist():
        rows, choice = (experts == expert).nonzero(as_tuple=True)
        gate, up = F.linear(x[rows], w13[expert]).chunk(2, -1)
        total.index_add_(0, rows, F.linear(F.silu(gate) * up, w2[expert]) * weights[rows, choice, None].to(x.dtype))
    output.copy_(total)


@kernel
def cpu_gemm_wna16(input, q_weight, scales, zeros, bias, **_):
    """Takes the layout that vLLM's post-processing makes for its 4-bit kernel."""
    columns = input.shape[-1]
    packed = q_weight.view(-1, columns, 2).permute(1, 0, 2).reshape(columns, -1)
    codes = _nibbles(packed).view(len(scales), -1, scales.shape[1])
    zero = 8 if zeros is None or not zeros.numel() else _nibbles(zeros)[:, None]
    weight = (codes - zero) * scales[:, None].float()
    return F.linear(input, weight.view(columns, -1).T.to(input.dtype), bias)


def _nibbles(packed):
    return ((packed[..., None] >> torch.arange(0, 32, 4)) & 15).flatten(-2)
