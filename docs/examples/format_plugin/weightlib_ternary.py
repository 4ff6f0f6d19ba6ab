"""Weights of -1, 0 or 1, four to a byte, with a scale for each group of columns."""

import torch
from pydantic import PositiveInt

from weightlib.quant import IN, OUT, Along, Component, Grid, QuantFormat, QuantWeight, Settings, unpack


class TernarySettings(Settings):
    group_size: PositiveInt


class Ternary(QuantWeight):
    methods = ("ternary",)
    packed_names = ("trits",)
    schema = TernarySettings

    def format(self, stored):
        if not stored.has("trits"):
            return None
        return self.restore("ternary", {"group_size": self.settings.group_size})

    @classmethod
    def restore(cls, name, params):
        group = params["group_size"]

        def decode(parts, shape):
            values = unpack(parts["trits"], 2, shape[IN]).float() - 1
            return Grid(1, group).scale(values, parts["scales"])

        components = [
            Component("trits", (Along(OUT), Along(IN, 4)), [torch.uint8]),
            Component("scales", (Along(OUT), Along(IN, group))),
        ]
        return QuantFormat(name, params, components, decode)
