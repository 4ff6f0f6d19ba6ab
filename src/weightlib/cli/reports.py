"""Calls the library for each subcommand, and words the result."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any, NamedTuple

from weightlib import tools
from weightlib.cli.arguments import Invocation
from weightlib.loading.entry_points import plan
from weightlib.options import LoadConfig
from weightlib.planner.rankfile import RANGES
from weightlib.tools.capacity import capacity
from weightlib.tools.listing import registrations


class Report(NamedTuple):
    data: Mapping[str, Any]
    lines: Sequence[str]
    passed: bool = True


def run(invocation: Invocation, quiet: bool) -> Report:
    name, arguments, settings, options = invocation
    keywords = settings.model_dump(exclude={"log"}) | options
    if quiet and "progress" in (*keywords, *settings.load_options):
        keywords["progress"] = False
    return _COMMANDS[name](*arguments, **keywords)


def _load(source: str, **options: Any) -> Report:
    started = time.perf_counter()
    planned = plan(source, **options)
    weights = planned.run()
    stats, share, config = replace(weights.stats, seconds=time.perf_counter() - started), planned.share, planned.config
    ranges = {name: [held.start, held.stop] for name, held in vars(share).items() if name in RANGES}
    formats = Counter(module.format for module in weights.quant.values())
    data = {
        "source": planned.checkpoint.name,
        "options": config.model_dump(mode="json", exclude={"lora"}),
        "tensors": len(weights),
        **asdict(stats),
        "share": {**ranges, "experts": dict(share.experts)},
        "quant": formats,
    }
    place = ", ".join(
        f"{kind} {getattr(config, f'{kind}_rank')} of {size}"
        for kind in ("pp", "tp", "hidden_tp", "ep")
        if (size := getattr(config, f"{kind}_size")) > 1
    )
    facts = {
        "source": data["source"],
        "rank": place or "the whole model",
        **{name.replace("_", " "): f"{start} to {stop - 1}" for name, (start, stop) in ranges.items() if start < stop},
        "experts": f"{len(next(iter(share.experts.values())))} a layer" if share.experts else None,
        "quant": _formats(formats),
        "tensors": f"{len(weights):,} on {config.device}, {config.layout} layout",
        "bytes read": _size(stats.bytes_read),
        "bytes kept": _size(stats.bytes_kept),
        "seconds": f"{stats.seconds:.3f}",
    }
    return Report(data, _facts(facts))


def _plan(source: str, device_memory: str | None, explain: str | None, **options: Any) -> Report:
    config = LoadConfig(**options)
    if explain is not None:
        text = plan(source, config).explain(explain)
        return Report({"explain": text}, text.split("\n"))
    found = capacity(source, config, device_memory)
    rows = [[*rank.ranks.values(), rank.tensors, _size(rank.nbytes)] for rank in found.ranks]
    facts = {"largest": _size(found.largest), "tp sizes that work": ", ".join(map(str, found.tp_sizes))}
    if found.device_memory is not None:
        verdict = "yes, with {} to spare" if found.fits else "no, it is {} too large"
        facts[f"fits in {device_memory}"] = verdict.format(_size(abs(found.device_memory - found.largest)))
    table = _table([*found.ranks[0].ranks, "tensors", "bytes"], rows)
    return Report(asdict(found), [found.source, *table, "", *_facts(facts)], found.fits is not False)


def _inspect(source: str, **keywords: Any) -> Report:
    found = tools.inspect(source, **keywords)
    stated = found.config.get("quantization_config", {}).get("quant_method")
    facts = {
        "source": found.source,
        "revision": found.revision,
        "kind": "pre-sharded; the figures are the first rank's" if found.options else found.kind,
        "options": _pairs(found.options or {}),
        "family": found.family or "unknown",
        **{key: value for key, value in found.config.items() if not isinstance(value, dict)},
        "architectures": ", ".join(found.config.get("architectures", ())) or None,
        "quant": _formats(found.quant) or stated,
        "parameters": None if found.parameters is None else f"{found.parameters:,}",
        "bytes": _size(found.nbytes),
    }
    dtypes = [[name, f"{n:,}", _size(found.bytes_by_dtype[name])] for name, n in found.elements_by_dtype.items()]
    rows = [[row.name, row.dtype, list(row.shape), f"{row.count:,}", _size(row.nbytes)] for row in found.tensors]
    lines = [
        *_facts(facts),
        *_table(["dtype", "elements", "bytes"], dtypes),
        *_table(["file", "bytes"], [[name, _size(size)] for name, size in found.files.items()]),
        *_table(["tensor", "dtype", "shape", "count", "bytes"], rows),
        *(["", "A load would be refused:", *_listed(found.problems)] if found.problems else []),
    ]
    return Report(asdict(found), lines)


def _verify(source: str, **keywords: Any) -> Report:
    found = tools.verify(source, **keywords)
    facts = {
        "source": found.source,
        "read": f"{found.tensors:,} tensors, {_size(found.nbytes)}, in {found.seconds:.2f} s",
        "checksums": f"{len(found.checksummed)} compared" if found.checksummed else "none on record",
        "manifest": found.manifest,
        "result": "ok" if found.ok else f"FAILED, problems: {len(found.problems)}",
    }
    return Report(asdict(found), [*_facts(facts), *_listed(found.problems)], found.ok)


def _shard(source: str, out: str, **keywords: Any) -> Report:
    done = tools.shard(source, out, **keywords)
    facts = {
        "output": f"{done.path} ({done.kind})",
        "files": f"{len(done.own_files)} of {len(done.files)} were this process's",
        "left out": f"{len(done.left_out):,} tensors, such as {done.left_out[0]}" if done.left_out else None,
        "state": "complete" if done.complete else "waiting for the other processes' files",
        "seconds": f"{done.seconds:.2f}",
    }
    return Report(asdict(done), _facts(facts))


def _synth(out: str, **keywords: Any) -> Report:
    done = tools.synth(out, **keywords)
    facts = {
        "output": done.path if done.written else "none: a dry run",
        "model": f"{done.model_type}, {done.dtype}",
        "parameters": f"{done.parameters:,}",
        "bytes": _size(done.nbytes),
        "tensors": f"{done.tensors:,}",
        "files": len(done.files),
    }
    return Report(asdict(done), _facts(facts))


def _publish(folder: str, repo: str, **keywords: Any) -> Report:
    done = tools.publish(folder, repo, **keywords)
    facts = asdict(done) | {"files": len(done.files), "removed": ", ".join(done.removed) or None}
    return Report(asdict(done), _facts(facts) if done.commit else [])


def _plugins(built_in: bool) -> Report:
    listed = [found for found in registrations() if built_in or found.package != "weightlib"]
    rows = [("kind", "package", "class", "selected by")]
    rows += [(r.kind, f"{r.package} {r.version or ''}", r.definition, ", ".join(r.names)) for r in listed]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return Report({"plugins": [found._asdict() for found in listed]}, lines if listed else ["no plugins are installed"])


_COMMANDS: dict[str, Callable[..., Report]] = {
    function.__name__.removeprefix("_"): function
    for function in (_load, _plan, _inspect, _verify, _shard, _synth, _publish, _plugins)
}


def _size(nbytes: int) -> str:
    power = min(max(nbytes.bit_length() - 1, 0) // 10, 4)
    return f"{nbytes / 1024**power:.2f} {' KMGT'[power]}iB" if power else f"{nbytes} B"


def _formats(counts: Mapping[str, int]) -> str | None:
    return ", ".join(f"{name} ({count:,} modules)" for name, count in counts.items()) or None


def _pairs(values: Mapping[str, Any]) -> str | None:
    defaults = {key: field.default for key, field in LoadConfig.model_fields.items()}
    return " ".join(f"{key}={value}" for key, value in values.items() if value != defaults.get(key)) or None


def _facts(facts: Mapping[str, object]) -> list[str]:
    known = {name: value for name, value in facts.items() if value is not None}
    width = max(map(len, known))
    return [f"{name:{width}}  {value}" for name, value in known.items()]


def _table(titles: Sequence[str], rows: Iterable[Sequence[object]]) -> Iterator[str]:
    cells = [titles, *([str(cell) for cell in row] for row in rows)]
    widths = [min(max(map(len, column)), 120) for column in zip(*cells, strict=True)]
    yield ""
    for first, *rest in cells:
        yield "  ".join([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])])


def _listed(problems: Sequence[str], most: int = 40) -> list[str]:
    more = [f"  ... and {len(problems) - most} more (see --json)"] if len(problems) > most else []
    return [*(f"  - {problem}" for problem in problems[:most]), *more]
