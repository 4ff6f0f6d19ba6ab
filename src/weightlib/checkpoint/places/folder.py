"""The folder-like place that holds a checkpoint's files. Defining a subclass adds a kind of source."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Collection
from contextlib import closing
from functools import cached_property
from typing import Any, Self

from weightlib.checkpoint import limits
from weightlib.checkpoint.damage import within_memory
from weightlib.checkpoint.jsonfile import parse_json
from weightlib.errors import CheckpointError
from weightlib.lazy.storage import Handle, Storage, read_bytes
from weightlib.registry import Registered


class Denied(CheckpointError):
    """The server refused access. Buckets also answer so for an absent file, to those who may not list them."""


class Folder(Registered, ABC):
    """Named files: a local folder, a Hub repository at one commit, a prefix in a bucket.

    Private: `asked_revision`, `open_header`, `why_unknown`, `was_opened_at`, `documents`, `refetch_hint`.
    """

    #: Stands for the folder in messages, so it must hold no credentials.
    name: str
    #: The commit that all files come from, where there is such a thing.
    revision: str | None = None
    #: The branch or tag that `revision` was resolved from.
    asked_revision: str | None = None

    @classmethod
    def claims(cls, source: str) -> bool:
        """Whether `source` is this class's to open. Asked before the built-in kinds are tried."""
        return False

    @classmethod
    @abstractmethod
    def locate(cls, source: str, revision: str | None) -> tuple[Self, str | None]:
        """The folder that `source` names, and the file's name too if it names one file."""

    @abstractmethod
    def filenames(self) -> Collection[str]:
        """The names of the files directly in the folder."""

    @abstractmethod
    def file(self, filename: str) -> Storage:
        """The file as it is now. Raises `CheckpointError` if it is missing."""

    def has(self, filename: str) -> bool:
        """Override this if files can be in subfolders, or exist without being listed. It may raise `Denied`."""
        return filename in self.filenames()

    def open_header(self, file: Storage) -> Handle:
        """Open one of the folder's files to read its header, which comes before any `prepare`."""
        return file.open()

    def why_unknown(self, filename: str) -> str | None:
        """For a file that `has` denies although the source may hold it: why, and the remedy, to follow its name."""
        return None

    def refetch_hint(self, filename: str) -> str:
        """To follow the advice to download a damaged file again, where a plain download would keep the bad copy."""
        return ""

    def was_opened_at(self, revision: str) -> bool:
        # A ResolvedRevision of huggingface_hub equals its branch's name, but means one commit.
        return getattr(revision, "resolved", revision) in (self.revision, self.asked_revision)

    def sha256(self, filename: str) -> str | None:
        """The checksum that the source has on record for the file, in hexadecimal."""
        return None

    def path(self, filename: str) -> str:
        """Stands for a file in messages."""
        return f"{self.name.rstrip('/')}/{filename}"

    def read_json(self, filename: str) -> dict[str, Any] | None:
        """The object in a JSON file, or `None` if there is no such file."""
        if not self.has(filename):
            self.documents.pop(filename, None)
            return None
        file = self.file(filename)
        if file.size > limits.MAX_HEADER_BYTES:
            raise CheckpointError(
                f"{file.name} is over the limit of {limits.MAX_HEADER_BYTES:,} bytes for JSON. Replace it"
            )
        file.prepare()
        with closing(file.open()) as handle, within_memory(file.name):
            data = read_bytes(handle, 0, file.size)
            self.documents[filename] = hashlib.sha256(data).hexdigest()
            return parse_json(data, file.name)

    @cached_property
    def documents(self) -> dict[str, str]:
        """The SHA-256 of each JSON file, as it was last read. Any of them may have decided a plan."""
        return {}
