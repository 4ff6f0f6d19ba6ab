"""The options as keywords, so that editors complete and check them. A test holds them equal to `LoadConfig`."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeAlias

import torch
from typing_extensions import TypedDict

_Placement: TypeAlias = Sequence[Sequence[int]]


class _Changeable(TypedDict, total=False):
    lora: Any
    expert_placement: _Placement | Mapping[int, _Placement] | None
    revision: str | None
    family: str | type | None


class _Ignore(TypedDict, total=False):
    ignore: str | Sequence[str]


class FillOptions(_Changeable, total=False):
    """The options of `load_into`, whose `ignore` is a parameter of its own."""

    tp_size: int
    tp_rank: int
    pp_size: int
    pp_rank: int
    pp_boundaries: Sequence[int] | None
    ep_size: int
    ep_rank: int
    dp_size: int
    dp_rank: int
    ffn_tp_size: int | None
    ffn_tp_rank: int | None
    moe_tp_size: int | None
    moe_tp_rank: int | None
    hidden_tp_size: int
    hidden_tp_rank: int
    split_vocab: bool
    bias_on_rank0: bool
    vision: bool
    draft: bool
    layout: Literal["checkpoint", "fused"] | str
    dtype: torch.dtype | str | None
    device: torch.device | str | int
    dequantize: bool
    quantize: str | None
    pad: bool
    reader: Literal["auto", "pread", "direct", "mapped"]
    compute: Literal["auto", "device", "cpu"]
    mmap: bool
    progress: bool


class LoadOptions(FillOptions, _Ignore, total=False):
    """The fields of `LoadConfig`."""


class ReloadOptions(_Changeable, _Ignore, total=False):
    """The options that `reload` can change."""
