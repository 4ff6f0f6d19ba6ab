"""Turns packed bits into numbers, on any device. Each function returns a new tensor, to be scaled in place."""

from functools import cache
from math import gcd

import torch

from weightlib.lazy.geometry import Along

FP8 = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
#: The dtypes in which a power of two is stored as its exponent plus 127.
EXPONENTS = (torch.uint8, torch.float8_e8m0fnu)
_FP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def in_words(axis: int, bits: int) -> Along:
    """The geometry of `bits`-wide fields packed into 32-bit words with no gaps."""
    common = gcd(32, bits)
    return Along(axis, 32 // common, bits // common)


def unpack(packed: torch.Tensor, bits: int, count: int) -> torch.Tensor:
    """The first `count` unsigned `bits`-wide fields along the last axis, lowest first, as uint8."""
    data = packed.reshape(-1).contiguous().view(torch.uint8)
    data = data.view(*packed.shape[:-1], packed.shape[-1] * packed.itemsize)
    if bits == 8:
        return data[..., :count].clone()
    if bits not in (1, 2, 4):
        return _unpack_across_bytes(data, bits)[..., :count]
    # Giving each half of a byte a byte of its own takes three vectorized passes. Interleaving is far slower.
    for width, mask in ((4, 0x0F0F), (2, 0x0303), (1, 0x0101)):
        if width >= bits:
            wide = data.to(torch.int16)
            data = wide.bitwise_or_(wide << (8 - width)).bitwise_and_(mask).view(torch.uint8)
    return data[..., :count]


def widen(values: torch.Tensor) -> torch.Tensor:
    """Float32 values of integers or floats of any width."""
    if values.itemsize > 1 or not values.is_floating_point() or values.is_cuda:
        return values.to(torch.float32, copy=True)
    # On a CPU, torch converts one-byte floats nine times slower than it looks up pairs of them.
    data = values.reshape(-1).contiguous().view(torch.uint8)
    if len(data) % 2 or data.storage_offset() % 2:
        return _byte_table(values.dtype, values.device).index_select(0, data.int()).view(values.shape)
    return look_up(_pair_table(values.dtype, values.device), data.view(torch.uint16)).view(values.shape)


def widen_scales(scales: torch.Tensor) -> torch.Tensor:
    """Float32 scales, from floats or from `EXPONENTS`."""
    return widen(scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales)


def widen_fp4(packed: torch.Tensor, count: int) -> torch.Tensor:
    """The first `count` E2M1 values of each row, from two to a byte with the low half first."""
    return look_up(_fp4_table(packed.device), packed.view(torch.uint8)).view(len(packed), -1)[:, :count]


def pairs(values: torch.Tensor, *, high_first: bool = False) -> torch.Tensor:
    """A table for `look_up`: the two float32 `values` that the halves of an index select, as one cell."""
    high, low = torch.meshgrid(values, values, indexing="ij")
    return torch.stack((high, low) if high_first else (low, high), -1).view(torch.int64).view(-1)


def look_up(table: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
    """Two float32 values for each index, flat."""
    return table.index_select(0, indices.reshape(-1).int()).view(torch.float32)


def _unpack_across_bytes(data: torch.Tensor, bits: int) -> torch.Tensor:
    """Every `bits` bytes hold eight fields."""
    groups = torch.nn.functional.pad(data, (0, -data.shape[-1] % bits)).unflatten(-1, (-1, bits))
    words = torch.nn.functional.pad(groups, (0, 8 - bits)).view(torch.int64)
    # Move the upper half of the fields to the upper half of the word, then the same in each half, and again.
    for fields, lane in ((4, 32), (2, 16), (1, 8)):
        mask = sum((2 ** (fields * bits) - 1) << start for start in range(0, 64, 2 * lane))
        upper = (words >> fields * bits).bitwise_and_(mask).bitwise_left_shift_(lane)
        words = upper.bitwise_or_(words & mask)
    return words.view(torch.uint8).flatten(-2)


@cache
def _byte_table(dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return torch.arange(256, dtype=torch.uint8, device="cpu").view(dtype).float().to(device)


@cache
def _pair_table(dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return pairs(_byte_table(dtype, torch.device("cpu"))).to(device)


@cache
def _fp4_table(device: torch.device) -> torch.Tensor:
    magnitudes = torch.tensor(_FP4_MAGNITUDES, dtype=torch.float32, device="cpu")
    return pairs(torch.cat([magnitudes, -magnitudes])).to(device)
