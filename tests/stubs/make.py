"""Writes the type stubs of the packages that mirror TorchMetrics: `python -m tests.stubs.make`.

Type checkers cannot follow `_mirror.py`, so each such package has an `__init__.pyi` that says what its names stand for.
The modules that have no file are only listed, in `_stub_modules.txt`, and `setup.py` gives them stubs in the wheel.
"""

import functools
import importlib
import inspect
import pkgutil
from collections import defaultdict
from pathlib import Path

import torchmetrics

import exactmetrics as em
from exactmetrics import _mirror

ROOT = Path(em.__file__).parent
HEADER = "# Written by `python -m tests.stubs.make`."
# Stubs with classes join the stock class to ours, whose methods differ.
OVERRIDES = [
    "# mypy: ignore-errors",
    "# pyright: reportIncompatibleMethodOverride=false, reportIncompatibleVariableOverride=false",
]
# In a checkout, this makes mypy accept the modules that have no stub. setup.py takes it out of the wheel.
FOOTER = ["from types import ModuleType", "def __getattr__(name: str) -> ModuleType: ..."]


@functools.cache
def stock_modules():
    """The public modules of TorchMetrics, without its name, and whether each is a package."""
    found = pkgutil.walk_packages(torchmetrics.__path__, "torchmetrics.")
    public = (each for each in found if "._" not in each.name and not each.name.startswith("torchmetrics.utilities"))
    return {each.name.removeprefix("torchmetrics."): each.ispkg for each in public}


def twins(module):
    return [importlib.import_module(f"{root}.{module}") for root in ("exactmetrics", "torchmetrics")]


def has_file(module):
    path = ROOT.joinpath(*module.split("."))
    return path.with_suffix(".py").exists() or (path / "__init__.py").exists()


def stub_of(package):
    ours, stock = twins(package)
    lines = function_lines(stock) if package.startswith("functional") else class_lines(ours, stock, ours.__all__)
    within = [name.rpartition(".") for name, is_package in stock_modules().items() if is_package]
    lines += [f"from . import {name} as {name}" for parent, _, name in within if parent == package]
    return [HEADER, *lines, *FOOTER]


def function_lines(stock):
    """Our functions have the signatures of TorchMetrics' own. A few of those are missing from its `__all__`."""
    source = inspect.getsource(stock)
    unlisted = [name for name in _mirror._imported_by(stock.__name__) if f'"{name}"' not in source]
    return [f"from {stock.__name__} import *", *imports({stock.__name__: unlisted})]


def class_lines(ours, stock, names):
    homes, classes = defaultdict(list), []
    for name in sorted(names):
        item = getattr(ours, name)
        if "_stock_class" in getattr(item, "__dict__", ()):
            # The constructor's signature comes from the stock class, which at run time is held and not inherited.
            classes.append(f"class {name}(ExactCalls, stock.{name}, StockMetric): ...")
        else:
            homes[item.__module__].append(name)
    if not classes:
        return imports(homes)
    bases = [f"import {stock.__name__} as stock", "from exactmetrics._stub_bases import ExactCalls, StockMetric"]
    return [*OVERRIDES, *imports(homes), *bases, *classes]


def imports(homes):
    listed = {home: ", ".join(f"{name} as {name}" for name in names) for home, names in homes.items() if names}
    return [f"from {home} import {names}" for home, names in sorted(listed.items())]


def modules_without_file():
    """For each such module its name, and after tabs the stub's lines for names that its package does not export."""
    for module, is_package in stock_modules().items():
        if not is_package and "." in module and not has_file(module):
            ours, stock = twins(module)
            own_names = set(ours.__all__) - set(twins(module.rpartition(".")[0])[0].__all__)
            yield "\t".join([module, *class_lines(ours, stock, own_names)])


def expected():
    """The text of each file, by path."""
    packages = [name for name, is_package in stock_modules().items() if is_package]
    files = {ROOT.joinpath(*package.split("."), "__init__.pyi"): stub_of(package) for package in packages}
    files[ROOT / "_stub_modules.txt"] = [HEADER, *modules_without_file()]
    return {path: "".join(f"{line}\n" for line in lines) for path, lines in files.items()}


if __name__ == "__main__":
    for path, text in expected().items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
