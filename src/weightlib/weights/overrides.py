"""What a subclass's own methods mean for a load: a hook to run, or a stage that weightlib would skip."""

import inspect
from collections.abc import Iterator, Sequence
from functools import lru_cache
from types import CodeType, FunctionType

from weightlib.errors import DeclarationError
from weightlib.weights.module import Leaf, WeightModule

_POSTPROCESS = "_postprocess"
#: The stages of a load in rtp-llm, which are planned here and so cannot be replaced, each with what to use instead.
_STAGES = {
    "_load_raw_tensor": "a process_fun, which may make a weight from no stored tensor",
    "_merge_lora": "lora=, which merges before any process_fun, or a subclass of LoraWeight",
    "_split": "split=, or a split_func (MMAtomicWeight calls it by keyword)",
    "_load_raw_lora": "lora_a_process_func and lora_b_process_func",
    "_split_lora": "lora_a_split_func and lora_b_split_func",
}


def find_hooks(
    weight: WeightModule, called: WeightModule | None, outer: tuple[WeightModule, ...] = ()
) -> dict[int, tuple[WeightModule, ...]]:
    """By the id of each single weight that has any: those in and around it with a `_postprocess`, outermost first.

    Raises for a method that would be skipped. All weights of a load are planned together, so that includes the
    `load` of any but the one `called`.
    """
    kind: type = type(weight)
    overridden = _overridden(kind)
    if overridden:
        _check_reached(weight, overridden, weight is called)
        outer += (weight,) * (_POSTPROCESS in overridden)
    found: dict[int, tuple[WeightModule, ...]] = {}
    for inner in weight._inner():
        found |= find_hooks(inner, called, outer)
    if isinstance(weight, Leaf) and (found or outer):
        return {id(weight): next(iter(found.values()), outer)}
    return found


def _check_reached(weight: WeightModule, overridden: frozenset[str], is_called: bool) -> None:
    kind = type(weight).__name__
    if not is_called and overridden & {"load", "load_lora"}:
        raise DeclarationError(
            f"{kind} overrides load or load_lora, which is not called for {weight.name} as part of a "
            "group, a variant or a model. Load it by itself, or use a process_fun, a format or _postprocess"
        )
    for stage in overridden & _STAGES.keys():
        raise DeclarationError(
            f"{kind} defines {stage}, which weightlib would never call for {weight.name}. Use {_STAGES[stage]}"
        )
    if "_get_split_func" in overridden and not hasattr(weight, "split_func"):
        raise DeclarationError(
            f"{kind} defines _get_split_func, but {weight.name} is a group or a variant, which has no split of its "
            "own. Give each AtomicWeight in it a split or a split_func"
        )


@lru_cache(maxsize=256)
def _overridden(kind: type) -> frozenset[str]:
    """The methods of these names that `kind` expects weightlib to call. One that it uses itself is its own affair."""
    found = {name for name in ("load", "load_lora") if getattr(kind, name) is not getattr(WeightModule, name)}
    own = [base for base in kind.__mro__ if base.__module__.partition(".")[0] != "weightlib"]
    members = (pair for base in own for pair in vars(base).items())
    functions = ((name, m.__func__ if isinstance(m, classmethod | staticmethod) else m) for name, m in members)
    methods = [(name, inspect.unwrap(m)) for name, m in functions if isinstance(m, FunctionType)]
    stages = {_POSTPROCESS, "_get_split_func", *_STAGES}
    # Its constructor may pass a stage on as a split_func, and a `load` of its own may call any.
    callers = (method for name, method in methods if name == "__init__" or (found and name not in stages))
    used = {name for method in callers for name in _names_in(method.__code__)}
    for name, method in methods:
        is_stage = name in stages and name not in used
        if is_stage and (name == "_get_split_func" or _takes_load_config(method, name, methods)):
            found.add(name)
    return frozenset(found)


def _takes_load_config(method: FunctionType, name: str, methods: Sequence[tuple[str, FunctionType]]) -> bool:
    """`*args, **kwargs` counts too, as a decorator leaves it, unless it is a helper that another method calls."""
    parameters = inspect.signature(method).parameters
    kinds = {parameter.kind for parameter in parameters.values()}
    if kinds >= {inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD} and "load_config" not in parameters:
        return not any(name in _names_in(other.__code__) for own, other in methods if own != name)
    return "load_config" in parameters


def offers_split_function(weight: object) -> bool:
    kind: type = type(weight)
    return "_get_split_func" in _overridden(kind)


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
