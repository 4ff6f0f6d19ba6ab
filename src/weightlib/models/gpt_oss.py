"""gpt-oss: attention sinks, and stacked experts with biases whose gate and up alternate element by element."""

from collections.abc import Iterable

from weightlib import AtomicWeight, CkptWeightInfo, WeightModule
from weightlib.models.blocks import ATTENTION, MLP, linear, parameter
from weightlib.models.moe import EXPERTS, MoeDecoder
from weightlib.splits import Dim, Fused, Heads
from weightlib.weights.names import EXPERT


class GptOss(MoeDecoder):
    model_types = ("gpt_oss",)
    defaults = {"head_dim": 64, "attention_bias": True}
    expert_width_key = "intermediate_size"
    stored_names = {"router": "router|router.linear"}

    def attention(self, index: int) -> Iterable[WeightModule]:
        yield from super().attention(index)
        yield parameter(f"{ATTENTION}.sinks", Heads(self.heads.count))

    def router(self) -> Iterable[WeightModule]:
        rows, stored = Dim(self.experts.extent), f"{MLP}.router"
        yield linear(f"{MLP}.gate", rows, self.hidden, stored=stored, bias=True, quantizable=False)

    def routed_experts(self) -> Iterable[WeightModule]:
        width = self.expert_ffn
        gate_up = Fused(repeat=width.extent, gate=width, up=width)
        for name, rows, columns, parts in (
            ("gate_up_proj", gate_up, self.hidden, ("gate_proj", "up_proj")),
            ("down_proj", self.hidden, width, ("down_proj",)),
        ):
            module = f"{EXPERTS}.{name}"
            yield AtomicWeight(
                f"{module}.weight",
                [CkptWeightInfo(module, transposed=True)],
                alternatives=_as_linears(name, parts, "weight"),
                split=(self.experts, rows, columns),
            )
            yield AtomicWeight(
                f"{module}.bias",
                [CkptWeightInfo(f"{module}_bias")],
                alternatives=_as_linears(name, parts, "bias"),
                split=(self.experts, rows),
                summed_over=columns,
            )


def _as_linears(name: str, parts: Iterable[str], kind: str) -> list[list[CkptWeightInfo]]:
    """llm-compressor gives each expert a linear for each part. Unsloth leaves gate and up interleaved in one."""
    return [
        [CkptWeightInfo(f"{EXPERTS}.{EXPERT}.{part}.{kind}") for part in parts],
        [CkptWeightInfo(f"{EXPERTS}.{name}s.{EXPERT}.{kind}")],
    ]
