"""What can send, and what can receive."""

import copy
import pickle

import peft
import pytest
import torch

import weightlib as wl
from tests.support import models, tiny
from tests.support.samples import DATA
from tests.sync.ranks import Sync, fresh, nudge
from weightlib.sync.deltas import Snapshots
from weightlib.sync.pieces import NO_VERSION, Piece

CONFIG = tiny.llama_config()
FUSED = {"tp_size": 2, "layout": "fused"}


def loader(**options):
    return lambda receiver, n: wl.load(receiver, tp_rank=n, **options)


@pytest.mark.parametrize("name", ["qwen2", "mixtral", "deepseek_v3", "gpt_oss", "gpt2"])
@pytest.mark.parametrize("layout", ["checkpoint", "fused"])
def test_a_model_under_its_names_in_memory_updates_one_loaded_from_files(tmp_path, name, layout):
    models.save_tiny(tmp_path / "old", name)
    model = models.save_tiny(tmp_path / "new", name, seed=1)
    live = [wl.load(tmp_path / "old", tp_size=2, tp_rank=n, layout=layout) for n in range(2)]
    Sync([model], 2).send(lambda receiver, n: live[n].reload(receiver))
    for weights in live:
        tiny.assert_same(weights, wl.load(tmp_path / "new", weights.config))
        assert 0 < weights.stats.bytes_received <= weights.stats.bytes_kept
        assert weights.stats.bytes_read == 0


def test_load_into_a_plan_and_an_open_checkpoint_take_a_receiver():
    trained, served = (models.build(models.tiny_config("qwen2"), seed) for seed in (0, 1))
    sync = Sync([trained.state_dict()])
    (report,) = sync.send(lambda receiver, _: wl.load_into(served, receiver))
    tiny.assert_same(served.state_dict(), trained.state_dict())
    assert report.stats.bytes_received == report.stats.bytes_kept

    planned = wl.plan(wl.open_checkpoint(sync.receivers[0], config=trained.config), **FUSED)
    (weights,) = sync.send(lambda *_: planned.run())
    tiny.assert_same(weights, fresh(trained.state_dict(), trained.config, **FUSED))
    tiny.assert_same(pickle.loads(pickle.dumps(weights)), weights)
    with pytest.raises(wl.ReadError, match="pass the source to reload"):
        weights.reload({"model.norm.weight": torch.ones(32)}, partial=True, lora=ADAPTER)


ADAPTER = wl.Adapter(
    {f"model.layers.0.mlp.up_proj.lora_{k}.weight": torch.ones(s) for k, s in {"A": (2, 32), "B": (48, 2)}.items()},
    config={"r": 2, "lora_alpha": 2},
)


def test_a_sender_may_hold_only_what_it_trains():
    old, new = (tiny.llama_tensors(CONFIG, seed=seed) for seed in (0, 1))
    trained = {name: tensor for name, tensor in new.items() if ".mlp." in name}
    weights = fresh(old, CONFIG, **FUSED)
    Sync([trained]).send(lambda receiver, _: weights.reload(receiver, partial=True))
    tiny.assert_same(weights, fresh(old | trained, CONFIG, **FUSED))


def test_the_senders_dtype_spares_what_a_family_keeps_in_float32():
    model = models.build(models.tiny_config("deepseek_v3"))
    (weights,) = Sync([model], dtype="bfloat16").send(loader(**FUSED))
    tiny.assert_same(weights, fresh(model.state_dict(), model.config, dtype="bfloat16", **FUSED))
    assert {tensor.dtype for tensor in weights.values()} == {torch.bfloat16, torch.float32}


def test_tensors_that_are_not_contiguous():
    tensors = tiny.llama_tensors(CONFIG)
    odd = {name: torch.stack([t.t(), t.t()], -1)[..., 0].t() for name, t in tensors.items()}
    tiny.assert_same(Sync([odd], config=CONFIG).send(loader(**FUSED))[0], fresh(tensors, CONFIG, **FUSED))


