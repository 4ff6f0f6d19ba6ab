"""ggml's block formats. Each row is a run of blocks that hold their own scales, so one geometry describes them all."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache, partial
from importlib.util import find_spec
from typing import Any

import torch

from weightlib import CheckpointError, QuantError
from weightlib.lazy import Shape
from weightlib.quant import IN, OUT, Along, Component, QuantFormat, QuantWeight, Settings, StoredModule


class GgufSettings(Settings):
    #: The ggml type of each packed tensor, such as "Q4_K".
    types: dict[str, str]


class GgufBlocks(QuantWeight):
    methods = ("gguf",)
    schema = GgufSettings

    def format(self, stored: StoredModule) -> QuantFormat | None:
        kind = stored.by_name(lambda module: self.settings.types.get(f"{module}.weight"))
        if not kind:
            return None
        header, (elements, nbytes) = stored.header(), block_of(kind)
        if stored.axes is None and header and len(header.shape) == 3:
            return replace(_format(kind), shape=(*header.shape[:2], header.shape[2] // nbytes * elements))
        return _format(kind)

    @classmethod
    def restore(cls, name: str, params: Mapping[str, Any]) -> QuantFormat:
        return _format(params["type"])


def require_package(subject: str) -> None:
    if find_spec("gguf") is None:
        raise CheckpointError(f"{subject} is GGUF, which needs the gguf package: pip install 'weightlib[gguf]'")


@cache
def block_of(kind: str) -> tuple[int, int]:
    """The elements in one block of a ggml type, and its bytes."""
    require_package(f"the type {kind!r:.40}")
    import gguf

    if kind not in gguf.GGMLQuantizationType.__members__:
        raise QuantError(f"{kind!r:.40} is not a ggml type that the gguf package knows. Upgrade that package")
    return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]


@cache
def _format(kind: str) -> QuantFormat:
    elements, nbytes = block_of(kind)
    blocks = Component("weight", (Along(OUT), Along(IN, elements, nbytes)), [torch.uint8])
    params = {"type": kind, "block_size": elements, "block_bytes": nbytes}
    return QuantFormat("gguf", params, [blocks], partial(_decode_blocks, kind))


def _decode_blocks(kind: str, parts: Mapping[str, torch.Tensor], shape: Shape) -> torch.Tensor:
    import gguf

    blocks = parts["weight"]
    try:
        values = gguf.dequantize(blocks.cpu().contiguous().numpy(), gguf.GGMLQuantizationType[kind])
    except NotImplementedError:
        raise QuantError(f"the gguf package cannot dequantize {kind}. Upgrade it, or keep the weights packed") from None
    return torch.from_numpy(values).to(blocks.device)
