"""gpt-oss: attention sinks, and stacked experts with biases whose gate and up alternate element by element."""

from collections.abc import Iterable

from weightlib.models.blocks import ATTENTION, MLP, linear, parameter
from weightlib.models.moe import EXPERTS, MoeDecoder
from weightlib.splits import Dim, Fused, Heads
from weightlib.weights.atomic import AtomicWeight
from weightlib.weights.declaration import CkptWeightInfo
from weightlib.weights.module import WeightModule


class GptOss(MoeDecoder):
    model_types = ("gpt_oss",)
    defaults = {"head_dim": 64, "attention_bias": True}
    expert_width_key = "intermediate_size"

    def attention(self, index: int) -> Iterable[WeightModule]:
        yield from super().attention(index)
        yield parameter(f"{ATTENTION}.sinks", Heads(self.heads.count))

    def router(self) -> Iterable[WeightModule]:
        rows, stored = Dim(self.experts.extent), f"{MLP}.router"
        yield linear(f"{MLP}.gate", rows, self.hidden, stored=stored, bias=True, quantizable=False)

    def routed_experts(self) -> Iterable[WeightModule]:
        width = self.expert_ffn
        gate_up = Fused(repeat=width.extent, gate=width, up=width)
        for name, rows, columns in (
            (f"{EXPERTS}.gate_up_proj", gate_up, self.hidden),
            (f"{EXPERTS}.down_proj", self.hidden, width),
        ):
            weight, bias = CkptWeightInfo(name, transposed=True), CkptWeightInfo(f"{name}_bias")
            yield AtomicWeight(f"{name}.weight", [weight], split=(self.experts, rows, columns))
            yield AtomicWeight(f"{name}.bias", [bias], split=(self.experts, rows), summed_over=columns)