@pytest.mark.parametrize("extra", [{}, {"use_dora": True}, {"modules_to_save": ["lm_head", "norm"]}], ids=str)
def test_a_peft_model_arrives_as_its_forward_pass_sees_it(extra):
    base = models.build(models.tiny_config("llama"))
    settings = peft.LoraConfig(r=4, lora_alpha=12, target_modules=["q_proj", "down_proj"], **extra)
    model = peft.get_peft_model(copy.deepcopy(base), settings)
    model.add_adapter("idle", peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False))
    with torch.no_grad():
        for parameter in (parameter for parameter in model.parameters() if parameter.requires_grad):
            parameter.add_(0.1 * torch.randn(parameter.shape, generator=torch.Generator().manual_seed(0)))
    merged = fresh(copy.deepcopy(model).merge_and_unload().state_dict(), base.config, **FUSED)
    sync = Sync([model])
    (weights,) = sync.send(loader(**FUSED))
    torch.testing.assert_close(dict(weights), dict(merged))
    with model.disable_adapter():
        sync.send(lambda receiver, _: weights.reload(receiver))
    tiny.assert_same(weights, fresh(base.state_dict(), base.config, **FUSED))
    model.merge_adapter()
    sync.send(lambda receiver, _: weights.reload(receiver))
    tiny.assert_same(weights, merged)

    with pytest.raises(wl.AdapterError, match="pass the PeftModel itself"):
        Sync([model.state_dict()])
    state = {name: t for name, t in model.state_dict().items() if "lora_" not in name and ".idle." not in name}
    tiny.assert_same(Sync([state], config=base.config).send(loader(**FUSED))[0], merged)


@pytest.mark.parametrize("kind", ["IA3", "LoHa", "LoKr", "OFT", "Lora"])
def test_other_kinds_of_adapter_are_merged_or_refused_by_name(kind):
    base = models.build(models.tiny_config("llama"))
    own = {"IA3": {"feedforward_modules": ["down_proj"]}, "OFT": {"oft_block_size": 4}}.get(kind, {"r": 2})
    own |= {"init_lora_weights": "pissa"} if kind == "Lora" else {}
    settings = getattr(peft, f"{kind}Config")(target_modules=["q_proj", "down_proj"], **own)
    model = peft.get_peft_model(copy.deepcopy(base), settings)
    for parameter in (parameter for parameter in model.parameters() if parameter.requires_grad):
        parameter.data = torch.randn(parameter.shape, generator=torch.Generator().manual_seed(0))
    if kind == "OFT":
        with pytest.raises(wl.AdapterError, match="OFT"):
            Sync([model])
        return
    (weights,) = Sync([model]).send(loader(**FUSED))
    torch.testing.assert_close(dict(weights), dict(fresh(model.merge_and_unload().state_dict(), base.config, **FUSED)))


def test_a_scale_that_the_config_does_not_state_is_refused():
    settings = peft.LoraConfig(r=4, target_modules=["q_proj"], use_rslora=True, rank_pattern={"0.self_attn.q_proj": 2})
    model = peft.get_peft_model(models.build(models.tiny_config("llama")), settings)
    sync = Sync([model])
    model.get_base_model().model.layers[1].self_attn.q_proj.set_scale("default", 0.5)
    assert "a scale of 2, but its config gives 4" in str(sync.errors(loader())[0])


def test_what_was_read_before_the_first_send_is_no_basis_for_a_delta():
    snapshots, piece, values = Snapshots(), Piece(0, 0, (64,), (1,), "float32"), torch.arange(64.0)
    for version in (0, 1):
        data, is_delta = snapshots.answer(piece, values, "values", version, held=NO_VERSION)
        assert not is_delta and piece.typed(data).equal(values)
        snapshots.end_send(version)


