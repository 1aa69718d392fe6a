"""Makes every public path of TorchMetrics import under this package's name.

A module `exactmetrics.a.b` that has no file *mirrors* `torchmetrics.a.b`, and a module that has one ends in
`mirror(globals())` to get the names that it lacks. A mirrored name is looked up when it is first used, and stands for

- our own class or function of that name, if there is one;
- else, for a metric, a class that is generated around TorchMetrics' own: see `wrappers/_shared/generated.py`;
- else TorchMetrics' own object.
"""

import ast
import functools
import importlib
import inspect
import pkgutil
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import torchmetrics

_OURS, _STOCK = "exactmetrics", "torchmetrics"
_NOT_GENERATED = ("aggregation", "collections", "metric", "wrappers")  # the rest there are bases and containers


def install() -> None:
    if not any(isinstance(finder, _Importer) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Importer())


def mirror(namespace: dict[str, Any]) -> None:
    """Gives the module with these globals every name of its TorchMetrics twin that it does not define."""
    module = namespace["__name__"]
    namespace["__getattr__"] = functools.partial(_look_up, module)
    namespace["__all__"] = sorted({*namespace.get("__all__", ()), *_public_names(_twin(module))})
    namespace["__dir__"] = lambda: sorted({*namespace, *namespace["__all__"]})


def domain_with(name: str) -> str | None:
    """The part of TorchMetrics, such as "image", that has a class of this name."""
    if inspect.isclass(found := getattr(torchmetrics, name, None)):
        return found.__module__.split(".")[1]
    return next((domain for domain in domains() if name in _imported_by(f"{_STOCK}.{domain}")), None)


@functools.cache
def domains() -> list[str]:
    packages = (each.name for each in pkgutil.iter_modules(torchmetrics.__path__) if each.ispkg)
    return [name for name in packages if name not in ("functional", "utilities")]


def stock_export(module: str, name: str) -> Any:
    """What a module of TorchMetrics has under this name, or would have if no package were absent; else None."""
    stock = importlib.import_module(module)
    if hasattr(stock, name) or not hasattr(stock, "__path__") or name not in _imported_by(module):
        return getattr(stock, name, None)
    home, known_as = _imported_by(module)[name]
    return getattr(importlib.import_module(home), known_as)


def _twin(module: str) -> ModuleType:
    return importlib.import_module(_STOCK + module.removeprefix(_OURS))


def _public_names(twin: ModuleType) -> list[str]:
    if hasattr(twin, "__path__"):
        return list(_imported_by(twin.__name__))
    defined = (name for name, item in vars(twin).items() if getattr(item, "__module__", None) == twin.__name__)
    return [name for name in defined if not name.startswith("_")]


@functools.cache
def _imported_by(package: str) -> dict[str, tuple[str, str]]:
    """The names that a stock package exports, each with its module and its name there.

    They are read from the source, since the package leaves out those that need another package which is absent.
    """
    spec: Any = find_spec(package)
    return {
        alias.asname or alias.name: (node.module, alias.name)
        for node in ast.walk(ast.parse(spec.loader.get_source(package)))
        if isinstance(node, ast.ImportFrom) and node.module and node.module.startswith(f"{_STOCK}.")
        for alias in node.names
        if not (alias.asname or alias.name).startswith("_")
    }


def _look_up(module: str, name: str) -> Any:
    twin = _twin(module)
    is_listed = hasattr(twin, "__path__") and name in _imported_by(twin.__name__)
    if is_listed or (hasattr(twin, name) and not name.startswith("__")):
        stock = stock_export(twin.__name__, name)
    elif hasattr(twin, "__path__") and not name.startswith("_") and find_spec(f"{twin.__name__}.{name}"):
        return importlib.import_module(f"{module}.{name}")
    else:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    if inspect.ismodule(stock) and stock.__name__ == f"{twin.__name__}.{name}":
        return importlib.import_module(f"{module}.{name}")
    return vars(sys.modules[module]).setdefault(name, _counterpart(stock, name))


def _counterpart(stock: Any, name: str) -> Any:
    package, domain, *_ = *str(getattr(stock, "__module__", "")).split("."), ""
    if package != _STOCK or domain == "utilities" or name.startswith("_"):
        return stock
    if domain == "functional" and inspect.isfunction(stock):
        return importlib.import_module(f"{_OURS}.functional._native").counterpart(stock, name)
    if not inspect.isclass(stock):
        return stock
    if (ours := vars(importlib.import_module(f"{_OURS}.{domain}")).get(name)) is not None:
        return ours
    if domain in _NOT_GENERATED or not issubclass(stock, torchmetrics.Metric):
        return stock
    return importlib.import_module(f"{_OURS}.wrappers._shared.generated").exact_class(stock)


class _Mirror(ModuleType):
    def __setattr__(self, name: str, value: Any) -> None:
        # Importing the module `functional.classification.accuracy` must not hide the function of that name.
        if not (inspect.ismodule(value) and name in vars(self).get("__all__", ())):
            super().__setattr__(name, value)


class _Importer(MetaPathFinder, Loader):
    """Must come before Python's own finder, which would take a folder of type stubs for an empty package."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        package, _, rest = name.partition(".")
        if package != _OURS or not rest or rest.startswith("_") or "._" in rest:
            return None
        if rest == "utilities":
            raise ModuleNotFoundError(f"There is no {name}. Go on importing from {_STOCK}.utilities.", name=name)
        if (own := PathFinder.find_spec(name, path)) is not None and own.has_location:
            return None
        try:
            twin = find_spec(f"{_STOCK}.{rest}")
        except ModuleNotFoundError:
            return None
        return twin and ModuleSpec(name, self, is_package=twin.submodule_search_locations is not None)

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _Mirror(spec.name, f"The names of `{_twin(spec.name).__name__}`, with exact metrics.")

    def exec_module(self, module: ModuleType) -> None:
        mirror(vars(module))
