"""The manifests that writers leave. docs/presharded-format.md describes them; every later release must read them."""

import hashlib
import json
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from weightlib.checkpoint import Folder
from weightlib.errors import CheckpointError

VERSION = 1


def _inside_folder(name: str) -> str:
    if any(part in ("", ".", "..") for part in name.split("/")) or any(c in name for c in "\\\0"):
        raise ValueError(f"{name!r} is not the name of a file inside the folder")
    return name


FileName = Annotated[str, AfterValidator(_inside_folder)]


class Record(BaseModel):
    """Unknown keys are passed over, so a later release can add what does not change the meaning."""

    model_config = ConfigDict(frozen=True, defer_build=True)


class FileRecord(Record):
    size: int = Field(ge=0)
    #: `None` only for sparse files, which were never written out.
    sha256: str | None = Field(pattern="^[0-9a-f]{64}$")
    seconds: float | None = None
    #: The state of the inputs that it was made from.
    inputs: str | None = None


class Job(Record):
    """What wrote a folder. Two runs with equal jobs write the same files."""

    tool: str
    source: dict[str, Any] = {}
    options: dict[str, Any] = {}

    @property
    def digest(self) -> str:
        return hashlib.sha256(json.dumps(self.model_dump(mode="json"), sort_keys=True).encode()).hexdigest()


class Manifest(Record):
    """The checksums of a folder's files."""

    format: Literal["weightlib"] = "weightlib"
    version: int = VERSION
    #: `None` if the files were written by something else, so no writer may replace them.
    job: Job | None = None
    files: dict[FileName, FileRecord]

    @classmethod
    def read(cls, folder: Folder, filename: str) -> Self | None:
        raw = folder.read_json(filename)
        return None if raw is None else cls.parse(raw, folder.path(filename))

    @classmethod
    def parse(cls, raw: dict[str, Any], name: str) -> Self:
        version = raw.get("version")
        if type(version) is not int or version < 1:
            raise CheckpointError(f"{name} is not a weightlib manifest: it has no version. Write it again")
        if version > VERSION:
            raise CheckpointError(
                f"{name} has format version {version}, and this weightlib reads up to version {VERSION}: "
                "upgrade weightlib"
            )
        try:
            return cls.model_validate(raw)
        except ValidationError as error:
            found = error.errors()[0]
            where = ".".join(map(str, found["loc"]))
            raise CheckpointError(f"{name} is damaged at {where}: {found['msg']}. Write it again") from None

    def to_bytes(self) -> bytes:
        # Not in pydantic's JSON mode, which spoils the name of a file that is not UTF-8.
        return (json.dumps(self.model_dump(), indent=1) + "\n").encode()
