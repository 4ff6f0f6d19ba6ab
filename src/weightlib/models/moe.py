"""A decoder whose FFNs are mixtures of experts."""

from collections.abc import Iterable
from functools import cached_property
from typing import ClassVar

from weightlib.errors import ConfigError
from weightlib.models.blocks import LAYER, MLP, parameter
from weightlib.models.decoder import Decoder
from weightlib.splits import Dim, Even, Experts, Fused
from weightlib.splits.fused import Axis
from weightlib.weights.atomic import AtomicWeight
from weightlib.weights.declaration import CkptWeightInfo
from weightlib.weights.module import WeightModule

EXPERTS = f"{MLP}.experts"


class MoeDecoder(Decoder):
    """A `Decoder` with a router and experts, stored one by one or stacked, in some or all layers.

    Private: `stacks_either_way`.
    """

    #: What a layer's mixture may be stored under.
    stored_mixtures: ClassVar[tuple[str, ...]] = ("mlp",)
    #: The spellings of one expert's gate, up and down. The family's own comes first.
    stored_experts: ClassVar[tuple[tuple[str, str, str], ...]] = (("gate_proj", "up_proj", "down_proj"),)
    expert_width_key: ClassVar[str] = "moe_intermediate_size"
    #: The router has a float32 bias that only affects which experts are chosen.
    score_correction: bool = False
    #: Stacked experts are found both as [experts, out, in] and as [experts, in, out].
    stacks_either_way: ClassVar[bool] = False

    @cached_property
    def experts(self) -> Experts:
        """The leading axis of the routed experts."""
        return Experts(self.size("num_experts"))

    @cached_property
    def expert_ffn(self) -> Dim:
        """One routed expert's inner dimension."""
        return Even(self.size(self.expert_width_key), name="expert width", over="moe_tp", paddable=True)

    @property
    def stacks_transposed(self) -> bool:
        """Whether stacked experts are stored as [experts, in, out]."""
        return False

    def is_sparse(self, index: int) -> bool:
        """Whether a layer has experts, by DeepSeek's keys or Qwen's."""
        dense = self.config.get("mlp_only_layers", [])
        if not isinstance(dense, list | tuple):
            raise ConfigError(f"mlp_only_layers in the config is {dense!r}: make it a list of layer numbers")
        return (
            self.config.num_experts != 0
            and index not in dense
            and index >= self.count("first_k_dense_replace")
            and index % (self.count("moe_layer_freq") or 1) == 0
            and (index + 1) % (self.count("decoder_sparse_step") or 1) == 0
        )

    def feed_forward(self, index: int) -> Iterable[WeightModule]:
        """The router and the experts, or in a dense layer the plain FFN."""
        if not self.is_sparse(index):
            return super().feed_forward(index)
        return (*self.router(), *self.routed_experts(), *self.shared_experts())

    def router(self) -> Iterable[WeightModule]:
        """The weights that choose the experts."""
        count = self.experts.extent
        yield parameter(f"{MLP}.gate.weight", count, self.hidden, stored=self._spellings("gate.weight"))
        if self.score_correction:
            yield parameter(f"{MLP}.gate.e_score_correction_bias", count, keep_dtype=True)

    def routed_experts(self) -> Iterable[WeightModule]:
        """`gate_up_proj` and `down_proj`, each stacked over the experts."""
        width = self.expert_ffn
        yield self._stack("gate_up_proj", Fused(gate=width, up=width), self.hidden)
        yield self._stack("down_proj", self.hidden, width)

    def shared_experts(self) -> Iterable[WeightModule]:
        """The FFN that every token passes through, if the config has one in DeepSeek's keys or Qwen's."""
        if count := self.count("n_shared_experts"):
            yield from self.gated_ffn(f"{MLP}.shared_experts", shared_ffn(count * self.expert_ffn.extent))
        elif width := self.count("shared_expert_intermediate_size"):
            yield from self.gated_ffn(f"{MLP}.shared_expert", shared_ffn(width))
            yield parameter(f"{MLP}.shared_expert_gate.weight", 1, self.hidden)

    def _stack(self, name: str, rows: Axis, columns: Dim) -> WeightModule:
        usual, *others = self._stored_forms(name)
        return AtomicWeight(f"{EXPERTS}.{name}.weight", usual, alternatives=others, split=(self.experts, rows, columns))

    def _stored_forms(self, name: str) -> list[list[CkptWeightInfo]]:
        """The sets of tensors that a checkpoint may hold for one stack."""
        gate, up, down = (self._one_by_one(*modules) for modules in zip(*self.stored_experts, strict=True))
        if name == "gate_up_proj":
            return [[gate, up], *self._stacked(name), [self._one_by_one(name)]]
        return [[up if name == "up_proj" else down], *self._stacked(name)]

    def _spellings(self, *names: str) -> list[str]:
        return [f"{LAYER}.{mixture}.{name}" for mixture in self.stored_mixtures for name in names]

    def _one_by_one(self, *modules: str) -> CkptWeightInfo:
        return CkptWeightInfo(self._spellings(*(f"experts.{{expert_id}}.{m}.weight" for m in modules)))

    def _stacked(self, name: str) -> list[list[CkptWeightInfo]]:
        """This checkpoint's orientation, and then the other if an update's shapes could tell the two apart."""
        orientations = [self.stacks_transposed]
        if self.stacks_either_way and self.hidden.extent not in (self.expert_ffn.extent, 2 * self.expert_ffn.extent):
            orientations.append(not self.stacks_transposed)
        return [[CkptWeightInfo(self._spellings(f"experts.{name}"), transposed=turned)] for turned in orientations]


def shared_ffn(width: int) -> Dim:
    return Even(width, name="shared expert width", over="ffn_tp", paddable=True)
