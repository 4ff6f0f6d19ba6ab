"""Joins the safetensors files that torch.distributed.checkpoint saves in Hugging Face's layout, one set for each rank.

They say where each chunk begins, but not how large the whole tensor is. So a missing last rank leaves no hole.
"""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from weightlib.checkpoint.checkpoint import Checkpoint
from weightlib.checkpoint.jsonfile import parse_json
from weightlib.errors import CheckpointError, Problems
from weightlib.lazy.storage import Storage, StoredTensor
from weightlib.lazy.tiling import Chunk, from_chunks

_RANK_FILE = re.compile(r"shard-(\d+)-model-\d+-of-\d+\.safetensors")
_EMBEDDING = re.compile(r"(^|\.)(embed_tokens|tok_embeddings|word_embeddings|wte|embed_in)\.weight$")


def chunks_in(file: Storage, tensors: Mapping[str, StoredTensor], metadata: Mapping[str, str]) -> list[Chunk]:
    """The file's tensors that are chunks of larger ones, or may be."""
    if "DCP_SHARDING_INFO" not in metadata:
        return []
    chunks = []
    for name, entry in parse_json(metadata["DCP_SHARDING_INFO"].encode(), f"DCP_SHARDING_INFO in {file.name}").items():
        # A tool that edits a file may keep its metadata.
        if (tensor := tensors.get(name)) is None:
            continue
        corner = entry.get("saved_offsets") if isinstance(entry, dict) else None
        is_valid = isinstance(corner, list) and all(type(at) is int for at in corner)
        if corner is None or not is_valid or (any(corner) and len(corner) != len(tensor.shape)):
            raise CheckpointError(f"{file.name} has a malformed DCP_SHARDING_INFO for {name!r}. Save it again")
        chunks.append((tuple(corner) if any(corner) else (0,) * len(tensor.shape), tensor))
    return chunks


def with_chunks_joined(checkpoint: Checkpoint, chunks: Sequence[Chunk]) -> Checkpoint:
    by_name = defaultdict(list)
    for corner, chunk in chunks:
        by_name[chunk.name].append((corner, chunk))
    joined, problems = {}, Problems()
    for name, found in by_name.items():
        if any(any(corner) for corner, _ in found):
            # An empty chunk may begin anywhere.
            found = [(corner, chunk) for corner, chunk in found if chunk.nbytes] or found
            ends = ([at + size for at, size in zip(corner, chunk.shape, strict=True)] for corner, chunk in found)
            with problems.collect():
                joined[name] = from_chunks(name, tuple(map(max, zip(*ends, strict=False))), found, checkpoint.name)
    problems.raise_any()
    return replace(checkpoint, tensors=checkpoint.tensors | joined) if joined else checkpoint


def check_every_rank_is_there(checkpoint: Checkpoint) -> None:
    ranks = {match[1] for name in checkpoint.filenames if (match := _RANK_FILE.fullmatch(name))}
    if not ranks or checkpoint.folder is None:
        return
    subject = f"{checkpoint.name} holds only some ranks' part of a distributed checkpoint"
    beside = {match[1] for name in checkpoint.folder.filenames() if (match := _RANK_FILE.fullmatch(name))}
    if beside - ranks:
        raise CheckpointError(f"{subject}. Pass its folder, {checkpoint.folder.name}")
    config = checkpoint.config
    embeddings = [tensor for name, tensor in checkpoint.items() if _EMBEDDING.search(name)]
    if config and config.vocab_size and embeddings:
        if not any(tensor.shape[:1] >= (config.vocab_size,) for tensor in embeddings):
            raise CheckpointError(
                f"{subject}: {embeddings[0].name} is {list(embeddings[0].shape)}, but the config has vocab_size="
                f"{config.vocab_size}. Put every rank's shard-* files in the folder"
            )
    elif len(ranks) == 1:
        raise CheckpointError(
            f"{checkpoint.name} holds one rank's part of a distributed checkpoint, and nothing shows that it is the "
            "whole. Put every rank's shard-* files in the folder. If one process saved it, drop the 'shard-00001-' "
            "from their names"
        )
