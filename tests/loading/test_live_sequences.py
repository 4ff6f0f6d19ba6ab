"""Random histories of a live `Weights` and a live module.

After each step the tensors equal a fresh load's, or are unchanged after an error, or are named as stale.
"""

import pickle
import shutil
import tempfile
from itertools import count
from pathlib import Path
from unittest import mock

import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import weightlib as wl
from tests.lora.adapters import in_memory, pair, save
from tests.support import tiny
from tests.test_entry_points import module_like
from weightlib.runtime.tasks import CopyTask

CONFIG = tiny.llama_config(model_type="mixtral", architectures=None, num_local_experts=4, num_hidden_layers=1)
MOE = "model.layers.0.block_sparse_moe"
ADAPTERS = [
    pair("model.layers.0.self_attn.q_proj", (32, 32), seed=1),
    pair("model.layers.0.self_attn.v_proj", (16, 32), seed=2) | pair(f"{MOE}.experts.2.w1", (48, 32), seed=3),
]
PLACEMENTS = [None, [[3, 0], [1, 2]], [[2, 2], [0, 1, 3]]]


def mixtral(seed, tied):
    generator = torch.Generator().manual_seed(seed)
    shapes = {f"{MOE}.gate.weight": (4, 32)}
    shapes |= {f"{MOE}.experts.{e}.w{n}.weight": (32, 48) if n == 2 else (48, 32) for e in range(4) for n in (1, 2, 3)}
    dense = tiny.llama_tensors(CONFIG | {"tie_word_embeddings": tied}, seed=seed)
    experts = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    return {name: tensor for name, tensor in dense.items() if ".mlp." not in name} | experts


seeds = st.integers(0, 1 << 20)
#: Whether the step goes wrong, and how.
faults = st.sampled_from([None, None, None, "overflow", "disk", "broken stream", "unknown name"])


class History(RuleBasedStateMachine):
    """`truth` has the whole tensors that the live ones should come from."""

    def __init__(self):
        super().__init__()
        self.folder, self.numbers = Path(tempfile.mkdtemp()), count()
        self.sources = []

    def teardown(self):
        shutil.rmtree(self.folder)

    def start(self, tied, tp_size):
        self.config = CONFIG | {"tie_word_embeddings": tied}
        self.truth, self.stale = mixtral(0, tied), set()
        self.changes = {"lora": None, "expert_placement": None}
        self.options = {"layout": "fused", "dtype": "float16", "tp_size": tp_size, "tp_rank": tp_size - 1, "ep_size": 2}
        #: Whether everything that the live tensors came from is still there to be read again.
        self.is_intact = True

    def fresh(self):
        return wl.load(wl.open_checkpoint(self.truth, config=self.config), **self.options, **self.changes)

    def saved(self, tensors):
        self.sources.append(tiny.save(self.folder / str(next(self.numbers)), tensors, self.config, shards=2))
        return self.sources[-1]

    def new_tensors(self, seed, fault, every=1):
        tensors = dict(list(mixtral(seed, self.config["tie_word_embeddings"]).items())[seed % every :: every])
        spoilt = {"overflow": {"model.norm.weight": torch.full((32,), 1e6)}, "unknown name": {"nope": torch.ones(1)}}
        return tensors | spoilt.get(fault, {})

    def attempt(self, write, tensors, changes, fault, must_fail):
        """Returns whether it succeeded."""
        calls, run = count(), CopyTask.run

        def failing(task, *arguments):
            if fault == "disk" and next(calls) == 3:
                raise wl.ReadError("the disk failed")
            return run(task, *arguments)

        before = {name: tensor.clone() for name, tensor in self.live().items()}
        try:
            with mock.patch.object(CopyTask, "run", failing):
                write()
        except wl.WeightlibError as error:
            assert fault or not self.is_intact, error
            named = set(getattr(error, "stale", ()))
            assert named >= self.must_still_be_named() or not named
            self.stale |= named
            tiny.assert_same(*({n: t for n, t in side.items() if n not in named} for side in (self.live(), before)))
            return False
        assert not must_fail
        self.truth, self.changes, self.stale = self.truth | tensors, self.changes | changes, set()
        return True

    @invariant()
    def what_is_not_stale_equals_a_fresh_load(self):
        tiny.assert_same(
            *({n: t for n, t in side.items() if n not in self.stale} for side in (self.live(), self.fresh()))
        )


