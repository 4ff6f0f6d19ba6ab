"""Tasks for the executor that look at stored data and keep none of it."""

import hashlib
import math
import re
import threading
import zlib
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass

import torch

from weightlib.checkpoint import Storage, StoredTensor
from weightlib.checkpoint.containers.torch_file import ZipRecord, checksummed_records
from weightlib.lazy.sources import sources
from weightlib.lazy.tensor import Lazy
from weightlib.lazy.views import View
from weightlib.models.conventions import VOCABULARY_NAMES
from weightlib.runtime.memory import bytes_of
from weightlib.runtime.tasks import Transfer, tasks_for, views_of
from weightlib.tools.streams import slabs

_SLAB_BYTES = 4 << 20
#: Trained weights do not end in this many zeros by chance.
_TAIL_ELEMENTS = 16
_TAIL_BYTES_IF_PACKED = 64
_scratch = threading.local()


def _read(slab: Lazy, transfer: Transfer) -> torch.Tensor:
    """The slab, in this thread's one buffer. Allocating each anew would fragment the heap by hundreds of MiB."""
    if not hasattr(_scratch, "buffer"):
        _scratch.buffer = torch.empty(_SLAB_BYTES, dtype=torch.uint8, device="cpu")
    data: torch.Tensor = _scratch.buffer[: slab.nbytes].view(slab.dtype).view(slab.shape)
    for task in tasks_for([(slab, data)]):
        task.run(transfer)
    return data


@dataclass
class _Scan:
    value: Lazy

    @property
    def nbytes(self) -> int:
        return self.value.nbytes

    @property
    def scratch_bytes(self) -> int:
        return 2 * min(self.nbytes, _SLAB_BYTES)

    def run(self, transfer: Transfer) -> None:
        raise NotImplementedError

    def sources(self) -> Sequence[StoredTensor]:
        return list(sources(self.value))

    def views(self) -> Iterator[View]:
        return views_of(self.value)


class Checksum(_Scan):
    """The SHA-256 of a whole file."""

    def __init__(self, file: Storage) -> None:
        super().__init__(Lazy.stored(StoredTensor(file.name, torch.uint8, (file.size,), file)))
        self.digest = hashlib.sha256()

    def run(self, transfer: Transfer) -> None:
        for slab in slabs(self.value, _SLAB_BYTES):
            self.digest.update(bytes_of(_read(slab, transfer)))


class _Crc(_Scan):
    def __init__(self, file: Storage, record: ZipRecord) -> None:
        super().__init__(Lazy.stored(StoredTensor(record.name, torch.uint8, (record.size,), file, record.offset)))
        self.record, self.found = record, 0

    def run(self, transfer: Transfer) -> None:
        for slab in slabs(self.value, _SLAB_BYTES):
            self.found = zlib.crc32(bytes_of(_read(slab, transfer)), self.found)


class ArchiveScan:
    """The CRC-32s that `torch.save` keeps for each record of its zip archive."""

    def __init__(self, file: Storage) -> None:
        self.file = file
        with closing(file.open()) as handle:
            self.tasks = [_Crc(file, record) for record in checksummed_records(file, handle)]

    def faults(self) -> Iterator[str]:
        if bad := [task.record.name for task in self.tasks if task.found != task.record.crc]:
            yield f"fails its CRC-32 in {len(bad):,} of its {len(self.tasks):,} records, such as {bad[0]}"


@dataclass
class _SlabScan(_Scan):
    """What one slab of a tensor holds."""

    nans: int = 0
    infinities: int = 0
    largest: float = 0.0
    trailing_zeros: int = 0

    def run(self, transfer: Transfer) -> None:
        data = _read(self.value, transfer).reshape(-1)
        raw = data.view(torch.uint8)
        if not raw[-data.itemsize :].any():
            last = len(raw.numpy().tobytes().rstrip(b"\0"))
            self.trailing_zeros = (len(raw) - last) // data.itemsize
        if data.is_complex():
            data = torch.view_as_real(data)
        if not data.is_floating_point() or data.dtype == torch.float4_e2m1fn_x2:
            return
        data = data.float() if data.itemsize == 1 else data
        low, high = (extreme.item() for extreme in torch.aminmax(data))
        if not (math.isfinite(low) and math.isfinite(high)):
            self.nans, self.infinities = int(data.isnan().sum()), int(data.isinf().sum())
            low, high = (extreme.item() for extreme in torch.aminmax(data.nan_to_num(0, 0, 0)))
        self.largest = max(-low, high)


class TensorScan:
    """The slabs of one tensor, and what is wrong with it once they have run."""

    def __init__(self, tensor: StoredTensor) -> None:
        self.tensor = tensor
        self.tasks = [_SlabScan(slab) for slab in slabs(Lazy.stored(tensor), _SLAB_BYTES)]

    def faults(self, max_abs: float | None, zero_tails: bool) -> Iterator[str]:
        count = math.prod(self.tensor.shape)
        if nans := sum(task.nans for task in self.tasks):
            yield f"has NaN in {nans:,} of its {count:,} values"
        if infinities := sum(task.infinities for task in self.tasks):
            yield f"has infinity in {infinities:,} of its {count:,} values"
        largest = max((task.largest for task in self.tasks), default=0.0)
        if max_abs is not None and largest > max_abs:
            yield f"has a value of magnitude {largest:.6g}, over max_abs={max_abs:g}"
        zeros = 0
        for task in reversed(self.tasks):
            zeros += task.trailing_zeros
            if task.trailing_zeros < math.prod(task.value.shape):
                break
        if zero_tails and self._is_suspect(zeros, count):
            yield f"has a zero-filled tail ({zeros:,} of its {count:,} values), as a broken copy would leave"

    def _is_suspect(self, zeros: int, count: int) -> bool:
        name, dtype, shape = self.tensor[:3]
        is_wide_float = dtype.is_floating_point and dtype.itemsize > 1
        if zeros < (_TAIL_ELEMENTS if is_wide_float else _TAIL_BYTES_IF_PACKED):
            return False
        if zeros == count:
            # Biases, zero points and zero-centred norms may well be all zeros.
            return len(shape) > 1 and not re.search("bias|zero|lora_.*B", name)
        return not (VOCABULARY_NAMES.search(name) and zeros % shape[-1] == 0)  # Rows that pad a vocabulary.
