"""Finds a checkpoint's files and reads their headers and config. It reads no tensor data."""

from weightlib.checkpoint.checkpoint import Checkpoint as Checkpoint
from weightlib.checkpoint.config import ConfigSource as ConfigSource
from weightlib.checkpoint.config import ModelConfig as ModelConfig
from weightlib.checkpoint.containers.container import Container
from weightlib.checkpoint.discovery import Presharded as Presharded
from weightlib.checkpoint.jsonfile import decode_text as decode_text
from weightlib.checkpoint.jsonfile import parse_json as parse_json
from weightlib.checkpoint.jsonfile import read_json_file as read_json_file
from weightlib.checkpoint.opening import Source
from weightlib.checkpoint.opening import open_adapter_files as open_adapter_files
from weightlib.checkpoint.opening import open_checkpoint as open_checkpoint
from weightlib.checkpoint.opening import open_source as open_source
from weightlib.checkpoint.places.folder import Folder
from weightlib.checkpoint.places.locating import open_folder as open_folder
from weightlib.lazy.storage import Handle, Storage, StoredTensor

# What a plugin that adds a source or a file format needs. The other names above are for weightlib's own use.
__all__ = ["Container", "Folder", "Handle", "Source", "Storage", "StoredTensor"]
