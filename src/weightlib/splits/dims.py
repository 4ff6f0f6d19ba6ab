"""Named dimensions, each with its strategy for being split.

A dimension is split once, and every tensor that has it follows. A strategy is a pure function of sizes and rank.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property

from weightlib.errors import DeclarationError, SplitError
from weightlib.splits.placement import Part, local_experts
from weightlib.splits.selection import Selection

_GROUPS = ("tp", "ffn_tp", "moe_tp", "hidden_tp", "vocab_tp", "ep", "dp")
_UNPACK = "; or get ordinary weights, with dequantize=True and no quantize"


@dataclass(frozen=True)
class Mesh:
    """A rank's place in each kind of parallelism, and the rules for padding.

    Public: `part`, `align`.
    """

    #: By the prefix of the options that set it: "tp", "ffn_tp", "moe_tp", "hidden_tp", "vocab_tp" or "ep".
    parts: Mapping[str, Part] = field(default_factory=dict)
    #: What each share of a dimension must be a multiple of, for quantized data to stay whole.
    alignment: Mapping["Dim", int] = field(default_factory=dict)
    pad: bool = False
    vocab_multiple: int = 1
    expert_placement: Sequence[Sequence[int]] | None = None

    @cached_property
    def _shares(self) -> dict["Dim", Selection]:
        return {}

    def share(self, dim: "Dim") -> Selection:
        """`dim.select(self)`, worked out once for all the tensors that have the dimension."""
        found = self._shares.get(dim)
        if found is None:
            found = self._shares[dim] = dim.select(self)
        return found

    def part(self, dim: "Dim") -> Part:
        """This rank's place in the parallelism that shards `dim`."""
        return self.parts.get(dim.over, Part())

    def align(self, dim: "Dim") -> int:
        """What shares of `dim` must be multiples of."""
        return self.alignment.get(dim, 1) if self.part(dim).size > 1 else 1


@dataclass(frozen=True)
class Dim:
    """A dimension that every rank holds whole. Subclasses override `select` to shard it.

    Private: `divides`.
    """

    #: `None` takes the size from the checkpoint.
    size: int | None = None
    _: KW_ONLY
    name: str = "dimension"
    over: str = ""

    def __post_init__(self) -> None:
        if self.over not in ("", *_GROUPS):
            raise DeclarationError(f"{self.name} is cut over={self.over!r}, which is not one of {', '.join(_GROUPS)}")
        if self.over and type(self).select is Dim.select:
            raise DeclarationError(f"a plain Dim is never cut: leave out over={self.over!r}, or use Even or Heads")

    @property
    def extent(self) -> int:
        """`size`, which must be known by now."""
        if self.size is None:
            raise SplitError(f"the {self.name} needs a size to be cut: give one in its declaration")
        return self.size

    def select(self, mesh: Mesh) -> Selection:
        """This rank's indices. Raises `SplitError` on every rank, or on none."""
        return Selection.span(0, self.extent)

    def _refuse(self, mesh: Mesh, reason: str, remedy: str = "", most: int = 256) -> SplitError:
        sizes = [size for size in range(1, min(self.extent, most) + 1) if self.divides(mesh, size)]
        return SplitError(
            f"{self.name} cannot be cut {mesh.part(self).size} ways ({self.over}_size): {reason}. "
            f"Sizes that suit it: {', '.join(map(str, sizes))}{remedy}"
        )

    def divides(self, mesh: Mesh, ways: int) -> bool:
        """Whether the dimension can be sharded `ways` ways."""
        return True


@dataclass(frozen=True)
class Even(Dim):
    """Equal consecutive shares. If `paddable`, zeros at its end do not change the model's output.

    Private: `divides`.
    """

    _: KW_ONLY
    over: str = "tp"
    paddable: bool = False

    def divides(self, mesh: Mesh, ways: int) -> bool:
        if ways == 1 or (mesh.pad and self.paddable):
            return True
        return self.extent % (ways * mesh.alignment.get(self, 1)) == 0

    def select(self, mesh: Mesh) -> Selection:
        part, align = mesh.part(self), mesh.align(self)
        if not self.divides(mesh, part.size):
            groups = f" of whole quantization groups of {align}" if align > 1 else ""
            remedy = "; or pass pad=True" * self.paddable + _UNPACK * (align > 1)
            raise self._refuse(mesh, f"{self.extent} does not divide into equal shares{groups}", remedy)
        if mesh.pad and self.paddable:
            # Even unsharded, gate and up fuse only in whole groups.
            align = mesh.alignment.get(self, 1)
        return _padded_share(self.extent, part, part.size * align)


