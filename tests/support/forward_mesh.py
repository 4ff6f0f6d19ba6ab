"""The ranks of one pipeline stage, simulated in one process. Sums stand for all-reduces."""

import torch


def rank_options(options):
    """The rank options of a stage's ranks, as a server would number them, apart from the hidden axis."""
    sizes = group_sizes(options)
    ranks = []
    for rank in range(max(sizes.values())):
        own = {"tp_rank": rank % sizes["tp"]}
        # The others are left to their defaults wherever those apply, so that the defaults are tested.
        if sizes["tp"] % sizes["ffn_tp"]:
            own["ffn_tp_rank"] = rank % sizes["ffn_tp"]
        if sizes["tp"] % sizes["moe_tp"]:
            own["moe_tp_rank"] = rank % sizes["moe_tp"]
        ranks.append(own | {"ep_rank": rank // sizes["moe_tp"] % options.get("ep_size", 1)})
    return ranks


def group_sizes(options):
    """How many ranks take part in each kind of all-reduce."""
    tp, ep = options.get("tp_size", 1), options.get("ep_size", 1)
    moe_tp = options.get("moe_tp_size", tp if ep == 1 else 1)
    vocab = tp if options.get("split_vocab", True) else 1
    return {
        "tp": tp,
        "ffn_tp": options.get("ffn_tp_size", tp),
        "moe_tp": moe_tp,
        "experts": ep * moe_tp,
        "vocab": vocab,
    }


class Rank:
    """One rank, or under 2D tensor parallelism the ranks that differ only in `hidden_tp_rank`."""

    def __init__(self, shares, matrix):
        self.shares, self.share, self._matrix = shares, shares[0].share, matrix
        self._modules = {name.rpartition(".")[0] for name in shares[0]}
        self._bias_on_rank0 = shares[0].config.bias_on_rank0

    def has(self, module):
        return module in self._modules

    def tensor(self, name):
        """A tensor without a hidden axis, or `None`."""
        return self.shares[0][name].float() if name in self.shares[0] else None

    def gathered(self, name):
        """A tensor whose last axis is the hidden one, or `None`."""
        return torch.cat([w[name].float() for w in self.shares], -1) if name in self.shares[0] else None

    def gathered_matrix(self, module):
        return torch.cat([self._matrix(weights, module) for weights in self.shares], -1)

    def inner(self, module, x):
        """A linear with no hidden axis."""
        return x @ self._matrix(self.shares[0], module).T

    def from_hidden(self, module, x, slot=...):
        """A column-parallel linear. `slot` picks a local expert."""
        parts = zip(self.shares, x.chunk(len(self.shares), -1), strict=True)
        return sum(self._apply(w, module, part, slot, n == 0) for n, (w, part) in enumerate(parts))

    def to_hidden(self, module, x, is_first, slot=...):
        """This rank's term of a row-parallel linear. Exactly one rank of the sum `is_first`."""
        return torch.cat([self._apply(w, module, x, slot, is_first) for w in self.shares], -1)

    def _apply(self, weights, module, x, slot, is_first):
        y = x @ self._matrix(weights, module)[slot].T
        if f"{module}.bias" in weights and (is_first or self._bias_on_rank0):
            y = y + weights[f"{module}.bias"][slot].float()
        return y


class Stage:
    def __init__(self, load, matrix, options):
        hidden = range(options.get("hidden_tp_size", 1))
        self.sizes = group_sizes(options)
        self.ranks = [
            Rank([load(**options, **own, hidden_tp_rank=n) for n in hidden], matrix) for own in rank_options(options)
        ]
        self.layers, self.has = self.ranks[0].share.layers, self.ranks[0].has

    def group(self, kind):
        return self.ranks[: self.sizes[kind]]

    def replicated(self, read):
        """What `read(rank)` gives, which must be the same on every rank."""
        first, *others = map(read, self.ranks)
        assert all(other is first or torch.equal(other, first) for other in others)
        return first
