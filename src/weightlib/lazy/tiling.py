"""Makes one tensor of blocks that were saved, or are held, apart."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple, TypeAlias

from weightlib.errors import CheckpointError
from weightlib.lazy.storage import StoredTensor
from weightlib.lazy.tensor import Lazy, Patch, Shape, covering, patchwork

#: A part of a tensor, with its corner in the whole.
Chunk: TypeAlias = tuple[Shape, StoredTensor]


class Block(NamedTuple):
    """A box within a tensor."""

    corner: Shape
    sizes: Shape

    def lies_in(self, shape: Shape) -> bool:
        if not len(self.corner) == len(self.sizes) == len(shape):
            return False
        return all(0 <= at <= at + size <= whole for at, size, whole in zip(*self, shape, strict=True))

    def __str__(self) -> str:
        return f"[{', '.join(f'{at}:{at + size}' for at, size in zip(*self, strict=False))}]"


class Cell(NamedTuple):
    """A block that lies wholly inside the numbered blocks, and outside all others."""

    block: Block
    holders: tuple[int, ...]


@lru_cache(maxsize=256)  # Every layer asks the same.
def cells(shape: Shape, blocks: tuple[Block, ...]) -> Sequence[Cell]:
    """Divide a tensor at the edges of `blocks`, which lie in it. A cell with no holder is a hole."""
    holders = [n for n, block in enumerate(blocks) if 0 not in block.sizes]
    return [] if 0 in shape else list(_divided(shape, blocks, holders, Block((), ())))


def _divided(shape: Shape, blocks: Sequence[Block], holders: list[int], slab: Block) -> Iterator[Cell]:
    axis = len(slab.corner)
    if axis == len(shape):
        yield Cell(slab, tuple(holders))
        return
    spans = [(blocks[n].corner[axis], blocks[n].corner[axis] + blocks[n].sizes[axis]) for n in holders]
    edges = sorted({0, shape[axis], *(edge for span in spans for edge in span)})
    inside: list[list[int]] = [[] for _ in edges[1:]]
    for n, (start, stop) in zip(holders, spans, strict=True):
        for found in inside[bisect_left(edges, start) : bisect_left(edges, stop)]:
            found.append(n)
    for start, stop, found in zip(edges, edges[1:], inside, strict=False):
        yield from _divided(shape, blocks, found, Block((*slab.corner, start), (*slab.sizes, stop - start)))


def from_chunks(name: str, shape: Shape, chunks: Sequence[Chunk], source: str) -> StoredTensor:
    """The tensor that `chunks` make up, each at its corner. They must hold every element exactly once."""
    remedy = "Put every file of one save in the folder, and no others"
    blocks = tuple(Block(corner, chunk.shape) for corner, chunk in chunks)
    dtype = chunks[0][1].dtype
    if not all(block.lies_in(shape) for block in blocks) or any(chunk.dtype != dtype for _, chunk in chunks):
        raise CheckpointError(f"the chunks of {name} in {source} do not belong to one tensor. {remedy}")
    for block, holders in cells(shape, blocks):
        if len(holders) != 1:
            fault = "is stored more than once in" if holders else "is missing from"
            raise CheckpointError(f"{name}{block} {fault} {source}, which is a distributed checkpoint. {remedy}")
    chunks = [(corner, chunk._replace(name=name)) for corner, chunk in chunks if chunk.nbytes]
    if len(chunks) == 1:
        return chunks[0][1]
    patches = (Patch(chunk, *covering(chunk.shape)[:2], corner) for corner, chunk in chunks)
    return patchwork(name, Lazy(shape, dtype, tuple(patches)))