@dataclass(frozen=True, init=False)
class Heads(Dim):
    """`count` heads of `width` elements, sharded by whole heads.

    With `replicate`, ranks that outnumber the heads share them, as key and value heads are shared.

    Private: `divides`, `heads`.
    """

    count: int = 1
    replicate: bool = False

    def __init__(
        self, count: int, width: int = 1, *, replicate: bool = False, name: str = "heads", over: str = "tp"
    ) -> None:
        super().__init__(count * width, name=name, over=over)
        object.__setattr__(self, "count", count)
        object.__setattr__(self, "replicate", replicate)

    @property
    def width(self) -> int:
        """The elements of one head."""
        return self.extent // self.count

    def divides(self, mesh: Mesh, ways: int) -> bool:
        if self.count % ways and not (self.replicate and ways % self.count == 0):
            return False
        share = max(self.count // ways, 1) * self.width
        return share == self.extent or share % mesh.alignment.get(self, 1) == 0

    def heads(self, mesh: Mesh) -> range:
        """The numbers of this rank's heads."""
        part, align = mesh.part(self), mesh.align(self)
        if not self.divides(mesh, part.size):
            groups = f" and whole quantization groups of {align}" if align > 1 else ""
            reason = f"{self.count} heads do not divide into equal shares of whole heads{groups}"
            shared = f", or a multiple of {self.count}" * (self.replicate and self.divides(mesh, self.count))
            raise self._refuse(mesh, reason, shared + _UNPACK * (align > 1), self.count)
        first = part.rank * self.count // part.size
        return range(first, first + max(self.count // part.size, 1))

    def select(self, mesh: Mesh) -> Selection:
        heads = self.heads(mesh)
        return Selection.span(heads.start * self.width, heads.stop * self.width)


@dataclass(frozen=True, init=False)
class BundledHeads(Heads):
    """KV heads that stay together where one quantization group spans several, so a rank may hold more than it uses.

    Values are bundled `like` their keys.
    """

    like: Heads | None = None

    def __init__(self, heads: Heads, like: Heads | None = None) -> None:
        super().__init__(heads.count, heads.width, replicate=True, name=heads.name, over=heads.over)
        object.__setattr__(self, "like", like)

    def divides(self, mesh: Mesh, ways: int) -> bool:
        bundles = self._bundles(mesh)
        return bundles.divides(Mesh(alignment={bundles: mesh.alignment.get(self, 1)}), ways)

    def heads(self, mesh: Mesh) -> range:
        bundles = self._bundles(mesh)
        held, each = bundles.heads(Mesh(mesh.parts, {bundles: mesh.align(self)})), self.count // bundles.count
        return range(held.start * each, held.stop * each)

    def _bundles(self, mesh: Mesh) -> Heads:
        keys = self.like or self
        each = math.gcd(math.lcm(keys.width, mesh.alignment.get(keys, 1)) // keys.width, self.count)
        return Heads(self.count // each, self.width * each, replicate=True, name=self.name, over=self.over)


@dataclass(frozen=True)
class Vocab(Dim):
    """A vocabulary, padded with zero rows until it divides."""

    _: KW_ONLY
    name: str = "vocabulary"
    over: str = "vocab_tp"

    def select(self, mesh: Mesh) -> Selection:
        part = mesh.part(self)
        return _padded_share(self.extent, part, math.lcm(mesh.vocab_multiple, part.size * mesh.align(self)))


@dataclass(frozen=True)
class Experts(Dim):
    """The leading axis of a stack of experts, placed evenly or as the server says."""

    _: KW_ONLY
    name: str = "experts"
    over: str = "ep"

    def select(self, mesh: Mesh) -> Selection:
        return Selection.of(local_experts(self.extent, mesh.part(self), mesh.expert_placement))


def _padded_share(size: int, part: Part, multiple: int) -> Selection:
    share = -(-size // multiple) * multiple // part.size
    real = Selection.span(part.rank * share, min((part.rank + 1) * share, size))
    return real + Selection.padding(share - len(real))