class LiveWeights(History):
    @initialize(tied=st.booleans(), tp_size=st.sampled_from([1, 2]), hook=st.booleans())
    def load(self, tied, tp_size, hook):
        self.start(tied, tp_size)
        self.options |= {"post_process": unchanged} if hook else {}
        self.weights = wl.load(self.saved(self.truth), **self.options)
        self.addresses = {name: tensor.data_ptr() for name, tensor in self.weights.items()}

    def live(self):
        return self.weights

    def must_still_be_named(self):
        return self.stale

    @rule(seed=seeds, form=st.sampled_from(["folder", "mapping", "stream"]), partial=st.booleans(), fault=faults)
    def reload(self, seed, form, partial, fault):
        tensors = self.new_tensors(seed, fault, every=3 if partial else 1)
        source = self.saved(tensors) if form == "folder" else {name: t.clone() for name, t in tensors.items()}
        if form == "mapping":
            self.sources.append(source)
        elif form == "stream":
            source = stream(source, breaks=fault == "broken stream")
        must_fail = fault in ("overflow", "unknown name") or (fault, form) == ("broken stream", "stream")
        was_intact, self.is_intact = self.is_intact, self.is_intact or not (partial or self.changes["lora"])
        succeeded = self.attempt(lambda: self.weights.reload(source, partial=partial), tensors, {}, fault, must_fail)
        self.is_intact = form != "stream" and (was_intact or not partial) if succeeded else was_intact

    @rule(
        factors=st.sampled_from([None, *ADAPTERS]), on_disk=st.booleans(), fault=st.sampled_from([None, None, "disk"])
    )
    def swap_the_adapter(self, factors, on_disk, fault):
        lora = factors and (save(self.folder / str(next(self.numbers)), factors) if on_disk else in_memory(factors))
        self.attempt(lambda: self.weights.reload(lora=lora), {}, {"lora": factors and in_memory(factors)}, fault, False)

    @rule(placement=st.sampled_from(PLACEMENTS), fault=st.sampled_from([None, None, "disk"]))
    def move_experts(self, placement, fault):
        change = {"expert_placement": placement}
        self.attempt(lambda: self.weights.reload(**change), {}, change, fault, False)

    @precondition(lambda self: self.sources)
    @rule(which=seeds, vanishes=st.booleans())
    def spoil_a_source(self, which, vanishes):
        source, self.is_intact = self.sources.pop(which % len(self.sources)), False
        if isinstance(source, dict):
            source.clear() if vanishes else [tensor.copy_(tensor.flip(0)) for tensor in source.values()]
        elif vanishes:
            shutil.rmtree(source)
        else:
            tiny.save(source, {n: -t for n, t in wl.load(source, family="none").items()}, shards=2)

    @rule()
    def pickle_and_go_on_with_the_copy(self):
        self.weights, self.is_intact = pickle.loads(pickle.dumps(self.weights)), False
        self.addresses = {name: tensor.data_ptr() for name, tensor in self.weights.items()}

    @invariant()
    def addresses_stay(self):
        assert {name: tensor.data_ptr() for name, tensor in self.weights.items()} == self.addresses


class LiveModule(History):
    @initialize(tp_size=st.sampled_from([1, 2]))
    def load(self, tp_size):
        self.start(False, tp_size)
        self.module = module_like(self.fresh())
        wl.load_into(self.module, self.saved(self.truth), **self.options)

    def live(self):
        return self.module.state_dict()

    def must_still_be_named(self):
        return set()

    @rule(
        seed=seeds,
        factors=st.sampled_from([None, *ADAPTERS]),
        placement=st.sampled_from(PLACEMENTS),
        fault=st.sampled_from([None, None, "overflow", "disk", "unknown name", "vanished"]),
    )
    def load_into(self, seed, factors, placement, fault):
        tensors = self.new_tensors(seed, fault)
        source = wl.open_checkpoint(folder := self.saved(tensors))
        if fault == "vanished":
            min(folder.glob("*.safetensors")).unlink()
        changes = {"lora": factors and in_memory(factors), "expert_placement": placement}
        write = lambda: wl.load_into(self.module, source, **self.options, **changes)  # noqa: E731
        self.attempt(write, tensors, changes, fault, must_fail=fault is not None)


def unchanged(module, tensors):
    return tensors


def stream(tensors, breaks):
    for n, item in enumerate(tensors.items()):
        if breaks and n == 3:
            raise ConnectionError("the trainer died")
        yield item


TestLiveWeights, TestLiveModule = LiveWeights.TestCase, LiveModule.TestCase
TestLiveWeights.settings = settings(max_examples=40, stateful_step_count=12)
TestLiveModule.settings = settings(max_examples=8, stateful_step_count=8)
