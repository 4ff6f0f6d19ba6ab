"""Locates the tensors in a file that `torch.save` wrote, as a zip archive or in the older stream format."""

import io
import struct
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import IO, Any, NamedTuple, cast

from weightlib.checkpoint import limits
from weightlib.checkpoint.containers.state_dict import PickledTensor, Unusable, all_blobs, find_weights
from weightlib.checkpoint.containers.unpickle import HoldsCode, unpickle
from weightlib.errors import CheckpointError
from weightlib.lazy.local_handle import LocalHandle
from weightlib.lazy.storage import Handle, Storage, StoredTensor, read_bytes
from weightlib.threads import map_in_pool

_ZIP_RECORD = b"PK\x03\x04"
_ZIP_ENTRY = b"PK\x01\x02"
_ZIP_RECORD_HEADER = struct.Struct("<4s22xHH")  # The signature, and the lengths of the name and the padding.
_STREAM_MAGIC = 0x1950A86A20F9469CFC6C
_STREAM_COUNT_BYTES = 8
_CHUNK = 1 << 16
_PARALLEL_READS = 8

_Located = tuple[dict[str, PickledTensor], dict[str, int]]


def is_torch_file(start: bytes) -> bool:
    """The length of a safetensors header can begin with either signature too."""
    if start.startswith(_ZIP_RECORD):
        return start[8:9] != b"{"
    is_pickle = start.startswith((b"\x80\2", b"\x80\3", b"\x80\4", b"\x80\5"))
    return is_pickle and int.from_bytes(start[:8], "little") > limits.MAX_HEADER_BYTES


def read_header(file: Storage, handle: Handle, start: bytes) -> dict[str, StoredTensor]:
    """The model's tensors in `file`, whose first bytes are `start`. Optimizer state is left out."""
    with _explained(file):
        is_zip = start.startswith(_ZIP_RECORD)
        return _stored(file, _read_zip(file, handle, find_weights) if is_zip else _read_stream(file, handle))


def read_embedded(file: Storage, handle: Handle, offset: int, size: int) -> StoredTensor:
    """The one tensor that was saved into these bytes of a larger file. Its offset counts from `offset`."""
    part = _Part(file, handle, offset, size)
    with _explained(file):
        return _stored(file, _read_zip(part, part, lambda root: find_weights({"chunk": root})))["chunk"]


class _Part(Storage, Handle):
    def __init__(self, file: Storage, handle: Handle, offset: int, size: int) -> None:
        self.name, self.size, self._handle, self._offset = file.name, size, handle, offset

    def open(self) -> Handle:
        return self

    def read_into(self, offset: int, buffer: memoryview) -> None:
        self._handle.read_into(self._offset + offset, buffer)


@contextmanager
def _explained(file: Storage) -> Iterator[None]:
    try:
        yield
    except HoldsCode as cause:
        raise CheckpointError(
            f"{file.name} is a pickle that holds code ({cause}), which weightlib never runs. "
            "If you trust the file, load it with torch and save its state_dict() with safetensors"
        ) from None
    except Unusable as cause:
        raise CheckpointError(
            f"{file.name} {cause}. Load it with torch, and save the wanted state_dict() with safetensors"
        ) from None
    except (ValueError, zipfile.BadZipFile, NotImplementedError, struct.error, EOFError) as cause:
        raise _damaged(file, cause) from None


def _stored(file: Storage, located: _Located) -> dict[str, StoredTensor]:
    weights, starts = located
    return {
        name: StoredTensor(name, t.dtype, t.shape, file, starts[t.blob.key] + t.offset, t.strides)
        for name, t in weights.items()
    }


class ZipRecord(NamedTuple):
    name: str
    offset: int
    size: int
    crc: int


def checksummed_records(file: Storage, handle: Handle) -> list[ZipRecord]:
    """The records that have a CRC-32, in a file whose header has been read. Other formats have none."""
    start = read_bytes(handle, 0, min(file.size, 16))
    if not (is_torch_file(start) and start.startswith(_ZIP_RECORD)):
        return []
    try:
        # torch can be told to write zeros instead of checksums.
        records = [r for r in zipfile.ZipFile(_Window(handle, file.size).as_file()).infolist() if r.CRC]
        headers = _read_each(file, handle, [record.header_offset for record in records], _ZIP_RECORD_HEADER.size)
        found = []
        for record, header in zip(records, headers, strict=True):
            offset = record.header_offset + len(header) + sum(_ZIP_RECORD_HEADER.unpack(header)[1:])
            if not header.startswith(_ZIP_RECORD) or offset + record.file_size > file.size:
                raise ValueError(f"its record {record.filename!r} is out of place")
            found.append(ZipRecord(record.filename, offset, record.file_size, record.CRC))
    except (ValueError, zipfile.BadZipFile) as cause:
        raise _damaged(file, cause) from None
    return found


def _damaged(file: Storage, cause: Exception) -> CheckpointError:
    return CheckpointError(f"{file.name} is a truncated or damaged PyTorch file: {str(cause)[:300]}. Download it again")