def replicate(source, old_ranks, new_ranks, **shared):
    replicas = [wl.load(source, **options, **shared) for options in old_ranks]
    receiving = {key: value for key, value in shared.items() if key == "quantize"}
    new = Sync(replicas, len(new_ranks)).send(lambda receiver, n: wl.load(receiver, **new_ranks[n], **receiving))
    for weights, options in zip(new, new_ranks, strict=True):
        expected = wl.load(source, **options, **shared)
        tiny.assert_same(weights, expected)
        assert dict(weights.quant) == dict(expected.quant)
        assert weights.stats.bytes_read == 0
    return new


def ranks(layout, axis="tp", size=2, **more):
    return [{"layout": layout, f"{axis}_size": size, f"{axis}_rank": n, **more} for n in range(size)]


@pytest.mark.parametrize("name", ["llama", "qwen2", "mixtral", "gpt_oss", "gpt2", "bloom", "qwen3_5_text"])
def test_a_replica_starts_another_on_any_mesh(tmp_path, name):
    models.save_tiny(tmp_path, name)
    replicate(tmp_path, ranks("fused", bias_on_rank0=True), ranks("checkpoint", "pp"))
    replicate(tmp_path, ranks("checkpoint", "pp"), ranks("fused"))


def test_a_replica_sends_its_experts_from_where_they_are_now(tmp_path):
    models.save_tiny(tmp_path, "qwen3_moe")
    replicas = [wl.load(tmp_path, **options) for options in ranks("fused", "ep")]
    sync = Sync(replicas)
    for weights in replicas:
        weights.reload(expert_placement=[[3, 0], [2, 1]])
    tiny.assert_same(sync.send(loader())[0], wl.load(tmp_path))


@pytest.mark.parametrize(
    "options",
    [{"dtype": "bfloat16"}, {"lora": ADAPTER}, {"quantize": "fp8_channel"}, {"quantize": "int4_group8"}],
    ids=str,
)
def test_a_replica_sends_the_values_that_it_serves(tmp_path, options):
    tiny.save_llama(tmp_path, tie_word_embeddings=True)
    (second,) = replicate(tmp_path, ranks("fused"), ranks("checkpoint", size=1), **options)
    (third,) = Sync([second]).send(loader(layout="fused"))
    tiny.assert_same(third, wl.load(tmp_path, layout="fused", **options))


@pytest.mark.parametrize(
    "name",
    ["gptq-int4-descact", "awq-gemm-int4", "ct-w4a16-asym", "ct-fp8-static-mixtral", "ct-nvfp4", "gptq-int4-qwen3moe"],
)
def test_packed_replicas(name):
    replicate(DATA / f"quant/{name}-small", ranks("fused"), ranks("checkpoint", size=1))
    replicate(DATA / f"quant/{name}-small", ranks("checkpoint", size=1), ranks("fused"))


def test_a_replica_whose_tensors_cannot_give_the_values_is_refused(tmp_path):
    tiny.save_llama(tmp_path)
    with pytest.raises(wl.ConfigError, match="post_process"):
        Sync([wl.load(tmp_path, post_process=lambda _, tensors: tensors)])
    with pytest.raises(wl.CheckpointError, match=r"no sender holds model.layers.0.mlp.up_proj.weight\[24:48, 0:32\]"):
        Sync([wl.load(tmp_path, **FUSED)])
    spoilt = wl.load(tmp_path)
    with pytest.raises(wl.StaleWeightsError):
        spoilt.reload(iter([("model.norm.weight", torch.ones(32))]))
    with pytest.raises(wl.StaleWeightsError, match="reload it first"):
        Sync([spoilt])


