"""What adapters put in place of the base's values: saved modules, trained biases and trained tokens."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from weightlib.errors import AdapterError
from weightlib.lazy.tensor import Lazy, Shape, concat
from weightlib.lora.keys import BASE, SAVED, TOKENS
from weightlib.lora.open_adapter import OpenAdapter
from weightlib.lora.targets import Target, find_targets, tied_target
from weightlib.splits import Run, Selection, Vocab
from weightlib.weights.contents import Packed, Plain, can_cast
from weightlib.weights.module import Leaf
from weightlib.weights.stored import StoredModule, all_equal

HEAD = "lm_head.weight"


def read_replaced(base: Leaf, stored: StoredModule, adapters: Sequence[OpenAdapter]) -> Plain | Packed:
    """The module that the adapters' factors are added to."""
    content = base.read(_before_resizing(stored, adapters))
    wholes: list[tuple[Target, Lazy]] = []
    blocks: list[tuple[Target, Lazy]] = []
    tokens: list[Target] = []
    for adapter in adapters:
        targets, tied = find_targets(adapter, stored, base.declaration), tied_target(adapter, stored)
        with adapter.reporting(target.entries for target in targets):
            replaced = replacements(targets, tied)
            if adapter.unsaved and not replaced:
                _check_not_lost(adapter, stored)
            for target, part in replaced:
                value = _replacement(target, part, content)
                (wholes if target.covers(content.shape) else blocks).append((target, value))
        own = [target for target in targets if TOKENS in target.entry.parts]
        follows = tied and TOKENS in tied.entry.parts and base.declaration.name == HEAD
        tokens += own or ([tied] if tied and follows else [])

    if len({target.adapter for target, _ in (*wholes, *blocks)}) > 1 and blocks:
        raise AdapterError(_conflict(stored, [*wholes, *blocks]))
    if wholes:
        value = all_equal([value for _, value in wholes], _conflict(stored, wholes), AdapterError)
        content = Plain(value, content.dtype if isinstance(content, Plain) else value.dtype)
    elif stored.shape and stored.shape[0] not in (None, content.shape[0]):
        resizing = next(adapter for adapter in adapters if adapter.resized_from)
        raise AdapterError(
            f"{resizing.name} resizes the vocabulary from {content.shape[0]} to {stored.shape[0]}, but has no values "
            f"for {stored.template}. Save the adapter with save_embedding_layers=True"
        )
    for target, value in blocks:
        plain = unpacked(content, target)
        content = plain._replace(values=target.pasted(plain.values, value))
    trained: set[int] = set()
    for target in tokens:
        plain = unpacked(content, target)
        content = plain._replace(values=_with_tokens(plain.values, target, trained))
    return content


def replacements(targets: Sequence[Target], tied: Target | None) -> list[tuple[Target, str]]:
    """The targets that are replaced, each with the part that replaces it, as in PEFT's own forward pass."""
    found = []
    shares_saved = tied is not None and tied.adapter.config.ensure_weight_tying
    # A tied weight may have no entry of its own.
    candidates: Sequence[Target | None] = targets or [None]
    for target in candidates:
        choices = [(target, SAVED), (tied if shares_saved else None, SAVED), (target, BASE), (tied, BASE)]
        held = [(choice, part) for choice, part in choices if choice and part in choice.entry.parts]
        for choice, part in held:
            choice.part(part)  # The frozen original under a saved copy is knowingly left out.
        found += held[:1]
    return found


def unpacked(content: Plain | Packed, target: Target) -> Plain:
    if isinstance(content, Plain):
        return content
    raise AdapterError(
        f"{target.adapter.name} cannot be merged into weights that stay packed as {content.format.name}: "
        "a small change would round away. Pass dequantize=True to get ordinary weights, pass quantize= to "
        "requantize after merging, or serve the adapter unmerged with load_lora"
    )


def _check_not_lost(adapter: OpenAdapter, stored: StoredModule) -> None:
    if lost := adapter.unsaved & adapter.config.saved_as(stored.template):
        raise AdapterError(
            f"{adapter.name} has no tensors for {min(lost)}, though its modules_to_save says that it was trained. "
            "Save the adapter again; or, to use the base's values, remove it from modules_to_save"
        )


def _before_resizing(stored: StoredModule, adapters: Sequence[OpenAdapter]) -> StoredModule:
    size = next((adapter.resized_from for adapter in adapters if adapter.resized_from), None)
    if size is None or not stored.axes or not isinstance(vocab := stored.axes[0], Vocab):
        return stored
    return replace(stored, axes=(replace(vocab, size=size), *stored.axes[1:]))


def _replacement(target: Target, part: str, content: Plain | Packed) -> Lazy:
    value = target.part(part)
    base_dtype = content.dtype if isinstance(content, Plain) else torch.float32
    if not can_cast(value.dtype, base_dtype):
        raise AdapterError(
            f"{target.entry.parts[part].name} in {target.adapter.name} is {value.dtype}, which cannot replace "
            f"{target.stored.label()}. Save the adapter with that module unquantized"
        )
    expected = target.entry_shape(_resized(target.stored, content.shape, value.shape))
    if target.transposed:
        expected = (*expected[:-2], *expected[:-3:-1])
    if value.shape != expected:
        raise target.misfit(part, expected[target.per_expert :])
    return target.in_block(value.transposed() if target.transposed else value)


def _resized(stored: StoredModule, shape: Shape, replacement: Shape) -> Shape:
    """The shape that a replacement must have. Only a vocabulary may differ from the base's."""
    if stored.axes and isinstance(stored.axes[0], Vocab):
        return (stored.axes[0].size or shape[0], *shape[1:])
    config = stored.names.checkpoint.config
    if stored.axes is None and config and shape[:1] == (config.vocab_size,) and replacement:
        return (replacement[0], *shape[1:])
    return shape


def _conflict(stored: StoredModule, replaced: Sequence[tuple[Target, Lazy]]) -> str:
    adapters = " and ".join(dict.fromkeys(target.adapter.name for target, _ in replaced))
    return f"{adapters} replace {stored.template} with different values, which cannot be combined. Merge one of them"


def _with_tokens(values: Lazy, target: Target, trained: set[int]) -> Lazy:
    """Despite their name, the trained rows replace the base's."""
    rows, size = target.part(TOKENS), values.shape[0]
    tokens = target.adapter.config.tokens_of(target.entry.module)
    if rows.shape != (expected := (len(tokens), *values.shape[1:])):
        raise target.misfit(TOKENS, expected)
    if max(tokens, default=0) >= size:
        raise AdapterError(
            f"{target.adapter.name} trains token {max(tokens)}, but {target.stored.template} has {size} rows. "
            "Save an adapter for a resized vocabulary with save_embedding_layers=True"
        )
    if shared := trained.intersection(tokens):
        raise AdapterError(
            f"{target.adapter.name} and an earlier adapter both train token {min(shared)} of "
            f"{target.stored.template}, which cannot be combined. Merge one of them"
        )
    trained.update(tokens)
    runs, start = [], 0
    for token, row in sorted({token: row for row, token in enumerate(tokens)}.items()):
        runs += [Run(start, token - start), Run(size + row, 1)]
        start = token + 1
    return concat([values, rows]).take(0, Selection.from_runs([*runs, Run(start, size - start)]))
