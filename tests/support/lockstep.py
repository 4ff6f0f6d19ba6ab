"""A sharded forward pass for any transformers model, with its own modules doing the arithmetic.

Each rank runs a copy of the model in a thread. The copy holds nothing but the rank's fused share, repeated until
it has the full size, so a row-parallel linear gives the rank's term of the sum once for each rank. The ranks then
reduce where a server would: after those linears, after the experts, and in the norms that `share.reductions` names.
The order of fused segments comes from the tables here, which follow docs/families.md.
"""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
import torch.nn.functional as F

import weightlib as wl
from weightlib.options import LoadConfig
from weightlib.planner.resolving import plan_of

LENGTH = 24
#: The order of the modules that are joined. The first word of each name that is in this list counts.
_ORDER = ["qkv", "q", "k", "v", "z", "g", "b", "a", "gate", "up"]


def lockstep_error(model, source, *, tamper=None, **options):
    """The largest difference from the model's logits, as a fraction of the largest logit.

    `tamper(name, segments)` may change a rank's list of segments before they are used.
    """
    size, tokens = options["tp_size"], torch.linspace(250, 5, LENGTH).long()[None]
    targets, reducer = _targets(model), _AllReduce(size)
    ranks = []
    for rank in range(size):
        own = {"tp_rank": rank, "ep_rank": rank % options.get("ep_size", 1)}
        weights = wl.load(source, layout="fused", vision=False, **options, **own)
        ranks.append(_Rank(model, targets, weights, partial(reducer.mean, rank), tamper).model)

    def logits(one):
        try:
            with torch.no_grad():
                return one(input_ids=tokens, use_cache=False).logits
        except BaseException:
            reducer.barrier.abort()
            raise

    with ThreadPoolExecutor(size) as pool:
        found = list(pool.map(logits, ranks))
    expected = logits(model)
    return max(((one - expected).abs().max() / expected.abs().max()).item() for one in found)


class _AllReduce:
    def __init__(self, size):
        self.barrier, self.terms = threading.Barrier(size, timeout=120), [None] * size

    def mean(self, rank, term, group=None):
        self.terms[rank] = term
        self.barrier.wait()
        result = torch.stack([self.terms[n] for n in group or range(len(self.terms))]).mean(0)
        self.barrier.wait()
        return result


def _targets(model):
    """By fused name: the model's own tensors that it is made from, in order, and whether they are [in, out]."""
    checkpoint = wl.open_checkpoint(model.state_dict(), config=model.config.to_dict())
    found = {}
    for output in plan_of(checkpoint, LoadConfig(tp_size=2, vision=False)).outputs.values():
        found.setdefault(output.declared, []).append((output.name, output.transposed))

    def position(target):
        words = target[0].split(".")[-2].split("_")
        return next((_ORDER.index(word) for word in words if word in _ORDER), 0)

    return {name: sorted(targets, key=position) for name, targets in found.items()}


