"""Finds the exact metrics in modules, with the names under which they are held."""

from torch.nn import Module, ModuleList, Sequential
from torchmetrics import MetricCollection

from ..core import ExactMetric
from ..core.custom.states import exact_part


def metrics_with_paths(*holders: Module) -> list[tuple[ExactMetric, str | None]]:
    """Each exact metric once, with its name in `named_modules`.

    The path is None for a metric that is passed by itself, and where it is made up only of positions in a `ModuleList`
    or `Sequential`, since a position says nothing about what a metric measures.

    Examples:
        >>> import torch, exactmetrics as em
        >>> named, listed = torch.nn.ModuleDict({"loss": em.MeanMetric()}), ModuleList([em.SumMetric()])
        >>> [path for _, path in metrics_with_paths(named, listed, em.MaxMetric())]
        ['loss', None, None]
    """
    found: dict[int, tuple[ExactMetric, str | None]] = {}
    for holder in holders:
        modules = dict(holder.named_modules())
        for path, module in modules.items():
            if (metric := exact_part(module)) is not None and found.get(id(module), (metric, None))[1] is None:
                found[id(module)] = metric, None if _is_positional(path, modules) else _with_affixes(path, modules)
    return list(found.values())


def exact_metrics(*holders: Module) -> list[ExactMetric]:
    return [metric for metric, _ in metrics_with_paths(*holders)]


def _with_affixes(path: str, modules: dict[str, Module]) -> str:
    """A collection's member goes by its key in the results, since clones of a collection differ only in those."""
    parent, dot, name = path.rpartition(".")
    if isinstance(holder := modules.get(parent), MetricCollection):
        return f"{parent}{dot}{holder.prefix or ''}{name}{holder.postfix or ''}"
    return path


def _is_positional(path: str, modules: dict[str, Module]) -> bool:
    while path:
        path, _, name = path.rpartition(".")
        if not (name.isdigit() and isinstance(modules.get(path), (ModuleList, Sequential))):
            return False
    return True