def _read_zip(file: Storage, handle: Handle, find: Callable[[Any], dict[str, PickledTensor]]) -> _Located:
    try:
        archive = zipfile.ZipFile(_Window(handle, file.size).as_file())
    except zipfile.BadZipFile:
        raise ValueError("the zip directory at its end is missing or broken") from None
    # Every record is in one top folder, named after the file when it was saved.
    files = [record for record in archive.infolist() if not record.filename.endswith("/")]
    records = {record.filename.partition("/")[2]: record for record in files}
    if len(records) != len(files) or "data.pkl" not in records:
        raise Unusable("is a zip archive, but not one that torch.save wrote")
    if "constants.pkl" in records:
        raise HoldsCode("a TorchScript program")
    if any(record.compress_type != zipfile.ZIP_STORED or record.flag_bits & 1 for record in records.values()):
        raise Unusable("was compressed or encrypted after it was saved, so it cannot be read by range")
    if "byteorder" in records and _contents(archive, records["byteorder"]) != b"little":
        raise Unusable("was saved on a big-endian machine")
    weights = find(unpickle(io.BytesIO(_contents(archive, records["data.pkl"]))))

    needed = {}
    for name, tensor in weights.items():
        record = records.get(f"data/{tensor.blob.key}")
        if record is None or not record.file_size == record.compress_size == tensor.blob.nbytes:
            raise ValueError(f"the data of {name!r} is missing or has the wrong size")
        needed[tensor.blob.key] = record
    headers = _read_each(file, handle, [r.header_offset for r in needed.values()], _ZIP_RECORD_HEADER.size)
    offsets = sorted({record.header_offset for record in records.values()} | {archive.start_dir, file.size})
    following = dict(pairwise(offsets))
    starts = {}
    for (key, record), header in zip(needed.items(), headers, strict=True):
        signature, name_length, padding = _ZIP_RECORD_HEADER.unpack(header)
        starts[key] = record.header_offset + len(header) + name_length + padding
        if signature != _ZIP_RECORD or starts[key] + record.file_size > following[record.header_offset]:
            raise ValueError(f"its record {record.filename!r} is out of place")
    return weights, starts


def _contents(archive: zipfile.ZipFile, record: zipfile.ZipInfo) -> bytes:
    if not record.CRC:
        del record.CRC  # torch can be told to write zeros instead of checksums.
    return archive.read(record)


def _read_stream(file: Storage, handle: Handle) -> _Located:
    """The format before torch 1.6: five pickles, then each storage as its length and its data."""
    stream = _Window(handle, file.size).as_file()
    if unpickle(stream) != _STREAM_MAGIC:
        raise Unusable("is a pickle, but not one that torch.save wrote")
    _version, system, root, keys = (unpickle(stream) for _ in range(4))
    if not isinstance(system, dict) or not isinstance(keys, list):
        raise ValueError("its pickle is malformed")
    if not system.get("little_endian"):
        raise Unusable("was saved on a big-endian machine")
    weights, blobs = find_weights(root), all_blobs(root)
    starts, position = {}, stream.tell()
    for key in keys:
        if not isinstance(key, str) or key not in blobs:
            raise ValueError("it lists a storage that no tensor uses")
        starts[key] = position + _STREAM_COUNT_BYTES
        position = starts[key] + blobs[key].nbytes
    if position > file.size:
        raise ValueError(f"it has {file.size:,} bytes, and its header calls for {position:,}")
    for name, tensor in weights.items():
        if tensor.blob.key not in starts or tensor.blob != blobs[tensor.blob.key]:
            raise ValueError(f"the data of {name!r} is missing or has the wrong size")
    used = list({tensor.blob: None for tensor in weights.values()})
    counts = _read_each(file, handle, [starts[b.key] - _STREAM_COUNT_BYTES for b in used], _STREAM_COUNT_BYTES)
    for blob, count in zip(used, counts, strict=True):
        if int.from_bytes(count, "little") * blob.dtype.itemsize != blob.nbytes:
            raise ValueError(f"its storage {blob.key!r} is out of place")
    return weights, starts


def _read_each(file: Storage, handle: Handle, offsets: Sequence[int], count: int) -> list[bytes]:
    if not all(0 <= offset <= file.size - count for offset in offsets):
        raise ValueError("it has a record outside the file")
    threads = 1 if isinstance(handle, LocalHandle) else _PARALLEL_READS
    return map_in_pool(lambda offset: read_bytes(handle, offset, count), offsets, threads)


class _Window:
    """A buffered file over a handle, which refuses to read more in all than a header may hold."""

    def __init__(self, handle: Handle, size: int) -> None:
        self._handle, self._size = handle, size
        self._position = self._chunk_start = self._fetched = 0
        self._chunk = b""

    def as_file(self) -> IO[bytes]:
        return cast(IO[bytes], self)

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if not 0 <= position <= self._size:
            raise ValueError("it has a record outside the file")
        self._position = position
        return position

    def read(self, count: int = -1) -> bytes:
        remaining = self._size - self._position
        count = remaining if count < 0 else min(count, remaining)
        skip = self._position - self._chunk_start
        if skip < 0 or skip + count > len(self._chunk):
            length = min(max(count, _CHUNK), remaining)
            self._fetched += length
            if self._fetched > limits.MAX_HEADER_BYTES:
                raise ValueError(f"its header is over the limit of {limits.MAX_HEADER_BYTES:,} bytes")
            self._chunk = read_bytes(self._handle, self._position, length)
            self._chunk_start, skip = self._position, 0
        self._position += count
        data = self._chunk[skip : skip + count]
        # zipfile reads its directory in one call, and then spends a kilobyte on each record.
        if count > limits.MAX_PICKLED_TENSORS and data.count(_ZIP_ENTRY) > limits.MAX_PICKLED_TENSORS:
            raise ValueError(f"it is over the limit of {limits.MAX_PICKLED_TENSORS:,} records")
        return data

    def readline(self) -> bytes:
        """Lines hold the names of classes, so they are short."""
        line = bytearray()
        while len(line) < 1024 and not line.endswith(b"\n") and (byte := self.read(1)):
            line += byte
        return bytes(line)
