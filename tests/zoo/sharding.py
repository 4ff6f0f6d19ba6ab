"""Tests of a model's cut that need no code for the model.

Every stored element is replaced by its own number, so a loaded share shows which elements it was made from.
"""

from contextlib import ExitStack
from copy import deepcopy
from functools import cache, cached_property, partial
from tempfile import NamedTemporaryFile

import torch
from safetensors.torch import save_file

import weightlib as wl
from tests.zoo.building import NoReference

TP = [{"tp_size": 2, "tp_rank": rank} for rank in range(2)]
EP = [{"tp_size": 2, "tp_rank": rank, "ep_size": 2, "ep_rank": rank} for rank in range(2)]
PP = [{"pp_size": 2, "pp_rank": rank} for rank in range(2)]


class Numbered:
    """A model's floating-point tensors, with elements that count up from 1. Only padding is 0."""

    def __init__(self, model, family=None):
        self.model, self.tensors, self.count = model, {}, 1
        for name, tensor in model.stored.items():
            if tensor.is_floating_point():
                self.tensors[name] = torch.arange(self.count, self.count + tensor.numel()).view(tensor.shape)
                self.count += tensor.numel()
        assert self.count < 2**24, "float32 cannot number so many elements"
        self._stored = model.stored | {name: tensor.float() for name, tensor in self.tensors.items()}
        self._file = NamedTemporaryFile(suffix=".safetensors")  # noqa: SIM115
        save_file(self._stored, self._file.name)  # A load from memory would take a checksum of every tensor.
        self.load = cache(partial(wl.load, wl.open_checkpoint(self._file.name, config=model.config), family=family))

    def unsplit_vocab(self, **rank):
        return self.load(layout="fused", split_vocab=False, **rank)

    def mask(self, tensors):
        """By number: whether an element is in one of `tensors`."""
        found = torch.zeros(self.count, dtype=torch.bool)
        for tensor in tensors:
            if tensor.is_floating_point():
                found[tensor.long().flatten()] = True
        found[0] = False
        return found

    @cached_property
    def row_parallel(self):
        """By number: whether an element belongs to a linear whose input columns are cut."""
        whole, share = self.unsplit_vocab(), self.unsplit_vocab(**TP[0])
        cut = [name for name, t in whole.items() if t.ndim > 1 and t.shape[-1] != share[name].shape[-1]]
        biases = [name.removesuffix("weight") + "bias" for name in cut]
        return self.mask(whole[name] for name in (*cut, *biases) if name in whole)

    @cached_property
    def values(self):
        """By number: the stored value."""
        return torch.cat([torch.zeros(1), *(self.model.stored[name].flatten().float() for name in self.tensors)])

    @cached_property
    def _module(self):
        """transformers' model, and the numbers that it loads into each of its tensors."""
        module, numbered = self.model.pretrained(), self.model.pretrained(self._stored).state_dict()
        loaded = [(t, numbered[name]) for name, t in module.state_dict().items() if not torch.equal(t, numbered[name])]
        assert all(torch.equal(tensor, self.values[numbers.long()]) for tensor, numbers in loaded)
        if not (self.mask(numbers for _, numbers in loaded) & self.row_parallel).any():
            raise NoReference("from_pretrained loads none of the row-parallel weights")
        return module, [(tensor, numbers.long()) for tensor, numbers in loaded]

    def module_with(self, values):
        module, loaded = self._module
        for tensor, numbers in loaded:
            tensor.copy_(values[numbers])
        return module


def assert_cut(model, family=None):
    numbered = Numbered(model, family)
    has_experts = bool(numbered.unsplit_vocab().share.experts)
    for ranks in (TP, EP, PP) if has_experts else (TP, PP):
        assert_reassembles(numbered, ranks)
    for rank in (*TP, EP[1]) if has_experts else TP:
        assert_independent(numbered, rank)


def assert_reassembles(numbered, ranks):
    """Each share is a grid of its stored tensor, alike in both layouts, and together they leave nothing out."""
    held = []
    for rank in ranks:
        stored = numbered.load(**rank)
        for name, share in stored.items():
            if name in numbered.tensors:
                _assert_is_grid(name, share.long(), numbered.tensors[name])
        held.append(numbered.mask(stored.values()))
        fused = numbered.load(layout="fused", **rank)
        if not torch.equal(held[-1], numbered.mask(fused.values())):  # The layouts pad a vocabulary differently.
            stored, fused = numbered.load(split_vocab=False, **rank), numbered.unsplit_vocab(**rank)
        differing = _owners(numbered, numbered.mask(stored.values()) ^ numbered.mask(fused.values()))
        assert not differing, f"the layouts differ in {differing} for {rank}"
        assert stored.share == fused.share
    missing = _owners(numbered, ~(held[0] | held[1]))
    assert not missing, f"no rank of {ranks} holds all of {missing}"
    assert not torch.equal(*held), f"{ranks} hold the same"


