"""Runs the Python blocks of the manual and of earlier releases' manuals, page by page, and follows the links."""

import re
import shutil
from pathlib import Path

import pytest
import torch
import transformers

from tests.lora.adapters import train
from tests.support import tiny

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
RELEASED = sorted((ROOT / "tests" / "data").glob("release-*/*.md"))
# A block that cannot run here is opened with ```python title="not run".
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    """The ./model and ./adapter that the pages speak of."""
    folder = tmp_path_factory.mktemp("inputs")
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 8, "head_dim": 32, "vocab_size": 128}
    tiny.save_llama(folder / "model", torch.bfloat16, **sizes)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "model")
    train(model, folder / "adapter", target_modules=["q_proj", "v_proj"])
    return folder


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES + RELEASED if BLOCK.search(page.read_text())],
    ids=lambda p: str(p.relative_to(ROOT)),
)
def test_the_code_runs(page, inputs, tmp_path, monkeypatch):
    shutil.copytree(inputs, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    text, namespace = page.read_text(), {"__name__": "__main__"}
    for block in BLOCK.finditer(text):
        lines_before = "\n" * text.count("\n", 0, block.start(1))
        exec(compile(lines_before + block[1], str(page), "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
