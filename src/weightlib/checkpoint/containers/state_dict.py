"""Finds the weights in an unpickled PyTorch checkpoint, and works out where each one's bytes are."""

import math
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

import torch

from weightlib.checkpoint import limits
from weightlib.checkpoint.containers.safetensors_file import is_possible_shape
from weightlib.checkpoint.containers.unpickle import Call, Name, Reference, dtype_named

#: The keys under which trainers keep the model, beside the optimizer and their counters.
MODEL_KEYS = ("state_dict", "model", "model_state_dict", "model_state", "module")
#: The short ones count only as whole words, so that an `upscaler` is not passed over.
_TRAINING_KEY = re.compile(
    r"optimi[sz]er|scheduler|(?<![a-z])(optim|(grad)?scaler|rng|random|callback|loop|hyper_parameter)s?(?![a-z])"
)
#: Counters and scores, which a training loop may save as tensors.
_PROGRESS_KEY = re.compile(r"(\w+_)?(loss|epoch|step|iter|iteration|acc|accuracy|score)")
_MAX_WRAPPERS = 8
_STORAGE_DTYPES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "UntypedStorage": torch.uint8,
    "BoolStorage": torch.bool,
    "ComplexDoubleStorage": torch.complex128,
    "ComplexFloatStorage": torch.complex64,
}
_PLAIN_TYPES = (Name("torch.Tensor"), Name("torch.nn.parameter.Parameter"))
_REBUILDERS = ("torch._utils._rebuild_", "torch._tensor._rebuild_")


class Unusable(Exception):
    """The file is sound, but its weights are not a flat mapping of ordinary tensors."""


class Blob(NamedTuple):
    """One of the file's storages, which several tensors may share."""

    key: str
    dtype: torch.dtype
    nbytes: int


class PickledTensor(NamedTuple):
    blob: Blob
    dtype: torch.dtype
    shape: tuple[int, ...]
    #: In bytes, from the start of the blob.
    offset: int
    strides: tuple[int, ...] | None


def find_weights(root: Any) -> dict[str, PickledTensor]:
    """The model's tensors by name. Raises `Unusable`, or `ValueError` if the file is malformed."""
    weights, barren, entries = {}, set[int](), _unwrap(root)
    if len(entries) > limits.MAX_PICKLED_TENSORS:
        raise ValueError(f"it is over the limit of {limits.MAX_PICKLED_TENSORS:,} tensors")
    for name, value in entries.items():
        if isinstance(name, str) and name.endswith("_extra_state") and not _is_tensor(value):
            continue
        if isinstance(name, str) and _is_tensor(value):
            try:
                weights[name] = _tensor(name, value)
            except (TypeError, AttributeError, LookupError):
                raise ValueError(f"the record of {name!r} is malformed") from None
        elif _holds_arrays(value, barren):
            where = repr(name) if isinstance(name, str) else "a key that is not a string"
            raise Unusable(f"holds arrays or nested tensors under {where}")
    if not weights:
        raise Unusable("holds no tensors")
    return weights


def all_blobs(root: Any) -> dict[str, Blob]:
    """Every storage that the pickle refers to, the optimizer's too."""
    blobs = (_blob(item) for item in _walk(root, set()) if isinstance(item, Reference))
    return {blob.key: blob for blob in blobs}


def _unwrap(root: Any) -> dict[Any, Any]:
    for _ in range(_MAX_WRAPPERS):
        if not isinstance(root, dict):
            raise Unusable("does not hold a mapping of names to tensors")
        children = {key: value for key, value in root.items() if isinstance(key, str) and type(value) is dict}
        nested = [key for key in MODEL_KEYS if key in children and _holds_arrays(children[key], set())]
        if not nested and not any(_is_tensor(value) and not is_training_state(key) for key, value in root.items()):
            # Fabric lets the user choose the keys.
            barren = set[int]()
            others = (key for key in children if not _TRAINING_KEY.search(key.lower()))
            nested = list(islice((key for key in others if _holds_arrays(children[key], barren)), 8))
        if len(nested) > 1:
            raise Unusable(f"holds several sets of weights ({', '.join(map(repr, nested))})")
        if not nested:
            break
        root = root[nested[0]]
    return dict(root)


def is_training_state(key: object) -> bool:
    return isinstance(key, str) and bool(_TRAINING_KEY.search(key.lower()) or _PROGRESS_KEY.fullmatch(key))


def _is_tensor(value: Any) -> bool:
    return isinstance(value, Call) and value.function.startswith(_REBUILDERS)


def _holds_arrays(value: Any, barren: set[int]) -> bool:
    """`barren` has the containers known to hold none, so that shared ones are searched once."""
    for item in _walk(value, barren):
        if _is_tensor(item) or (isinstance(item, Call) and item.function.endswith(("_reconstruct", "_frombuffer"))):
            barren.clear()
            return True
    return False


def _walk(root: Any, seen: set[int]) -> Iterator[Call | Reference]:
    """Without recursion, since a pickle may nest without end or contain itself."""
    pending = [root]
    while pending:
        item = pending.pop()
        if not isinstance(item, dict | list | tuple | Call | Reference) or id(item) in seen:
            continue
        seen.add(id(item))
        if isinstance(item, Call | Reference):
            yield item
        if isinstance(item, Call):
            pending += [item.arguments, item.contents]
        elif not isinstance(item, Reference):
            pending += item.values() if isinstance(item, dict) else item


def _blob(reference: Reference) -> Blob:
    match reference.key:
        case ("storage", Name(kind), str(key), _, int(count), *rest) if count >= 0 and rest in ([], [None]):
            if (dtype := _STORAGE_DTYPES.get(kind.rpartition(".")[2])) is not None:
                return Blob(key, dtype, count * dtype.itemsize)
            raise Unusable(f"holds a {kind}, which is not an ordinary tensor's")
    raise ValueError("a reference to tensor data is malformed")


def _tensor(name: str, call: Call) -> PickledTensor:
    for _ in range(_MAX_WRAPPERS):
        kind = call.function.rpartition("._rebuild_")[2]
        if kind in ("parameter", "parameter_with_state"):
            call = call.arguments[0]
        elif kind.startswith("from_type") and call.arguments[1] in _PLAIN_TYPES:
            call = Call(call.arguments[0].path, call.arguments[2], [])
        else:
            break
    if kind not in ("tensor", "tensor_v2", "tensor_v3"):
        raise Unusable(f"holds {name!r} as a sparse, quantized, meta or subclassed tensor ({kind})")
    reference, offset, shape, strides = call.arguments[:4]
    blob = _blob(reference)
    dtype = dtype_named(call.arguments[6].path) if kind == "tensor_v3" else blob.dtype
    if any(call.arguments[7:8] if kind == "tensor_v3" else call.arguments[6:7]):
        raise Unusable(f"holds {name!r} as a conjugate or negative view")
    if dtype is None or str(dtype).startswith("torch.q") or len(shape) != len(strides) or len(shape) > 1000:
        raise TypeError
    if not all(type(n) is int and 0 <= n < 2**59 for n in (offset, *shape, *strides)) or not is_possible_shape(shape):
        raise TypeError
    if not math.prod(shape):
        return PickledTensor(blob, dtype, tuple(shape), 0, None)
    last = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if (last + 1) * dtype.itemsize > blob.nbytes:
        raise ValueError(f"{name!r} reaches past the end of its storage")
    row_major = all(size == 1 or strides[axis] == math.prod(shape[axis + 1 :]) for axis, size in enumerate(shape))
    return PickledTensor(blob, dtype, tuple(shape), offset * dtype.itemsize, None if row_major else tuple(strides))
