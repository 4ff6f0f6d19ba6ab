"""What a subclass's own methods mean for a load: a hook to run, or a stage that weightlib would skip."""

import inspect
from collections.abc import Iterator
from functools import cached_property, lru_cache, partial, partialmethod, singledispatchmethod
from types import CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

from weightlib.errors import DeclarationError
from weightlib.weights.module import Leaf, WeightModule

_POSTPROCESS, _GET_SPLIT_FUNC = "_postprocess", "_get_split_func"
#: The stages of a load in rtp-llm, which are planned here and so cannot be replaced, each with what to use instead.
_STAGES = {
    "_load_raw_tensor": "a process_fun, which may make a weight from no stored tensor",
    "_merge_lora": "lora=, which merges before any process_fun, or a subclass of LoraWeight",
    "_split": "split=, or a split_func (MMAtomicWeight calls it by keyword)",
    "_load_raw_lora": "lora_a_process_func and lora_b_process_func",
    "_split_lora": "lora_a_split_func and lora_b_split_func",
}
#: Where functions keep their code, and wrappers their function. On another class, such a name may mean anything.
_INNER: dict[str, tuple[type, ...]] = {
    "__code__": (FunctionType,),
    "__func__": (MethodType, classmethod, staticmethod),
    "fget": (property,),
    "func": (partial, partialmethod, cached_property, singledispatchmethod),
    "__wrapped__": (object,),
}


class _Overrides(NamedTuple):
    """The methods that a class expects weightlib to call. One that it uses itself is its own affair."""

    loads: bool
    has_postprocess: bool
    has_split_function: bool
    never_called: tuple[str, ...]


def find_hooks(
    weight: WeightModule, called: WeightModule | None, outer: tuple[WeightModule, ...] = ()
) -> dict[int, tuple[WeightModule, ...]]:
    """By the id of each single weight that has any: those in and around it with a `_postprocess`, outermost first.

    Raises for a method that would be skipped. All weights of a load are planned together, so that includes the
    `load` of any but the one `called`.
    """
    kind: type = type(weight)
    overrides = _overrides(kind)
    if any(overrides):
        _check_reached(weight, overrides, weight is called)
    if overrides.has_postprocess:
        outer += (weight,)
    found: dict[int, tuple[WeightModule, ...]] = {}
    for inner in weight._inner():
        found |= find_hooks(inner, called, outer)
    if isinstance(weight, Leaf) and (found or outer):
        return {id(weight): next(iter(found.values()), outer)}
    return found


def offers_split_function(weight: object) -> bool:
    kind: type = type(weight)
    return _overrides(kind).has_split_function


def _check_reached(weight: WeightModule, overrides: _Overrides, is_called: bool) -> None:
    kind = type(weight).__name__
    if overrides.loads and not is_called:
        raise DeclarationError(
            f"{kind} overrides load or load_lora, which is not called for {weight.name} as part of a "
            "group, a variant or a model. Load it by itself, or use a process_fun, a format or _postprocess"
        )
    for stage in overrides.never_called:
        if stage not in _declared_names(weight):
            raise DeclarationError(
                f"{kind} defines {stage}, which weightlib would never call for {weight.name}. "
                f"Use {_STAGES[stage]}; if it is a helper of your own, rename it"
            )
    if overrides.has_split_function and not hasattr(weight, "split_func"):
        raise DeclarationError(
            f"{kind} defines _get_split_func, but {weight.name} is a group or a variant, which has no split of its "
            "own. Give each AtomicWeight in it a split or a split_func"
        )


@lru_cache(maxsize=256)
def _overrides(kind: type) -> _Overrides:
    loads = any(getattr(kind, name) is not getattr(WeightModule, name) for name in ("load", "load_lora"))
    bases = (base for base in kind.__mro__ if base is not object and base.__module__.partition(".")[0] != "weightlib")
    members = [(name, set(_names_used_by(member))) for base in bases for name, member in vars(base).items()]
    known = {_GET_SPLIT_FUNC, _POSTPROCESS, *_STAGES}
    expected: set[str] = set()
    for name in {name for name, _ in members if name in known and callable(getattr(kind, name))}:
        users = {other for other, used in members if other != name and name in used}
        parameters = _parameters(getattr(kind, name))
        if name == _GET_SPLIT_FUNC and "load_config" not in parameters and _needs_arguments(kind, name):
            continue  # The hook takes none, so this is a helper.
        if name == _GET_SPLIT_FUNC or "load_config" in parameters:
            # Its constructor may pass a stage on as a split_func, and a `load` of its own may call any.
            if "__init__" not in users and not (loads and users - known):
                expected.add(name)
        elif not users and {"*", "**"} <= parameters:
            # That is what a decorator leaves of the right parameters. With any others, it is a helper.
            expected.add(name)
    never_called = tuple(sorted(expected & _STAGES.keys()))
    return _Overrides(loads, _POSTPROCESS in expected, _GET_SPLIT_FUNC in expected, never_called)


def _parameters(function: Any) -> set[str]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # A built-in function does not say.
        return set()
    return {"*" if p.kind is p.VAR_POSITIONAL else "**" if p.kind is p.VAR_KEYWORD else p.name for p in parameters}


def _needs_arguments(kind: type, method: str) -> bool:
    member = inspect.getattr_static(kind, method)
    gets_self = hasattr(type(member), "__get__") and not isinstance(member, classmethod | staticmethod | MethodType)
    try:
        inspect.signature(getattr(kind, method)).bind(*[None] * gets_self)
    except ValueError:  # A built-in function does not say.
        return False
    except TypeError:
        return True
    return False


def _declared_names(weight: WeightModule) -> set[str]:
    """What the functions in a weight's declarations are called, and the names that they use."""
    declarations = [leaf.declaration for leaf in weight.get_components()]
    infos = [info for one in declarations for form in (one.weights, *one.alternatives) for info in form]
    values = (value for holder in (*declarations, *infos) for value in vars(holder).values())
    return {name for value in values if callable(value) for name in _names_used_by(value)}


def _names_used_by(member: object) -> Iterator[str]:
    """The name of a function, however it is wrapped, and the attributes and globals in its code."""
    if isinstance(member, CodeType):
        yield from (member.co_name, *member.co_names)
        inner = [constant for constant in member.co_consts if isinstance(constant, CodeType)]
    else:
        inner = [getattr(member, key) for key, kinds in _INNER.items() if _has(member, key, kinds)]
    for each in inner:
        yield from _names_used_by(each)


def _has(member: object, attribute: str, kinds: tuple[type, ...]) -> bool:
    """Unlike `hasattr`, it is not led on for ever by an object that makes up any attribute."""
    may_have = issubclass(type(member), kinds) and not isinstance(member, type)
    return may_have and inspect.getattr_static(member, attribute, None) is not None
