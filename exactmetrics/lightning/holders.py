"""Finds the metrics of a LightningModule and of its Trainer's callbacks, under paths that are the same on all ranks."""

from collections import Counter, deque
from collections.abc import Iterable, Iterator
from typing import Any

from torch.nn import Module
from torchmetrics import Metric

_CONTAINERS = (dict, list, tuple)
_DEEPEST = 3  # plain lists and dicts within each other
_FEW = 32  # a longer list or dict is taken for data, unless it begins with a metric
_OF_EVERY_MODULE = frozenset(vars(Module()))


def find_metrics(module: Module, callbacks: Iterable[Any]) -> dict[str, Metric]:
    """Every metric by its path, stock ones and wrappers too. One that is held twice goes by its submodule's name."""
    roots: deque[tuple[str, Module]] = deque([("", module)])
    kinds: Counter[str] = Counter()
    for callback in callbacks:  # by class, not by position: some callbacks are added on rank 0 alone
        kind = type(callback).__name__
        kinds[kind] += 1
        name = kind if kinds[kind] == 1 else f"{kind}#{kinds[kind]}"
        roots.extend([(name, callback)] if isinstance(callback, Module) else _in_attributes(name, callback))
    found: dict[str, Metric] = {}
    seen: set[Module] = set()
    wrapped: deque[tuple[str, Module]] = deque()  # these come last, since ranks may have made different wrappers
    while roots or wrapped:
        for path, each in _within(*(roots or wrapped).popleft(), seen):
            if isinstance(each, Metric):
                found[path] = each
                wrapped.extend(_children(path, each))
            elif not type(each).__module__.startswith("torch.nn."):
                roots.extend(_in_attributes(path, each))
    return found


def _within(path: str, module: Module, seen: set[Module]) -> Iterator[tuple[str, Module]]:
    """As `named_modules`, but it does not look into a metric."""
    if module not in seen:
        seen.add(module)
        yield path, module
        for child in () if isinstance(module, Metric) else _children(path, module):
            yield from _within(*child, seen)


def _children(path: str, module: Module) -> list[tuple[str, Module]]:
    return [(f"{path}.{name}" if path else name, child) for name, child in module.named_children()]


def _in_attributes(path: str, holder: Any) -> Iterator[tuple[str, Module]]:
    for name, value in vars(holder).items():
        if name not in _OF_EVERY_MODULE:
            yield from _modules_in(f"{path}.{name}" if path else name, value, _DEEPEST)


def _modules_in(path: str, value: Any, depth: int) -> Iterator[tuple[str, Module]]:
    if isinstance(value, Module):
        yield path, value
    elif depth and isinstance(value, _CONTAINERS) and (len(value) <= _FEW or _begins_with_module(value, depth)):
        for place, (key, item) in enumerate(value.items() if isinstance(value, dict) else enumerate(value)):
            if isinstance(item, (Module, *_CONTAINERS)):
                yield from _modules_in(f"{path}.{key if _prints_alike(key) else place}", item, depth - 1)


def _begins_with_module(container: Any, depth: int) -> bool:
    first = next(iter(container.values() if isinstance(container, dict) else container))
    return any(_modules_in("", first, depth - 1))


def _prints_alike(key: Any) -> bool:
    """Whether a key's text is the same in every process, which that of an arbitrary object is not."""
    return all(map(_prints_alike, key)) if isinstance(key, tuple) else " at 0x" not in str(key)