class _Rank:
    def __init__(self, model, targets, weights, mean, tamper):
        self.model, self.weights, self.mean, self.tamper = copy.deepcopy(model), weights, mean, tamper
        self.config, self.ways = model.config.get_text_config(), weights.config.tp_size
        self.model.get_output_embeddings().weight = torch.nn.Parameter(model.get_output_embeddings().weight.clone())
        self.state = self.model.state_dict()
        assert targets.keys() == weights.keys()
        for name, share in weights.items():
            names = [target for target, _ in targets[name]]
            tensors = [self.state[target].mT if turned else self.state[target] for target, turned in targets[name]]
            owner = self.model.get_submodule(names[0].rpartition(".")[0])
            if isinstance(owner, torch.nn.Embedding) or name == "lm_head.weight":
                self._vocabulary(owner, share)
            elif ".experts." in name:
                self._experts(name, owner, tensors[0], share)
            elif name.removesuffix(".weight") in weights.share.reductions:
                self._spanning_norm(name, owner, tensors[0], share)
            else:
                self._fill(name, names, tensors, share)
                if isinstance(owner, torch.nn.Linear) and share.ndim == 2 and share.shape[1] < owner.in_features:
                    owner.register_forward_hook(lambda module, args, y: mean(y))

    def _vocabulary(self, module, share):
        start = self.weights.config.tp_rank * len(share)
        rows = share[: max(len(module.weight) - start, 0)]
        module.weight.data.zero_()[start : start + len(rows)] = rows
        module.register_forward_hook(lambda module, args, y: self.mean(y) * self.ways)

    def _experts(self, name, module, full, share):
        local = torch.zeros(len(share), *full.shape[1:])
        halves = 2 if "gate_up" in name else 1
        segments = self._tampered(name, list(share.chunk(halves, 1)))
        for part, segment in zip(local.chunk(halves, 1), segments, strict=True):
            part.copy_(_repeated(segment, part.shape))
        full.zero_()[list(self.weights.share.experts[int(name.split(".")[2])])] = local
        if "down_proj" in name:
            module.register_forward_hook(lambda module, args, y: self.mean(y) * self.weights.config.ep_size)

    def _spanning_norm(self, name, module, full, share):
        if share.shape == full.shape:
            held = self.weights.share.heads if "q_norm" in name else self.weights.share.kv_heads
            width = self.config.hidden_size // self.config.num_attention_heads
            share = share[held.start * width : held.stop * width]
        full.copy_(_repeated(share, full.shape))
        group = self.weights.share.reductions[name.removesuffix(".weight")]

        def correct(module, args, y):
            x = args[0] * F.silu(args[1]) if len(args) > 1 else args[0]
            own = x.pow(2).mean(-1, keepdim=True) + module.variance_epsilon
            return y * (own / self.mean(own, group)).sqrt()

        module.register_forward_hook(correct)

    def _fill(self, name, names, tensors, share):
        if name.endswith("qkv_proj.weight") and len(names) == 2:
            # Gemma 4's values are its keys, so the last segment is one more copy of them.
            names, tensors = [*names, names[1]], [*tensors, tensors[1]]
        views = [view for target in zip(names, tensors, strict=True) for view in self._segments(*target)]
        if len(views) == 1:
            tensors[0].copy_(_repeated(share, tensors[0].shape))
            return
        # Surplus ranks share some segments, which all shrink alike.
        rows = [(view.shape[:lead].numel(), is_shared) for view, lead, is_shared in views]
        left = len(share) - sum(count for count, is_shared in rows if not is_shared) // self.ways
        shared = sum(count for count, is_shared in rows if is_shared)
        sizes = [count * left // shared if is_shared else count // self.ways for count, is_shared in rows]
        segments = self._tampered(name, list(share.split(sizes)))
        for (view, _, _), (count, _), segment in zip(views, rows, segments, strict=True):
            view.copy_(_repeated(segment, (count, *segment.shape[1:])).view(view.shape))

    def _segments(self, name, tensor):
        """Views of a tensor's segments: each with the number of its axes that are rows, and whether ranks share it."""
        config, (*_, parent, module, _) = self.config, ["", *name.split(".")]
        if module == "in_proj" and parent == "conv":
            return [(view, 1, False) for view in tensor.chunk(3)]
        if module in ("in_proj", "conv1d") and parent in ("mamba", "mixer"):
            mixer = self.model.get_submodule(name.rsplit(".", 2)[0])
            if hasattr(mixer, "x_proj"):
                return [(view, 1, False) for view in tensor.split(mixer.intermediate_size)]
            inner, state = [(mixer.intermediate_size, False)], [(mixer.n_groups * mixer.ssm_state_size, True)] * 2
            parts = inner + state if module == "conv1d" else inner * 2 + state + [(mixer.num_heads, False)]
        elif parent == "linear_attn" and module in ("conv1d", "in_proj_qkv", "in_proj_qkvz", "in_proj_ba"):
            keys = [(config.linear_num_key_heads * config.linear_key_head_dim, True)] * 2
            values = [(config.linear_num_value_heads * config.linear_value_head_dim, False)]
            if module in ("in_proj_qkvz", "in_proj_ba"):
                parts = keys + values * 2 if module == "in_proj_qkvz" else [(len(tensor) // 2, False)] * 2
                groups = config.linear_num_key_heads
                views = tensor.unflatten(0, (groups, -1)).split([size // groups for size, _ in parts], 1)
                return [(view, 2, is_shared) for view, (_, is_shared) in zip(views, parts, strict=True)]
            parts = keys + values
        elif module == "conv1d" and parent == "self_attn":
            parts = [(len(tensor) // 3, False)] * 3
        elif module in ("gate_up_proj", "input_linear"):
            parts = [(len(tensor) // 2, False)] * 2
        else:
            shared = ("q_proj", "k_proj") if parent == "linear_attn" else ("k_proj", "v_proj")
            return [(tensor, 1, module in shared)]
        return [
            (view, 1, is_shared)
            for view, (_, is_shared) in zip(tensor.split([n for n, _ in parts]), parts, strict=True)
        ]

    def _tampered(self, name, segments):
        return self.tamper(name, segments) if self.tamper and len(segments) > 1 else segments


def _repeated(share, shape):
    return share.repeat([full // own for full, own in zip(shape, share.shape, strict=True)])
