"""Hub repositories, through huggingface_hub's cache."""

from typing import Self

from huggingface_hub import snapshot_download

from weightlib.checkpoint.local import LocalFolder


class HubFolder(LocalFolder):
    @classmethod
    def locate(cls, source: str, revision: str | None) -> tuple[Self, str | None]:
        patterns = ["config.json", "adapter_config.json", "*model*.safetensors*"]
        return cls(snapshot_download(source, revision=revision, allow_patterns=patterns)), None