class TestDeltas:
    CONFIG = tiny.llama_config(hidden_size=256, intermediate_size=1024, vocab_size=1024, head_dim=64)

    @pytest.fixture
    def synced(self):
        self.tensors = tiny.llama_tensors(self.CONFIG, torch.bfloat16)
        self.sync = Sync([self.tensors], 2, config=self.CONFIG, delta=True)
        self.live = self.sync.send(loader(**FUSED))

    def step(self, fraction, receive=lambda weights, receiver: weights.reload(receiver)):
        """The part of what each rank keeps that it received."""
        nudge(self.tensors, fraction, self.sync.senders[0].version)
        self.sync.send(lambda receiver, n: receive(self.live[n], receiver))
        for weights in self.live:
            tiny.assert_same(weights, self.expected(weights))
        return [weights.stats.bytes_received / weights.stats.bytes_kept for weights in self.live]

    def expected(self, weights):
        return wl.load(wl.open_checkpoint(self.tensors, config=self.CONFIG), weights.config)

    def test_only_changes_travel_unless_they_are_too_many(self, synced):
        assert max(self.step(0.02)) < 0.045
        assert self.step(0) == [0, 0]
        assert self.step(0.9) == [1, 1]
        assert max(self.step(0.02, lambda weights, receiver: weights.stage(receiver).commit())) < 0.045

    def test_a_receiver_that_missed_a_version_gets_full_slices(self, synced):
        nudge(self.tensors, 0.02, 99)
        self.sync.send(
            lambda receiver, n: self.live[n].reload(receiver) if n else self.live[n].stage(receiver).discard()
        )
        missed, kept_up = self.step(0.02)
        assert missed > 0.99 and kept_up < 0.045

    def test_a_tensor_that_was_changed_in_between_gets_full_slices(self, synced):
        head = self.live[0]["lm_head.weight"]
        head.view(torch.int16).numpy()[5, 7] ^= 1
        changed, untouched = self.step(0)
        assert (changed, untouched) == (head.nbytes / self.live[0].stats.bytes_kept, 0)

    def test_bits_count_rather_than_values(self, synced):
        self.tensors["model.norm.weight"][:2] = torch.tensor([0.0, torch.nan])
        self.step(0)
        self.tensors["model.norm.weight"][0] = -0.0
        assert 0 < max(self.step(0)) < 1e-4


def test_an_engines_own_loader_gets_only_the_slices_that_it_copies():
    module, whole = torch.nn.Linear(4, 3, bias=False), torch.arange(24.0).view(3, 8)

    def load_weights(pairs):
        for _, tensor in pairs:
            module.weight.data.copy_(tensor[:, 4:])

    sync = Sync([{"weight": whole}])
    sync.send(lambda receiver, _: wl.integrations.load_traced(module, receiver, load_weights=load_weights))
    assert torch.equal(module.weight, whole[:, 4:])
    assert sync.senders[0].bytes_sent == module.weight.nbytes


def test_a_tied_tensor_travels_once_in_a_partial_update():
    config = tiny.llama_config(tie_word_embeddings=True)
    weights, table = fresh(tiny.llama_tensors(config), config, tp_size=2), torch.ones(66, 32)
    sync = Sync([{"model.embed_tokens.weight": table, "lm_head.weight": table}])
    sync.send(lambda receiver, _: weights.reload(receiver, partial=True))
    assert weights.stats.bytes_received == table[weights.share.vocab].nbytes
    assert weights["model.embed_tokens.weight"][weights.share.vocab].eq(1).all()


def test_the_schedule_is_worked_out_once_whether_an_update_is_staged_or_not(monkeypatch):
    state = tiny.llama_tensors(CONFIG)
    sync, weights = Sync([state]), fresh(state, CONFIG, **FUSED)
    sync.send(lambda receiver, _: weights.reload(receiver))
    monkeypatch.delattr("weightlib.sync.receiver.KeptSchedule")
    monkeypatch.delattr("weightlib.loading.reload.plan_of")
    for seed, update in enumerate([weights.reload, lambda receiver: weights.stage(receiver).commit()]):
        nudge(state, 0.5, seed)
        sync.send(lambda receiver, _, update=update: update(receiver))
        tiny.assert_same(weights, fresh(state, CONFIG, **FUSED))
