"""The table of supported models in the docs, and the counts in the README."""

import re
from importlib.metadata import version
from pathlib import Path

from tests.zoo.catalog import IN_VLLM, NOT_BUILT, OTHERS, TYPES
from tests.zoo.checks import NO_REFERENCE, YES

PAGE = Path(__file__).parents[2] / "docs" / "models.md"
README = Path(__file__).parents[2] / "README.md"
COLUMNS = ("whole", "cut", "load_into", "lora")

_INTRODUCTION = """\
# Supported models

`make test-models` writes this page. It builds a tiny random model of each causal-LM and image-text-to-text type in
transformers {version}, and runs the checks below on it. No released weights are read here:
[Layouts and families](families.md#what-the-names-were-checked-against) says what else the names were checked against.

{counts}

| Column | "yes" means |
|---|---|
| Whole | A load that shards nothing returns exactly the stored tensors |
| Sharded | At TP 2, at PP 2 and, with experts, at EP 2, the shares reassemble into the stored tensors, both layouts \
hold the same elements, and each rank passes the independence test |
| `load_into` | The module equals that of `from_pretrained`, bit for bit |
| LoRA | An all-linear adapter merges to within 1e-5 of PEFT's merge |

"refused" is an error that names the cause. "n/a" means that transformers or PEFT could not produce the reference.

The independence test zeroes the other rank's input columns of every row-parallel weight, and takes transformers'
logits. It then scrambles the rest of that rank's share, and the logits must not move.
A norm that `share.reductions` names is given the other rank's inputs unscrambled, as a reduction would supply them.

A name such as `bert:PreTraining` is a type with one task's head. Those rows are not in the counts.

No tiny model can be built of these types, so they are untested and not in the counts: {not_built}.

| `model_type` | vLLM serves it | Whole | Sharded | `load_into` | LoRA |
|---|---|---|---|---|---|
"""
_COUNTS = re.compile(r"^Of \d+ causal .*? can adapt\.$", re.DOTALL | re.MULTILINE)


def counts(rows):
    """`rows` has each check's word, by type."""

    def passing(check, names=TYPES):
        return sum(rows[name][check] == YES for name in names)

    adaptable = sum(rows[name]["lora"] != NO_REFERENCE for name in TYPES)
    return (
        f"Of {len(TYPES)} causal and image-to-text model types in transformers, {passing('whole')} load whole and "
        f"{passing('cut')} can be sharded, among them\n{passing('cut', IN_VLLM)} of the {len(IN_VLLM)} that vLLM "
        f"serves. `load_into` fills a module for {passing('load_into')}, and a LoRA merges for {passing('lora')} of\n"
        f"the {adaptable} that PEFT can adapt."
    )


def update(verdicts):
    """Puts these words into the table, and returns its counts."""
    before, blank = read() if PAGE.exists() else {}, dict.fromkeys(COLUMNS, "not run")
    rows = {name: before.get(name, blank) | verdicts.get(name, {}) for name in (*TYPES, *OTHERS)}
    not_built = ", ".join(f"`{name}`" for name in NOT_BUILT)
    page = _INTRODUCTION.format(version=version("transformers"), counts=counts(rows), not_built=not_built)
    for name, row in rows.items():
        page += f"| `{name}` | {'yes' if name in IN_VLLM else ''} | {' | '.join(map(row.get, COLUMNS))} |\n"
    PAGE.write_text(page)
    README.write_text(_COUNTS.sub(counts(rows), README.read_text()))
    return counts(rows)


def read():
    rows = re.findall(r"^\| `(\S+)` \| \w* \| (.*) \|$", PAGE.read_text(), re.MULTILINE)
    return {name: dict(zip(COLUMNS, cells.split(" | "), strict=True)) for name, cells in rows}
