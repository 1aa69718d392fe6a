"""The manual's examples run, and what it lists and quotes is what the package has."""

import ast
import os
import re
import socket
import subprocess
import sys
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


def test_getting_started_prints_what_it_shows(tmp_path):
    page = (ROOT / "docs/getting-started.md").read_text()
    pattern = r".*```python\n(.*?)```\s+```console\n\$ torchrun (.*?)\n(.*?)```"
    script, command, shown = re.match(pattern, page, re.DOTALL).groups()
    (tmp_path / "evaluate.py").write_text(script)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = [sys.executable, "-m", "torch.distributed.run", f"--master-port={port}", *command.split()]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(ROOT)}
    job = subprocess.run(launch, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=180)
    assert job.returncode == 0 and "InexactWarning" not in job.stderr, job.stderr
    assert job.stdout.endswith(shown)


def test_every_page_is_in_the_navigation():
    assert [page.name for page in PAGES[1:] if page.name not in (ROOT / "mkdocs.yml").read_text()] == []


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
