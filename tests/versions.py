"""Prints the requirements for `make test-oldest` or `make test-newest`. It needs only the standard library."""

import re
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
# We rely on private parts of these, so their new releases matter most.
WATCHED = {"torch", "torchmetrics", "lightning", "pytorch-lightning"}
NOT_FOR_TESTS = {"hotcoco", "import-linter", "mkdocstrings", "mkdocstrings-python", "ruff", "zensical"}


def lower_bounds():
    """By name, the oldest release of each dependency and extra that pyproject.toml allows."""
    project = (ROOT / "pyproject.toml").read_text().partition("[project]")[2].partition("[tool.")[0]
    return dict(re.findall(r'"([\w-]+)>=([\d.]+)', project))


def pinned():
    return dict(re.findall(r"^([\w-]+)==(\S+)", (ROOT / "requirements-dev.txt").read_text(), re.MULTILINE))


def requirements(which):
    """The version of each package to install, or None for any that fits."""
    versions = {name: version for name, version in pinned().items() if name not in NOT_FOR_TESTS}
    if which == "newest":
        return versions | dict.fromkeys([*WATCHED, "torchvision"])
    oldest = lower_bounds()
    oldest["pytorch-lightning"] = oldest["lightning"]
    return {name: oldest.get(name) for name in [*versions, "torchvision", "typing-extensions"]}


if __name__ == "__main__":
    for name, version in requirements(sys.argv[1]).items():
        print(name if version is None else f"{name}=={version}")
