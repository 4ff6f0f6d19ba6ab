"""Runs the gguf package's parser over range requests. Importing this needs that package."""

import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from gguf import GGMLQuantizationType, GGUFReader, GGUFValueType

_PREAMBLE = struct.Struct("<4sIQQ")
_LENGTH, _ARRAY = struct.Struct("<Q"), struct.Struct("<IQ")
_FIRST_READ, _LONGEST_READ, _LONGEST_HEADER = 1 << 12, 1 << 22, 1 << 28
_MOST_KEYS, _MOST_TENSORS, _MOST_AXES = 1 << 14, 1 << 17, 8
#: Longer arrays are a tokenizer's. Parsing those takes the package many seconds.
_LONGEST_ARRAY = 512


class GgufTensor(NamedTuple):
    name: str
    kind: GGMLQuantizationType
    #: In elements, and in torch's order.
    shape: tuple[int, ...]
    offset: int


class GgufHeader(GGUFReader):
    """The package's own constructor maps a local file, so this one feeds its parser. Faults are `ValueError`."""

    def __init__(self, read: Callable[[int, int], bytes], size: int) -> None:
        self._read, self._size, self._buffer = read, size, bytearray()
        _, version, tensors, keys = self._unpack(_PREAMBLE, 0)
        if version not in (2, 3):
            raise ValueError("it is big-endian" if version and not version & 0xFFFF else f"it has version {version}")
        if keys > _MOST_KEYS or tensors > _MOST_TENSORS:
            raise ValueError(f"it lists {keys:,} keys and {tensors:,} tensors, over the limit")
        self.fields = {}  # type: ignore[assignment]
        end, infos = self._build_tensor_info(self._build_fields(_PREAMBLE.size, keys), tensors)
        #: The values that are not a tokenizer's lists.
        self.metadata: dict[str, Any] = {key: field.contents() for key, field in self.fields.items() if field.types}
        alignment = self.metadata.get("general.alignment", self.alignment)
        if type(alignment) is not int or alignment < 1 or alignment & (alignment - 1):
            raise ValueError(f"its general.alignment is {alignment!r:.80}")
        self.listed = [_described(info.name, info.parts, end + -end % alignment, alignment) for info in infos]

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: object = None) -> Any:
        offset = int(offset)
        end = offset + np.dtype(dtype).itemsize * int(count)
        self._fetch(end)
        return np.frombuffer(self._buffer[offset:end], dtype)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != GGUFValueType.ARRAY or (array := self._unpack(_ARRAY, orig_offs))[1] <= _LONGEST_ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        kind, count, end = GGUFValueType(array[0]), array[1], orig_offs + _ARRAY.size
        if kind in self.gguf_scalar_to_np:
            end += count * np.dtype(self.gguf_scalar_to_np[kind]).itemsize
        elif kind == GGUFValueType.STRING:
            self._fetch(end + count * _LENGTH.size)
            for _ in range(count):
                end += _LENGTH.size + self._unpack(_LENGTH, end)[0]
        else:
            raise ValueError("it has a long array of arrays")
        self._fetch(end)
        return end - orig_offs, [], [], []

    def _unpack(self, layout: struct.Struct, offset: int) -> tuple[Any, ...]:
        if offset + layout.size > len(self._buffer):
            self._fetch(offset + layout.size)
        return layout.unpack_from(self._buffer, offset)

    def _fetch(self, end: int) -> None:
        if end > min(self._size, _LONGEST_HEADER):
            limit = "the end of the file" if end > self._size else f"the limit of {_LONGEST_HEADER:,} bytes"
            raise ValueError(f"its header runs past {limit}")
        while (held := len(self._buffer)) < end:
            # The header's length is not stated, so requests grow with it.
            count = min(max(3 * held, end - held, _FIRST_READ), _LONGEST_READ, self._size - held)
            self._buffer += self._read(held, count)


def _described(name: str, parts: list[Any], start: int, alignment: int) -> GgufTensor:
    sizes, (kind,), (offset,) = (part.tolist() for part in parts[3:])
    if len(sizes) > _MOST_AXES or offset % alignment:
        raise ValueError(f"{name!r:.200} has {len(sizes)} axes at the offset {offset:,}")
    try:
        return GgufTensor(name, GGMLQuantizationType(kind), tuple(reversed(sizes)), start + offset)
    except ValueError:
        raise ValueError(f"{name!r:.200} has the type {kind}, which this gguf package does not know") from None
