"""Reads a pickle as plain data. Nothing that it names is imported or called.

`torch.load(weights_only=True)` builds real tensors and tells no offsets, and the standard unpickler lets a
few bytes allocate gigabytes or overflow the stack. This one only records what the pickle asks for.
"""

import pickletools
import re
from dataclasses import dataclass
from typing import IO, Any

import torch

from weightlib.checkpoint import limits
from weightlib.collector import collector_paused

#: Torch's `weights_only` list, then the settings and counters that trainers save beside the weights.
_KNOWN_DATA = re.compile(
    r"""collections\.(OrderedDict|Counter|defaultdict|deque) | _codecs\.encode
    | torch\.(Size|device|\w*Tensor|(cuda\.|storage\.)?\w+Storage|cuda\.\w+Tensor|per_\w+)
    | torch\.(nn\.parameter\.Parameter|serialization\._get_layout|torch_version\.TorchVersion)
    | torch\.(_utils\._rebuild_\w+|_tensor\._rebuild_from_type(_v2)?)
    | torch\.distributed\.checkpoint\.(metadata\.\w+|filesystem\._StorageInfo)
    | (builtins|__builtin__)\.(bytearray|bytes|set|frozenset|complex|dict|list|tuple|int|long|float|slice|x?range)
    | argparse\.Namespace | types\.SimpleNamespace | typing\.Any | _io\.BytesIO
    | pathlib\.(_local\.)?\w*Path | datetime\.(date|datetime|timedelta|timezone)
    | numpy\.(dtype|ndarray|_?core\.(multiarray\.(scalar|_reconstruct)|numeric\._frombuffer))
    | omegaconf\.\w+\.(DictConfig|ListConfig|\w*Metadata|\w+Node)
    | (lightning|lightning_fabric|pytorch_lightning)\.[\w.]+\.AttributeDict""",
    re.VERBOSE,
)
_LITERALS = frozenset(
    """INT BININT BININT1 BININT2 LONG LONG1 LONG4 FLOAT BINFLOAT STRING BINSTRING SHORT_BINSTRING UNICODE
    BINUNICODE SHORT_BINUNICODE BINUNICODE8 BINBYTES SHORT_BINBYTES BINBYTES8 BYTEARRAY8 NONE""".split()  # noqa: SIM905
)


class HoldsCode(Exception):
    """The pickle names a function or class that is not known to be plain data."""


@dataclass(frozen=True, slots=True)
class Name:
    """A function, class or constant that the pickle would import."""

    path: str


@dataclass(eq=False, slots=True)
class Call:
    """A call that the pickle would make, and whatever it would then put in the result."""

    function: str
    arguments: tuple[Any, ...]
    contents: list[Any]


@dataclass(eq=False, frozen=True, slots=True)
class Reference:
    """Something stored outside the pickle, as torch stores tensor data."""

    key: Any


def unpickle(stream: IO[bytes], max_steps: int | None = None) -> Any:
    """The next pickle in `stream`. Raises `HoldsCode`, or `ValueError` if it is malformed."""
    try:
        with collector_paused():
            return _Machine().run(stream, max_steps or limits.MAX_PICKLE_STEPS)
    except (LookupError, TypeError, AttributeError, OverflowError, DeprecationWarning):
        raise ValueError("its pickle is malformed") from None


class _Machine:
    def __init__(self) -> None:
        self._stack: list[Any] = []
        self._outer_stacks: list[list[Any]] = []
        self._memo: dict[Any, Any] = {}
        self._steps = 0

    def run(self, stream: IO[bytes], max_steps: int) -> Any:
        for opcode, argument, _ in pickletools.genops(stream):
            self._steps += 1
            if self._steps > max_steps:
                raise ValueError(f"its pickle is over the limit of {max_steps:,} steps")
            if opcode.name in _LITERALS:
                self._stack.append(argument)
            else:
                self._step(opcode.name, argument)
        return self._stack.pop()

    def _step(self, opcode: str, argument: Any) -> None:
        stack = self._stack
        match opcode:
            case "BINPUT" | "LONG_BINPUT" | "PUT":
                self._memo[argument & 0xFFFFFFFF] = stack[-1]
            case "BINGET" | "LONG_BINGET" | "GET":
                stack.append(self._memo[argument])
            case "MEMOIZE":
                self._memo[len(self._memo)] = stack[-1]
            case "MARK":
                self._outer_stacks.append(stack)
                self._stack = []
            case "TUPLE" | "FROZENSET":
                self._stack = self._outer_stacks.pop()
                self._stack.append(tuple(stack))
            case "EMPTY_TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(self._pop(0 if opcode == "EMPTY_TUPLE" else int(opcode[-1]))))
            case "NEWTRUE" | "NEWFALSE":
                stack.append(opcode == "NEWTRUE")
            case "REDUCE" | "NEWOBJ":
                stack.append(self._call(*self._pop(2)))
            case "BINPERSID":
                stack.append(Reference(stack.pop()))
            case "EMPTY_DICT":
                stack.append({})
            case "EMPTY_LIST" | "EMPTY_SET":
                stack.append([])
            case "SETITEM" | "APPEND":
                items = self._pop(2 if opcode == "SETITEM" else 1)
                _put(stack[-1], items)
            case "SETITEMS" | "APPENDS" | "ADDITEMS":
                self._stack = self._outer_stacks.pop()
                _put(self._stack[-1], stack)
            case "BUILD":
                state = stack.pop()
                if isinstance(stack[-1], Call):  # On a state dict, it only sets `_metadata`.
                    stack[-1].contents.append(state)
            case "GLOBAL" | "INST":
                stack.append(_name(argument.replace(" ", ".")))
                if opcode == "INST":
                    raise HoldsCode(argument)
            case "STACK_GLOBAL":
                stack.append(_name(".".join(self._pop(2))))
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _:
                raise ValueError(f"its pickle uses {opcode}, which torch.save does not write for weights")

    def _pop(self, count: int) -> list[Any]:
        return [self._stack.pop() for _ in range(count)][::-1]

    def _call(self, function: Name, arguments: tuple[Any, ...]) -> Any:
        if not isinstance(arguments, tuple):
            raise TypeError
        if function.path == "collections.OrderedDict":
            result: dict[Any, Any] = {}
            for key, value in arguments[0] if arguments else ():  # Python 2 passed the items.
                self._steps += 1
                _put(result, [key, value])
            return result
        if function.path == "collections.defaultdict" or function.path.endswith(".AttributeDict"):
            return {}
        return Call(function.path, arguments, [])


def _put(container: Any, items: list[Any]) -> None:
    if isinstance(container, dict):
        for key, value in zip(items[::2], items[1::2], strict=True):
            # Hashing a crafted tuple can take for ever. A call is hashed by its identity.
            container[key if isinstance(key, str | Call) else object()] = value
    else:
        (container.contents if isinstance(container, Call) else container).extend(items)


def _name(path: str) -> Name:
    if len(path) > 200:
        raise HoldsCode(path[:200])
    if _KNOWN_DATA.fullmatch(path) or dtype_named(path) is not None or path in _declared_safe():
        return Name(path)
    raise HoldsCode(path)


def dtype_named(path: str) -> torch.dtype | None:
    value = vars(torch).get(path.removeprefix("torch.")) if path.startswith("torch.") else None
    return value if isinstance(value, torch.dtype) else None


def _declared_safe() -> set[str]:
    return {
        item[1] if isinstance(item, tuple) else f"{item.__module__}.{item.__qualname__}"
        for item in torch.serialization.get_safe_globals()
    }
