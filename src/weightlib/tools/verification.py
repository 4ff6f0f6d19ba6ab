"""Finds what a load cannot: bad values, a zero-filled tail, a changed byte."""

import os
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from weightlib.checkpoint import Folder, Source, Storage, StoredTensor, open_folder, read_json_file
from weightlib.checkpoint.containers.headers import read_header
from weightlib.checkpoint.discovery import CHECKSUMS
from weightlib.checkpoint.places.local import LocalFolder
from weightlib.errors import CheckpointError, ConfigError, Problems, WeightlibError, at_resource_limits
from weightlib.options import LoadConfig
from weightlib.planner.manifest import FileRecord, Manifest
from weightlib.planner.presharded import read_manifest
from weightlib.planner.resolving import plan_of, resolve
from weightlib.runtime.executor import Executor
from weightlib.tools.any_folder import Opened, open_any, stored_pieces
from weightlib.tools.files import replacing, writing
from weightlib.tools.scans import ArchiveScan, Checksum, TensorScan
from weightlib.weights.names import any_of

_REMEDY = "Download or write it again"
_SETTINGS = ("config.json", "params.json", "adapter_config.json")


@dataclass(frozen=True)
class Verified:
    """What `verify` found, and how many tensors and bytes it read."""

    source: str
    #: True if `problems` is empty.
    ok: bool
    problems: tuple[str, ...]
    tensors: int
    nbytes: int
    #: The files whose SHA-256 was compared with a recorded one.
    checksummed: tuple[str, ...]
    #: The manifest that was written, if any.
    manifest: str | None
    seconds: float


@at_resource_limits()
def verify(
    source: Source,
    *,
    revision: str | None = None,
    max_abs: float | None = None,
    zero_tails: bool = True,
    manifest: str | os.PathLike[str] | None = None,
    write_manifest: bool = False,
    progress: bool = True,
    family: str | type | None = None,
    ignore: str | Sequence[str] = (),
) -> Verified:
    """Read all of a checkpoint and report its faults. Only a source that cannot be found raises an error.

    `manifest` is where the checksums are kept, if not in the source's folder. `write_manifest` records them
    there, provided that nothing is wrong. `family` and `ignore` are as in a load.
    """
    started = time.perf_counter()
    if max_abs is not None and not (isinstance(max_abs, int | float) and max_abs > 0):
        raise ConfigError(f"max_abs={max_abs!r}: give a positive number")
    load, problems = LoadConfig(family=family, ignore=ignore), Problems()
    opened, name, is_whole_folder = _open(source, revision, problems)
    folder, checkpoint = opened.folder, opened.checkpoint
    target = _manifest_path(opened, manifest) if write_manifest else None
    if manifest is not None and folder is None:
        raise ConfigError("tensors in memory have no files to compare with a manifest: leave it out")

    recorded: Manifest | None = None
    if manifest is not None and not (write_manifest and not os.path.exists(os.path.expanduser(manifest))):
        recorded = Manifest.parse(read_json_file(manifest, ConfigError), os.fspath(manifest))
    elif manifest is None and folder is not None:
        with problems.collect():
            recorded = read_manifest(folder) if opened.kind == "pre-sharded" else Manifest.read(folder, CHECKSUMS)
    weights = dict(zip(checkpoint.filenames, checkpoint.files, strict=True)) if checkpoint is not None else {}
    records = {n: r for n, r in recorded.files.items() if is_whole_folder or n in weights} if recorded else {}
    if recorded is not None and not write_manifest:
        for filename in sorted(weights.keys() - records.keys()):
            problems.add(CheckpointError(f"{weights[filename].name} is not in the manifest: write a new one"))

    files = dict(weights)
    if folder is not None:
        extras = [n for n in folder.filenames() if n in _SETTINGS or n.endswith(".index.json")]
        for filename in sorted({*records, *(extras if write_manifest else ())} - files.keys()):
            with problems.collect():
                files[filename] = folder.file(filename)
    expected = {filename: dict(_on_record(folder, records, filename)) for filename in files}
    sums = {filename: Checksum(file) for filename, file in files.items() if expected[filename] or write_manifest}
    is_ignored = any_of(load.ignore)
    scans = [TensorScan(tensor) for tensor in _tensors(opened, files, problems) if not is_ignored(tensor.name)]
    archives = []
    for file in weights.values():
        with problems.collect():
            archives.append(ArchiveScan(file))

    executor = Executor(progress=progress)
    if opened.kind == "model" and checkpoint is not None:
        with problems.collect():
            executor.tensors(plan_of(resolve(checkpoint, load), load).checks, torch.device("cpu"))
    compared: list[str] = []
    with problems.collect():
        executor.run([*sums.values(), *(t for a in archives for t in a.tasks), *(t for s in scans for t in s.tasks)])
        for archive in archives:
            for fault in archive.faults():
                problems.add(CheckpointError(f"{archive.file.name} {fault}. {_REMEDY}"))
        for filename, found in sums.items():
            if expected[filename]:
                compared.append(filename)
            _compare(files[filename], found.digest.hexdigest(), expected[filename], problems)
        for scan in scans:
            place = f" in {scan.tensor.storage.name}" if isinstance(scan.tensor.storage, Storage) else ""
            # A rank's share is padded with zeros, and always has a checksum.
            for fault in scan.faults(max_abs, zero_tails and opened.kind != "pre-sharded"):
                problems.add(CheckpointError(f"{scan.tensor.name}{place} {fault}. {_REMEDY}"))

    faults = _listed(problems)
    if target is not None and not faults:
        new = {n: FileRecord(size=files[n].size, sha256=found.digest.hexdigest()) for n, found in sums.items()}
        _write(target, recorded, new)
    nbytes = sum(scan.tensor.nbytes for scan in scans)
    written = str(target) if target is not None and not faults else None
    seconds = time.perf_counter() - started
    return Verified(name, not faults, faults, len(scans), nbytes, tuple(compared), written, seconds)


