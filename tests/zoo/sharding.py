"""Tests of a model's cut that need no code for the model.

Every stored element is replaced by its own number, so a loaded share shows which elements it was made from.
"""

from functools import cached_property

import torch

import weightlib as wl
from tests.zoo.building import NoReference

TP = [{"tp_size": 2, "tp_rank": rank} for rank in range(2)]
EP = [{"tp_size": 2, "tp_rank": rank, "ep_size": 2, "ep_rank": rank} for rank in range(2)]
PP = [{"pp_size": 2, "pp_rank": rank} for rank in range(2)]


class Numbered:
    """A model's floating-point tensors, with elements that count up from 1. Only padding is 0."""

    def __init__(self, model, family=None):
        self.model, self.family, self.tensors, self.count = model, family, {}, 1
        for name, tensor in model.stored.items():
            if tensor.is_floating_point():
                self.tensors[name] = torch.arange(self.count, self.count + tensor.numel()).view(tensor.shape)
                self.count += tensor.numel()
        assert self.count < 2**24, "float32 cannot number so many elements"
        numbers = {name: tensor.float() for name, tensor in self.tensors.items()}
        self._checkpoint = wl.open_checkpoint(model.stored | numbers, config=model.config)

    def load(self, **options):
        return wl.load(self._checkpoint, family=self.family, **options)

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
        whole, share = self.load(layout="fused"), self.load(layout="fused", **TP[0])
        cut = [name for name, t in whole.items() if t.ndim > 1 and t.shape[-1] != share[name].shape[-1]]
        biases = [name.removesuffix("weight") + "bias" for name in cut]
        return self.mask(whole[name] for name in (*cut, *biases) if name in whole)


def assert_cut(model, family=None):
    numbered = Numbered(model, family)
    has_experts = bool(numbered.load(layout="fused").share.experts)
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
        # The layouts pad a vocabulary differently.
        stored, fused = (numbered.load(layout=way, split_vocab=False, **rank) for way in ("checkpoint", "fused"))
        differing = _owners(numbered, numbered.mask(stored.values()) ^ numbered.mask(fused.values()))
        assert not differing, f"the layouts differ in {differing} for {rank}"
        assert stored.share == fused.share
    missing = _owners(numbered, ~(held[0] | held[1]))
    assert not missing, f"no rank of {ranks} holds all of {missing}"
    assert not torch.equal(*held), f"{ranks} hold the same"


def assert_independent(numbered, rank):
    """With the other rank's columns of every row-parallel weight zeroed, the rest of its share has no effect."""
    model = numbered.model
    others = ~numbered.mask(numbered.load(split_vocab=False, **rank).values())
    assert (others & numbered.row_parallel).any(), "no weight is row-parallel"
    generator = torch.Generator().manual_seed(0)
    zeroed, scrambled = dict(model.stored), dict(model.stored)
    for name, numbers in numbered.tensors.items():
        zeroed[name] = model.stored[name].masked_fill((others & numbered.row_parallel)[numbers], 0)
        noise = 0.3 * torch.randn(numbers.shape, generator=generator)
        scrambled[name] = zeroed[name] + noise * (others & ~numbered.row_parallel)[numbers]
    expected, found = (_outputs(model.pretrained(tensors)) for tensors in (zeroed, scrambled))
    moved = (found - expected).abs().max() / expected.abs().max()
    assert moved < 1e-5, f"{rank} depends on the other rank's share: the outputs move by {moved:.1e}"


def _outputs(module):
    tokens = torch.arange(20, 32)[None]
    inputs = {"input_ids": tokens, "use_cache": False}
    if module.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = tokens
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
    real = share[share > 0] - whole.min()
    assert real.min() >= 0 and real.max() < whole.numel(), f"{name} holds another tensor's elements"
    kept = [index.unique() for index in torch.unravel_index(real, whole.shape)]
    expected = whole[torch.meshgrid(*kept, indexing="ij")]
    assert torch.equal(share[tuple(map(slice, expected.shape))], expected), f"{name} is not in its stored order"


def _owners(numbered, mask):
    return [name for name, numbers in numbered.tensors.items() if mask[numbers].any()][:5]
