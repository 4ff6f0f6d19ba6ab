"""GPTQ."""

from collections.abc import Mapping

import torch

from weightlib.planning.geometry import IN, OUT, Along
from weightlib.planning.lazy import Shape
from weightlib.weights.contents import Component, QuantFormat
from weightlib.weights.quant import QuantWeight
from weightlib.weights.stored import StoredModule


class Gptq(QuantWeight):
    methods = ("gptq",)
    packed_names = ("qweight",)

    def format(self, stored: StoredModule) -> QuantFormat | None:
        if not stored.has("qweight"):
            return None
        bits, group, act_order = self.quant["bits"], self.quant["group_size"], self.quant.get("desc_act")
        v1 = self.quant.get("checkpoint_format", "gptq") == "gptq"
        groups = Along(IN, group, cut=not act_order)

        def in_order(shape: Shape) -> torch.Tensor:
            return torch.arange(shape[IN], dtype=torch.int32, device="cpu") // group

        def decode(parts: Mapping[str, torch.Tensor], shape: Shape) -> torch.Tensor:
            shifts = torch.arange(0, 32, bits, dtype=torch.int32)
            zeros = parts["qzeros"] + (sum(1 << s for s in range(0, 32, bits)) if v1 else 0)
            zeros = ((zeros[:, :, None] >> shifts) & (2**bits - 1)).flatten(1)
            values = ((parts["qweight"][:, None] >> shifts[:, None]) & (2**bits - 1)).flatten(0, 1)
            g_idx = (parts["g_idx"] if act_order else in_order(shape)).long()
            return ((values - zeros[g_idx]) * parts["scales"].float()[g_idx]).T

        components = [
            Component("qweight", (Along(IN, 32 // bits), Along(OUT)), [torch.int32]),
            Component("qzeros", (groups, Along(OUT, 32 // bits)), [torch.int32]),
            Component("scales", (groups, Along(OUT))),
            Component("g_idx", (Along(IN),), [torch.int32], derive=None if act_order else in_order),
        ]
        return QuantFormat("gptq", {"bits": bits, "group_size": group}, components, decode)