def _open(source: Source, revision: str | None, problems: Problems) -> tuple[Opened, str, bool]:
    """What could be opened, its name, and whether the source is a folder rather than one file in it."""
    try:
        opened = open_any(source, revision)
    except WeightlibError as error:
        if not isinstance(source, str | os.PathLike):
            raise
        folder, filename = open_folder(source, revision)
        problems.add(error)
        return Opened("damaged", None, folder), folder.path(filename) if filename else folder.name, not filename
    name = opened.checkpoint.name if opened.checkpoint is not None else opened.folder and opened.folder.name
    return opened, str(name), opened.folder is not None and name == opened.folder.name


def _manifest_path(opened: Opened, manifest: str | os.PathLike[str] | None) -> Path:
    if opened.kind == "pre-sharded":
        raise ConfigError("a pre-sharded folder already has its checksums: leave write_manifest out")
    if manifest is not None:
        return Path(os.path.expanduser(manifest))
    if not isinstance(opened.folder, LocalFolder):
        raise ConfigError("the source is not a local folder, so say where to write with manifest (--manifest)")
    return Path(opened.folder.path(CHECKSUMS))


def _on_record(folder: Folder | None, records: Mapping[str, FileRecord], filename: str) -> Iterator[tuple[str, str]]:
    if filename in records and (digest := records[filename].sha256):
        yield "the manifest", digest
    if folder is not None and (digest := folder.sha256(filename)):
        yield "its source", digest


def _tensors(opened: Opened, files: Mapping[str, Storage], problems: Problems) -> Iterator[StoredTensor]:
    if opened.checkpoint is not None:
        yield from stored_pieces(opened.checkpoint)
    elif opened.kind == "pre-sharded":
        for filename, file in files.items():
            if filename.endswith(".safetensors"):
                with problems.collect():
                    yield from read_header(file, opened.folder).values()


def _compare(file: Storage, found: str, expected: Mapping[str, str], problems: Problems) -> None:
    for keeper, digest in expected.items():
        if digest != found:
            problems.add(
                CheckpointError(
                    f"{file.name} fails its checksum: its SHA-256 is {found}, but {keeper} records {digest}. {_REMEDY}"
                )
            )


def _write(path: Path, recorded: Manifest | None, files: dict[str, FileRecord]) -> None:
    known = recorded.files if recorded else {}
    if new := {name: record for name, record in files.items() if not (name in known and known[name].sha256)}:
        with writing(path), replacing(path, path.parent) as file:
            file.write(Manifest(files=known | new).to_bytes())


def _listed(problems: Problems) -> tuple[str, ...]:
    try:
        problems.raise_any()
    except WeightlibError as error:
        return error.problems
    return ()
