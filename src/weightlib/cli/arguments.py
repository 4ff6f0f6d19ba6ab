"""Turns flags and a config file into a subcommand's settings: defaults, then the file, then flags."""

import argparse
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import reduce
from typing import Any, Literal, NamedTuple, NoReturn, get_args, get_origin

from pydantic import ValidationError
from pydantic.fields import FieldInfo

from weightlib import __version__
from weightlib.cli.commands import COMMANDS, MODEL_FLAGS, Command, Log
from weightlib.errors import ConfigError, Problems, did_you_mean
from weightlib.options import LoadConfig
from weightlib.output_layout import BUILT_IN_LAYOUTS
from weightlib.tools.settings import merged, parse_value, read_settings

_EXIT_CODES = "exit codes: 0 done; 1 a check failed; 2 bad input; 3 reading or writing failed; 130 interrupted"


class Invocation(NamedTuple):
    name: str
    arguments: list[str]
    settings: Command
    #: The fields of `LoadConfig` that were given. They are validated later, since that imports torch.
    options: dict[str, Any]


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message}. See `{self.prog} --help`")


def parse(argv: Sequence[str]) -> Invocation:
    parser, subparsers = _parser()
    if argv and not argv[0].startswith("-") and argv[0] not in COMMANDS:
        parser.error(f"unknown command {argv[0]!r}{did_you_mean(argv[0], COMMANDS)}")
    namespace, unknown = parser.parse_known_args(argv)
    flags = vars(namespace)
    name = flags.pop("command")
    if unknown:
        known = (flag for flag in subparsers[name]._option_string_actions if "_" not in flag)
        word = unknown[0].partition("=")[0]
        subparsers[name].error(f"unknown argument {word!r}{did_you_mean(word, known)}")
    command = COMMANDS[name]
    arguments = [flags.pop(argument) for argument in command.arguments]
    flags.pop("json", None)
    layers = [_from_file(path, name) for path in flags.pop("config", [])]
    assignments = [_assignment(text) for text in flags.pop("set", [])]
    for key in flags.keys() & {"model", "expert_placement", "pp_boundaries"}:
        is_bare_list = re.fullmatch(r"[\d, ]+", flags[key])
        flags[key] = parse_value(f"[{flags[key]}]" if is_bare_list else flags[key], _flag(key))
    layers += [_nested(key, value) for key, value in (*sorted(flags.items()), *assignments)]
    values: dict[str, Any] = {}
    for layer in layers:
        # Adapters are replaced as a whole: merging two mappings of them would apply both.
        values = merged(values, layer) | {key: layer[key] for key in layer.keys() & {"lora"}}
    _check_keys(values, _keys(command), "")
    if values.get("lora") is not None:
        values["lora"] = list(_adapters(values["lora"]))
    options = {key: values.pop(key) for key in command.load_options if key in values}
    return Invocation(name, arguments, _validated(command, values), options)


def _parser() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    description = "Load each rank's share of a model's weights, and work with checkpoints."
    parser = _Parser(prog="weightlib", description=description, epilog=_EXIT_CODES, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"weightlib {__version__}")
    choices = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    subparsers: dict[str, argparse.ArgumentParser] = {}
    for name, command in COMMANDS.items():
        sub = subparsers[name] = choices.add_parser(
            name,
            help=command.__doc__,
            description=command.__doc__,
            epilog=_EXIT_CODES,
            allow_abbrev=False,
            argument_default=argparse.SUPPRESS,
        )
        for argument, text in command.arguments.items():
            sub.add_argument(argument, metavar=argument.upper(), help=text)
        _add_flags(sub, {key: field for key, field in command.model_fields.items() if key != "log"})
        if command.load_options:
            fields = {key: LoadConfig.model_fields[key] for key in command.load_options}
            _add_flags(sub.add_argument_group("load options"), fields)
        if "model" in command.model_fields:
            group = sub.add_argument_group("model", "Short for --set model.KEY=VALUE")
            for key, kind in MODEL_FLAGS.items():
                group.add_argument(_flag(key), dest=f"model.{key}", type=kind, metavar=kind.__name__.upper())
        common = sub.add_argument_group("settings and output")
        common.add_argument("--config", action="append", metavar="FILE", help="Read settings from YAML or JSON")
        common.add_argument("--set", action="append", metavar="KEY=VALUE", help="Set a key, such as log.level=info")
        common.add_argument("--json", action="store_true", help="Print the result, or the error, as JSON")
        _add_flags(common, {f"log.{key}": field for key, field in Log.model_fields.items()})
    return parser, subparsers