def assert_independent(numbered, rank):
    """With the other rank's columns of every row-parallel weight zeroed, the rest of its share has no effect."""
    share = numbered.load(split_vocab=False, **rank)
    others = ~numbered.mask(share.values())
    assert (others & numbered.row_parallel).any(), "no weight is row-parallel"
    zeroed = numbered.values.masked_fill(others & numbered.row_parallel, 0)
    noise = 0.3 * torch.randn(numbered.count, generator=torch.Generator().manual_seed(0))
    # A norm that the share reports a reduction for gets the other rank's half of its inputs from the first pass.
    norms, seen = _spanning_norms(numbered, share) if share.share.reductions else [], []
    expected = _hooked(numbered.module_with(zeroed), norms, lambda _, inputs: seen.append(deepcopy(inputs)))
    scrambled = numbered.module_with(zeroed + noise * (others & ~numbered.row_parallel))
    found = _hooked(scrambled, norms, partial(_mixed, seen, rank["tp_rank"]))
    moved = (found - expected).abs().max() / expected.abs().max()
    assert moved < 1e-5, f"{rank} depends on the other rank's share: the outputs move by {moved:.1e}"


def _spanning_norms(numbered, share):
    """Stored names and module names differ, but no two random weights are alike."""
    stored = numbered.model.stored
    spanning = [stored[name] for module in share.share.reductions if (name := f"{module}.weight") in stored]
    weights = ((module, getattr(module, "weight", None)) for module in numbered.module_with(numbered.values).modules())
    return [module for module, w in weights if torch.is_tensor(w) and any(torch.equal(w, own) for own in spanning)]


def _hooked(module, norms, hook):
    with ExitStack() as hooks:
        for norm in norms:
            hooks.enter_context(norm.register_forward_pre_hook(hook))
        return _outputs(module)


def _mixed(seen, tp_rank, _, inputs):
    halves = [(own.chunk(2, -1), other.chunk(2, -1)) for own, other in zip(inputs, seen.pop(0), strict=True)]
    return tuple(torch.cat([(own if n == tp_rank else other)[n] for n in range(2)], -1) for own, other in halves)


def _outputs(module):
    tokens = torch.arange(20, 32)[None]
    if type(module).__name__.startswith(("Blip2", "InstructBlip")):  # They take no text without an image.
        module = module.language_model
    if type(module).__name__ == "BartForSequenceClassification":
        tokens[0, -1] = module.config.eos_token_id
    inputs = {"input_ids": tokens, "use_cache": False}
    if module.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = tokens
    if module.config.model_type == "whisper" and module.config.is_encoder_decoder:
        shape = (1, module.config.num_mel_bins, 2 * module.config.max_source_positions)
        inputs["input_features"] = torch.randn(shape, generator=torch.Generator().manual_seed(0))
        del inputs["input_ids"]
    try:
        with torch.no_grad():
            return module(**inputs)[0]
    except Exception as error:
        raise NoReference(f"transformers' forward pass: {error!r}") from error


def _assert_is_grid(name, share, whole):
    """`share` is `whole` at some ascending indices on each axis, followed by any padding."""
    assert share.ndim == whole.ndim, name
    if share.shape == whole.shape and torch.equal(share, whole):
        return
    expected = whole
    for axis, (size, stride) in enumerate(zip(whole.shape, whole.stride(), strict=True)):
        edge = share[tuple(slice(None) if n == axis else 0 for n in range(share.ndim))]
        expected = expected.index_select(axis, ((edge[edge > 0] - whole.min()) // stride % size).unique())
    assert share.count_nonzero() == expected.numel(), f"{name} is no grid of its stored tensor"
    assert torch.equal(share[tuple(map(slice, expected.shape))], expected), f"{name} is not in its stored order"


def _owners(numbered, mask):
    if not mask[1:].any():
        return []
    return [name for name, numbers in numbered.tensors.items() if mask[numbers].any()][:5]
