"""One type for each shared piece. `make test-models` runs them all."""

import pytest

from tests.zoo.building import TinyModel
from tests.zoo.checks import YES, judge
from tests.zoo.sharding import assert_cut
from weightlib.models import ATTENTION, MLP, Decoder, linear
from weightlib.splits import Even, Fused

SAMPLE = ["llama", "mixtral", "gpt2", "llava", "codegen", "jamba", "bert:PreTraining", "t5:Seq2SeqLM"]


@pytest.mark.parametrize("name", SAMPLE)
def test_a_type_loads_whole_and_is_cut(name):
    for verdict in judge(name, ["whole", "cut"]).values():
        assert verdict.word == YES, verdict.reason


def test_a_type_fills_a_module_and_merges_an_adapter():
    for verdict in judge("mixtral", ["load_into", "lora"]).values():
        assert verdict.word == YES, verdict.reason


def test_a_cut_that_ignores_fused_segments_is_caught():
    class Halves(Decoder):
        def attention(self, index):
            yield linear(f"{ATTENTION}.qkv_proj", Even(self.qkv.extent), self.hidden)
            yield linear(f"{ATTENTION}.o_proj", self.hidden, self.heads)

        def feed_forward(self, index):
            yield linear(f"{MLP}.gate_up_proj", Fused(gate=self.ffn, up=self.ffn), self.hidden)
            yield linear(f"{MLP}.down_proj", self.hidden, self.ffn)

    with pytest.raises(AssertionError, match="depends on the other rank's share"):
        assert_cut(TinyModel("phi3"), family=Halves)