def _add_flags(group: argparse._ActionsContainer, fields: Mapping[str, FieldInfo]) -> None:
    for key, field in fields.items():
        text = (field.description or "").replace("%", "%%")
        if field.default not in (None, False, {}, ()):
            text += f" (default: {'on' if field.default is True else field.default})"
        details: dict[str, Any] = {"metavar": key.rpartition(".")[2].rpartition("_")[2].upper()}
        if field.annotation is bool:
            details = {"action": argparse.BooleanOptionalAction}
        elif get_origin(field.annotation) is Literal:
            details["metavar"] = "|".join(get_args(field.annotation))
        elif key == "layout":
            details["metavar"] = "|".join(BUILT_IN_LAYOUTS)
        elif key == "ignore":
            details = {"action": "append", "metavar": "PATTERN"}
        elif key == "lora":
            details = {"action": "append", "metavar": "ADAPTER[:WEIGHT]"}
        group.add_argument(_flag(key), dest=key, help=text, **details)


def _flag(key: str) -> str:
    return "--" + re.sub("[_.]", "-", key)


def _adapters(given: object) -> Iterator[tuple[str, float]]:
    """`PATH`, `PATH:WEIGHT`, `[PATH, WEIGHT]` or `{PATH: WEIGHT}`, alone or in a list."""
    match given:
        case str():
            found = re.fullmatch(r"(.+):([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)", given)
            yield (found[1], float(found[2])) if found and not os.path.exists(given) else (given, 1.0)
        case dict():
            yield from (_weighted(*pair) for pair in given.items())
        case [str(adapter), int(weight) | float(weight)]:
            yield _weighted(adapter, weight)
        case list():
            yield from (pair for item in given for pair in _adapters(item))
        case _:
            raise ConfigError(f"lora: {given!r} is not an adapter. Write PATH, or PATH: WEIGHT")


def _weighted(adapter: object, weight: object) -> tuple[str, float]:
    try:
        return str(adapter), float(str(weight))
    except ValueError:
        raise ConfigError(f"lora: the weight of {adapter} is {weight!r}. Write PATH: WEIGHT, as in ./a: 0.5") from None


def _assignment(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not (key and equals):
        raise ConfigError(f"--set {text}: write KEY=VALUE, such as --set log.level=info")
    return key.strip(), parse_value(value, f"the value of --set {key}")


def _nested(key: str, value: object) -> dict[str, Any]:
    *parents, last = key.replace("-", "_").split(".")
    return reduce(lambda inner, parent: {parent: inner}, reversed(parents), {last: value})


def _keys(command: type[Command]) -> set[str]:
    return {*command.model_fields, *command.load_options}


def _from_file(path: str, name: str) -> dict[str, Any]:
    """One file may serve several commands: each takes the keys that it has, and then its own section."""
    values = _with_underscores(read_settings(path), path)
    _check_keys(values, [*COMMANDS, *(key for command in COMMANDS.values() for key in _keys(command))], path)
    sections = {}
    for other in values.keys() & COMMANDS.keys():
        if not isinstance(values[other] or {}, dict):
            raise ConfigError(f"{path}: {other} must hold that command's settings, as names with their values")
        sections[other] = _with_underscores(values[other] or {}, path)
        _check_keys(sections[other], _keys(COMMANDS[other]), f"{path}, under {other}")
    shared = {key: value for key, value in values.items() if key in _keys(COMMANDS[name])}
    return merged(shared, sections.get(name, {}))


def _with_underscores(values: Mapping[Any, Any], path: str) -> dict[str, Any]:
    """Keys may be spelt as the flags are."""
    renamed: dict[str, Any] = {}
    for key, value in values.items():
        if renamed.setdefault(str(key).replace("-", "_"), value) is not value:
            raise ConfigError(f"{path} gives {key} twice, in two spellings: keep one")
    return renamed


def _check_keys(values: Iterable[str], known: Iterable[str], where: str) -> None:
    known, problems, place = sorted(known), Problems(), f"{where}: " if where else ""
    for key in values:
        if key not in known:
            problems.add(ConfigError(f"{place}unknown key {key!r}{did_you_mean(key, known)}"))
    problems.raise_any()


def _validated(command: type[Command], values: Mapping[str, Any]) -> Command:
    try:
        return command(**{key: value for key, value in values.items() if value is not None})
    except ValidationError as error:
        problems = []
        for found in error.errors():
            key = ".".join(map(str, found["loc"]))
            if found["type"] == "extra_forbidden":
                hint = did_you_mean(key, (f"log.{name}" for name in Log.model_fields))
                problems.append(f"unknown key {key!r}{hint}")
            else:
                problems.append(f"{key}={found['input']!r}: {found['msg']}")
        raise ConfigError(*problems) from None
