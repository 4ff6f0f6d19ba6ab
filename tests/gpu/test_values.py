"""A device gets the values that the CPU gets, and the same errors."""

import pytest
import torch

import weightlib as wl
from tests.gpu import inputs
from tests.gpu.inputs import WIDE
from tests.lora.adapters import in_memory
from tests.quant.samples import SMALL, parts_of
from tests.support import tiny
from tests.support.samples import sample
from weightlib.lazy.tensor import Lazy
from weightlib.runtime.executor import Executor

pytestmark = pytest.mark.gpu

TP2 = {"layout": "fused", "tp_size": 2, "tp_rank": 1}
SCHEMES = ["fp8_tensor", "fp8_channel", "fp8_block", "int8_channel", "int4_group"]


def check(source, compute="auto", **options):
    found = wl.load(source, device="cuda", compute=compute, **options)
    assert all(tensor.is_cuda for tensor in found.values())
    tiny.assert_same(found, wl.load(source, **options))


def same_error(kind, source, **options):
    messages = []
    for where in ({}, {"device": "cuda"}, {"device": "cuda", "compute": "cpu"}):
        with pytest.raises(kind) as caught:
            wl.load(source, **where, **options)
        messages.append(str(caught.value))
    assert len(set(messages)) == 1, messages
    return messages[0]


@pytest.mark.parametrize("reader", ["auto", "pread", "direct", "mapped"])
@pytest.mark.parametrize("options", [{}, TP2, TP2 | {"dtype": "float16"}], ids=["whole", "shard", "cast"])
def test_copies_and_casts(tmp_path, small_slots, options, reader):
    tiny.save_llama(tmp_path, shards=2, **WIDE)
    check(tmp_path, reader=reader, **options)


@pytest.mark.parametrize("reader", ["auto", "direct"])
@pytest.mark.parametrize("options", [TP2, {"layout": "fused", "ep_size": 2}, {"layout": "fused", "dtype": "float32"}])
def test_stacks_of_experts(tmp_path, options, reader):
    inputs.save_moe(tmp_path)
    check(tmp_path, reader=reader, **options)


def test_tensors_in_memory_on_either_side(small_slots):
    config = tiny.llama_config(**WIDE)
    tensors = tiny.llama_tensors(config)
    tensors["lm_head.weight"] = tensors["lm_head.weight"].T.contiguous().T
    for source in (tensors, inputs.on_gpu(tensors)):
        for dtype in (None, "bfloat16"):
            check(wl.open_checkpoint(source, config=config), dtype=dtype, **TP2)


