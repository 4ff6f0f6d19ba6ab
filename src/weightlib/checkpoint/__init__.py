"""Finds a checkpoint's files and reads their headers and config. It reads no tensor data."""

from weightlib.checkpoint.checkpoint import Checkpoint
from weightlib.checkpoint.config import ConfigSource, ModelConfig
from weightlib.checkpoint.discovery import Presharded
from weightlib.checkpoint.folder import Folder
from weightlib.checkpoint.jsonfile import decode_text, parse_json, read_json_file
from weightlib.checkpoint.opening import Source, open_adapter_files, open_checkpoint
from weightlib.checkpoint.sources import open_folder
from weightlib.checkpoint.storage import Handle, Storage, StoredTensor

__all__ = [
    "Checkpoint",
    "ConfigSource",
    "Folder",
    "Handle",
    "ModelConfig",
    "Presharded",
    "Source",
    "Storage",
    "StoredTensor",
    "decode_text",
    "open_adapter_files",
    "open_checkpoint",
    "open_folder",
    "parse_json",
    "read_json_file",
]
