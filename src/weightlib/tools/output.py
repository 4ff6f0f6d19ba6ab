"""A folder that several processes write with no lock, and that is whole exactly when it has its manifest.

Files are written in a work folder, synced and renamed. Each then gets a receipt, by which a rerun skips it and
by which the last process to finish knows that it is the last.
"""

import hashlib
import json
import logging
import os
import shutil
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import chain
from pathlib import Path

import torch

from weightlib.checkpoint import read_json_file
from weightlib.checkpoint.containers.headers import read_header
from weightlib.checkpoint.discovery import CHECKSUMS, INCOMPLETE, SHARDS
from weightlib.checkpoint.places.local import LocalFile
from weightlib.errors import CheckpointError, ConfigError, WeightlibError
from weightlib.planner.manifest import FileRecord, Job, Manifest
from weightlib.tools.files import replacing, write_chunks, writing
from weightlib.tools.inputs import Inputs

WORK = ".weightlib-work"
_HARMLESS = {WORK, "lost+found", ".DS_Store"}

log = logging.getLogger(__name__)


class OutputFolder:
    def __init__(
        self, path: str | os.PathLike[str], job: Job, filenames: Sequence[str], inputs: Inputs | None = None
    ) -> None:
        if not isinstance(path, str | os.PathLike) or "://" in str(path) or not str(path):
            raise ConfigError("the output must be a local folder: write there, then copy or publish it")
        self.path = Path(os.path.expanduser(path))
        # As it will read back: JSON has no tuples, and only strings as keys.
        self._job = Job.model_validate(job.model_dump(mode="json"))
        self._digest = self._job.digest
        self._filenames = filenames
        self._inputs = inputs
        self._work = self.path / WORK

    def check_apart(self, sources: Iterable[str | os.PathLike[str]]) -> None:
        """Refuse the folder that holds any of these files. A URL's path counts, since it may lead to this disk."""
        paths = [Path(os.path.expanduser(os.fspath(source).rpartition("://")[2])) for source in sources]
        folders = {parent for path in paths if os.path.exists(path) for parent in (path.parent, path.resolve().parent)}
        if os.path.isdir(self.path) and any(folder.samefile(self.path) for folder in folders):
            raise ConfigError(f"{self.path} holds the source itself, which is never overwritten: choose another folder")

    def claim(self, overwrite: bool = False, alone: bool = True, own: Collection[str] = ()) -> None:
        """Take the folder, or refuse it. Unless `alone`, other processes may be doing the same job.

        In a complete folder, the files in `own` must be what the inputs give now.
        """
        with writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            present = set(os.listdir(self.path)) - _HARMLESS
            name, earlier = self._earlier()
            if earlier is None or earlier.job is None:
                if present:
                    raise ConfigError(
                        f"{self.path} holds files that weightlib did not write, such as {min(present)}: "
                        "choose a new or empty folder"
                    )
            elif earlier.job == self._job and (name == INCOMPLETE or self._intact(earlier)):
                if name == INCOMPLETE:
                    return
                if not (overwrite and alone):
                    self._check_current(earlier, own)
                    return
                self._clear(earlier, present)
            elif alone and (overwrite or earlier.job == self._job):
                if not overwrite:
                    self._check_not_edited(earlier, present)
                self._clear(earlier, present)
            else:
                raise ConfigError(
                    f"{self.path} holds the output of {_difference(earlier.job, self._job)}: "
                    "choose another folder, or pass overwrite (--overwrite) in a single process"
                )
            self._mark(self._filenames, self._job)

    def is_written(self, filename: str) -> bool:
        record = self._receipt(filename)
        return (record is not None and self._is_current(filename, record)) or self._is_finished()

    def write(self, filename: str, chunks: Iterable[bytes | torch.Tensor], hole: int = 0) -> None:
        """Write a file from its pieces, unless an earlier run did. `hole` adds zeros that take no space."""
        if self.is_written(filename):
            log.info("%s is already written", filename)
            return
        started = time.perf_counter()
        target = self.path / filename
        with writing(target):
            self._drop_partial(filename)
            (self._work / f"{filename}.receipt").unlink(missing_ok=True)
            with replacing(target, self._work) as file:
                digest = write_chunks(file, chunks)
                file.truncate(size := file.tell() + hole)
            seconds = round(time.perf_counter() - started, 3)
            stamp = self._inputs.stamp if self._inputs else None
            record = FileRecord(size=size, sha256=None if hole else digest, seconds=seconds, inputs=stamp)
            receipt = {"job": self._digest, "mtime": target.stat().st_mtime_ns, "file": record.model_dump()}
            with replacing(self._work / f"{filename}.receipt", self._work) as file:
                file.write(json.dumps(receipt).encode())
        log.info("wrote %s: %s bytes in %.2f s", filename, f"{size:,}", seconds)

    def finish(self, name: str, manifest: Callable[[dict[str, FileRecord]], Manifest] | None = None) -> bool:
        """Write the manifest if every file is there. Returns whether the folder is now complete."""
        receipts = {filename: self._receipt(filename) for filename in self._filenames}
        files = {filename: record for filename, record in receipts.items() if record is not None}
        with writing(self.path / name):
            are_current = (self._is_current(*file, trust_other_hosts=True) for file in files.items())
            if len(files) == len(receipts) and all(are_current) and not self._is_finished():
                contents = manifest(files) if manifest else Manifest(job=self._job, files=files)
                try:
                    with replacing(self.path / name, self._work) as file:
                        file.write(contents.to_bytes())
                except FileNotFoundError:
                    # Another process finished first, and took the work folder away.
                    if not self._is_finished():
                        raise
            if not self._is_finished():
                return False
            (self.path / INCOMPLETE).unlink(missing_ok=True)
            shutil.rmtree(self._work, ignore_errors=True)
        return True

    def _is_finished(self) -> bool:
        return any((self.path / name).exists() for name in (SHARDS, CHECKSUMS))

    def _is_current(self, filename: str, record: FileRecord, trust_other_hosts: bool = False) -> bool:
        return self._inputs is None or self._inputs.would_give(filename, record, trust_other_hosts)

    def _check_current(self, manifest: Manifest, own: Collection[str]) -> None:
        if self._inputs is None:
            return
        records = manifest.files
        left_over = sorted(records.keys() - set(self._filenames))
        suspects = [name for name in self._filenames if name in own or self._inputs.casts_doubt_on(records[name])]
        suspects.sort(key=lambda name: records[name].size)
        outdated = (name for name in suspects if not self._is_current(name, records[name]))
        if (stale := next(chain(left_over, outdated), None)) is not None:
            raise ConfigError(
                f"{self.path} holds the output of another version of the source, as its {stale} shows: "
                "choose another folder, or pass overwrite (--overwrite) in a single process"
            )

    def _earlier(self) -> tuple[str, Manifest | None]:
        # The manifests come twice, since another process may finish between two looks.
        for name in (SHARDS, CHECKSUMS, INCOMPLETE, SHARDS, CHECKSUMS):
            path = self.path / name
            try:
                return name, Manifest.parse(read_json_file(path), str(path))
            except WeightlibError:
                if path.exists() and name != INCOMPLETE:
                    return name, _read_manifest(path)
        return "", None

    def _intact(self, manifest: Manifest) -> bool:
        paths = {self.path / name: record for name, record in manifest.files.items()}
        is_whole = all(path.is_file() and path.stat().st_size == record.size for path, record in paths.items())
        return is_whole and manifest.files.keys() >= set(self._filenames)

    def _check_not_edited(self, manifest: Manifest, present: set[str]) -> None:
        """A repair may replace a file that is as it was written or is broken, but not someone's later work."""
        for name in sorted(present & manifest.files.keys()):
            record, path = manifest.files[name], self.path / name
            if path.stat().st_size == record.size and record.sha256 in (None, _sha256(path)):
                continue
            if not _is_broken(path):
                raise ConfigError(
                    f"{path} has changed since weightlib wrote it: choose another folder, "
                    "or pass overwrite (--overwrite) to lose the change"
                )

    def _mark(self, filenames: Iterable[str], job: Job | None) -> None:
        marker = Manifest(job=job, files=dict.fromkeys(filenames, FileRecord(size=0, sha256=None)))
        self._work.mkdir(exist_ok=True)
        try:
            with replacing(self.path / INCOMPLETE, self._work) as file:
                file.write(marker.to_bytes())
        except FileNotFoundError:
            if not self._is_finished():
                raise

    def _clear(self, earlier: Manifest, present: set[str]) -> None:
        """Remove what an earlier job wrote, and nothing else."""
        if others := (present - earlier.files.keys()) & set(self._filenames):
            raise ConfigError(f"{self.path / min(others)} was not written by weightlib: move it away first")
        shutil.rmtree(self._work, ignore_errors=True)
        self._mark(earlier.files, earlier.job)
        for name in (SHARDS, CHECKSUMS, *(present & earlier.files.keys())):
            (self.path / name).unlink(missing_ok=True)

    def _receipt(self, filename: str) -> FileRecord | None:
        try:
            receipt = json.loads((self._work / f"{filename}.receipt").read_bytes())
            record, found = FileRecord(**receipt["file"]), (self.path / filename).stat()
            expected = (receipt["job"], receipt["mtime"], record.size)
        except (OSError, ValueError, KeyError, TypeError):
            return None  # The file is simply written again.
        return record if expected == (self._digest, found.st_mtime_ns, found.st_size) else None

    def _drop_partial(self, filename: str) -> None:
        """Free the space that a killed writer left in use."""
        self._work.mkdir(exist_ok=True)
        for path in self._work.glob("*.partial"):
            if path.name.startswith(f".{filename}."):
                path.unlink(missing_ok=True)


def _read_manifest(path: Path) -> Manifest:
    try:
        return Manifest.parse(read_json_file(path), str(path))
    except CheckpointError as error:
        raise CheckpointError(
            f"{error.problems[0]}. Without it, nothing shows which files are weightlib's to replace: "
            f"remove {path.parent}, or choose another folder"
        ) from None


def _sha256(path: Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _is_broken(path: Path) -> bool:
    try:
        if path.suffix == ".safetensors":
            read_header(LocalFile(path), None)
    except CheckpointError:
        return True
    return False


def _difference(earlier: Job, job: Job) -> str:
    if earlier.tool != job.tool:
        return earlier.tool
    for key in sorted(earlier.options.keys() | job.options.keys()):
        if (value := earlier.options.get(key)) != job.options.get(key):
            return f"a run with {key}={value!r}, not {job.options.get(key)!r}"
    return "a run that has since been damaged" if earlier == job else "another source, or another version of it"