@pytest.mark.parametrize("compute", ["device", "cpu"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_quantizing(tmp_path, small_slots, scheme, dtype, compute):
    tiny.save_llama(tmp_path, dtype, num_hidden_layers=1, num_key_value_heads=4, **WIDE)
    check(tmp_path, compute, quantize=scheme, **TP2)


@pytest.mark.parametrize("name", SMALL)
def test_quantized_samples(name, caplog):
    caplog.set_level("INFO", "weightlib")
    check(sample(name))
    check(sample(name), dequantize=True)
    assert "cannot run" not in caplog.text


@pytest.fixture(params=["highest", "high"])
def matmul_precision(request):
    """The second allows TF32, as many trainers do."""
    torch.set_float32_matmul_precision(request.param)
    yield
    torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("dora", [False, True])
def test_a_merge_is_in_float32_whatever_the_process_allows(tmp_path, small_slots, matmul_precision, dora):
    options = {"lora": inputs.adapter(tiny.save_llama(tmp_path, **WIDE), dora), **TP2}
    found, expected = wl.load(tmp_path, device="cuda", **options), wl.load(tmp_path, **options)
    for name, tensor in expected.items():
        torch.testing.assert_close(found[name].cpu(), tensor, rtol=1e-5, atol=1e-5)
    check(tmp_path, "cpu", **options)


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.float8_e8m0fnu, torch.uint16, torch.float64, torch.complex128]
)
def test_every_bit_pattern_survives_a_transposed_copy(dtype):
    noise = torch.randint(256, (3, 64, 512), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    odd, first, second = torch.ones(3, dtype=torch.uint8), *noise.view(dtype)[:2]
    values = [Lazy.constant(odd), Lazy.constant(first), Lazy.constant(second).transposed()]
    found, expected = (Executor().tensors(values, torch.device(device)) for device in ("cuda", "cpu"))
    assert torch.equal(found[1].view(torch.uint8).cpu(), noise[0])
    assert torch.equal(found[2].view(torch.uint8).cpu(), expected[2].view(torch.uint8))


@pytest.mark.parametrize("reader", ["auto", "direct"])
def test_tensors_that_are_not_aligned_in_their_file(tmp_path, reader):
    tiny.save_llama(tmp_path)
    file = tmp_path / "model.safetensors"
    data = file.read_bytes()
    length = int.from_bytes(data[:8], "little")
    file.write_bytes((length + 1).to_bytes(8, "little") + data[8 : 8 + length] + b" " + data[8 + length :])
    check(tmp_path, reader=reader, **TP2)
    values = [Lazy.stored(tensor) for tensor in wl.open_checkpoint(tmp_path).values() if len(tensor.shape) == 2]
    turned = Executor(reader).tensors([value.transposed() for value in values], torch.device("cuda"))
    for found, expected in zip(turned, Executor().tensors(values, torch.device("cpu")), strict=True):
        assert torch.equal(found.cpu(), expected.T)


def test_an_overflow_is_one_error_on_every_path(tmp_path):
    config = tiny.llama_config()
    tensors = tiny.llama_tensors(config)
    tensors["lm_head.weight"][3, 4] = 70000
    message = same_error(wl.ReadError, tiny.save(tmp_path, tensors, config), dtype="float16")
    assert "lm_head.weight: the value 70000 overflows torch.float16" in message
    assert same_error(wl.ReadError, wl.open_checkpoint(inputs.on_gpu(tensors), config=config), dtype="fp16") == message


@pytest.mark.parametrize(
    ("source", "value", "dtype"),
    [
        (torch.float64, 1e39, torch.float32),
        (torch.float32, 3.4e38, torch.bfloat16),
        (torch.bfloat16, 65536, torch.float16),
        (torch.float32, -465, torch.float8_e4m3fn),
        (torch.float16, 61440, torch.float8_e5m2),
        (torch.int32, 70000, torch.float16),
    ],
)
def test_each_narrower_float_overflows(source, value, dtype):
    values = [Lazy.constant(torch.tensor([1, value], dtype=source), "w").to(dtype)]
    for device in ("cpu", "cuda"):
        with pytest.raises(wl.ReadError) as caught:
            Executor().tensors(values, torch.device(device))
        assert f"w: the value {value:g} overflows {dtype}" in str(caught.value)


def test_stored_infinities_and_values_that_round_down_are_kept():
    values = [Lazy.constant(torch.tensor([torch.inf, -torch.inf, 65519, 1])).to(torch.float16)]
    assert Executor().tensors(values, torch.device("cuda"))[0].tolist() == [torch.inf, -torch.inf, 65504, 1]


def test_tied_tensors_that_come_to_differ_are_refused_before_a_write(tmp_path):
    tensors = tiny.save_llama(tmp_path, tie_word_embeddings=True)
    weights = wl.load(tmp_path, device="cuda", layout="fused")
    new = {name: tensor + 1 for name, tensor in tensors.items()}
    with pytest.raises(wl.CheckpointError, match="their new values differ"):
        weights.reload(inputs.on_gpu(new | {"lm_head.weight": tensors["model.embed_tokens.weight"]}))
    tiny.assert_same(weights, wl.load(tmp_path, layout="fused"))


def test_a_nan_is_not_quantized(tmp_path):
    config = tiny.llama_config()
    tensors = tiny.llama_tensors(config)
    tensors["model.layers.1.mlp.up_proj.weight"][3, 4] = torch.nan
    assert "holds NaN" in same_error(wl.ReadError, tiny.save(tmp_path, tensors, config), quantize="fp8_channel")


@pytest.mark.parametrize(("value", "problem"), [(torch.nan, "holds NaN"), (1e38, "overflow float32")])
def test_a_diverged_adapter_is_refused(tmp_path, value, problem):
    factors = inputs.factors(tiny.save_llama(tmp_path))
    factors[f"{inputs.ADAPTED[1]}.lora_A.weight"][0, 0] = value
    assert problem in same_error(wl.AdapterError, tmp_path, lora=in_memory(factors))


def test_a_bad_group_index_never_reaches_a_kernel(tmp_path):
    tensors, config = parts_of("quant/gptq-int4-descact-small")
    tensors["model.layers.0.mlp.down_proj.g_idx"][5] = 1 << 20
    assert "outside 0 to" in same_error(wl.QuantError, tiny.save(tmp_path, tensors, config), dequantize=True)


@pytest.mark.parametrize(
    ("kind", "shapes"),
    [
        ("IA3", {"ia3_l": (32, 1)}),
        ("LOHA", {"hada_w1_a": (32, 2), "hada_w1_b": (2, 32), "hada_w2_a": (32, 2), "hada_w2_b": (2, 32)}),
        ("LOKR", {"lokr_w1": (4, 2), "lokr_w2_a": (8, 2), "lokr_w2_b": (2, 16)}),
    ],
)
def test_adapters_with_no_pair(tmp_path, kind, shapes):
    tiny.save_llama(tmp_path, attention_bias=True)
    # Small integers, whose products are exact in any order.
    tensors = {f"{inputs.ADAPTED[0]}.{name}": torch.randint(-3, 4, shape).float() for name, shape in shapes.items()}
    check(tmp_path, lora=in_memory(tensors, peft_type=kind), **TP2)
    diverged = in_memory({name: tensor * torch.nan for name, tensor in tensors.items()}, peft_type=kind)
    assert "NaN" in same_error(wl.AdapterError, tmp_path, lora=diverged)


def test_a_plugins_step_gets_cpu_tensors(tmp_path):
    class Clipped(wl.LoraWeight):
        peft_types, options = ("LORA",), ("clip",)

        def merge(self, update, values, original):
            def add(box, tile, b, a):
                assert tile.is_cpu and b.is_cpu and a.is_cpu
                return torch.from_numpy(update.added(tile, b, a).numpy().clip(-1, 1))

            return update.step("merge and clip", add, values)

    lora = in_memory(inputs.factors(tiny.save_llama(tmp_path)), clip=True)
    check(tmp_path, lora=lora)
    check(tmp_path, lora=lora, quantize="int8_channel")


def test_a_plugins_format_gets_cpu_tensors(tmp_path):
    from weightlib.quant import IN, OUT, Along, Component, QuantFormat, QuantWeight

    def decode(parts, shape):
        assert parts["bytes"].is_cpu
        return torch.from_numpy(parts["bytes"].numpy() / 4).float()

    class Quarters(QuantWeight):
        methods, packed_names = ("quarters",), ("bytes",)

        def format(self, stored):
            components = [Component("bytes", (Along(OUT), Along(IN)), [torch.int8])]
            return QuantFormat("quarters", {}, components, decode) if stored.has("bytes") else None

    config = tiny.llama_config(quantization_config={"quant_method": "quarters"})
    tensors = tiny.llama_tensors(config)
    tensors["model.layers.0.mlp.up_proj.bytes"] = (tensors.pop("model.layers.0.mlp.up_proj.weight") * 99).char()
    check(tiny.save(tmp_path, tensors, config), dequantize=True)


def test_a_presharded_folder_does_not_record_where_it_was_computed(tmp_path):
    tiny.save_llama(tmp_path / "model")
    wl.tools.shard(tmp_path / "model", tmp_path / "shares", tp_size=2, layout="fused", compute="cpu")
    assert "compute" not in "".join(file.read_text() for file in (tmp_path / "shares").glob("*.json"))
    found = wl.load(tmp_path / "shares", device="cuda", compute="device", **TP2)
    tiny.assert_same(found, wl.load(tmp_path / "model", **TP2))
