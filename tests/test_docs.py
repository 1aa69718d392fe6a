"""The manual's examples run, and what it lists and quotes is what the package has."""

import ast
import re
from pathlib import Path

import pytest

import exactmetrics as em

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE))


def run(rank, page, folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        exec(compile(code_of(page), page.name, "exec"), {"__name__": "example"})


@pytest.mark.parametrize("page", [page for page in PAGES if code_of(page)], ids=lambda page: page.name)
def test_examples_run(page, pool, tmp_path):
    pool.run(1, run, page, tmp_path)


def test_the_catalogue_names_every_metric_that_is_not_generated():
    page = (ROOT / "docs/from-torchmetrics.md").read_text()
    metrics = [name for name in em.__all__ if hasattr(getattr(em, name), "compute") and name != "ExactMetric"]
    metrics = [name for name in metrics if not hasattr(getattr(em, name), "_stock_class")]
    tasks = re.compile("^(Binary|Multiclass|Multilabel)")
    assert [name for name in metrics if f"`{name}`" not in page and f"`{tasks.sub('', name)}`" not in page] == []


def test_the_quoted_messages_exist():
    trees = [ast.parse(path.read_text()) for path in (ROOT / "exactmetrics").rglob("*.py")]
    strings = "\n".join(str(node.value) for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant))
    quotes = re.findall(r"^\| (?!The message says)(.*?) \|", (ROOT / "docs/errors.md").read_text(), re.MULTILINE)
    assert len(quotes) > 20
    assert [quote for quote in quotes if quote not in strings] == []
