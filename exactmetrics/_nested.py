"""Walks values that are nested in mappings, lists and tuples. Anything else is a *leaf*."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor

Path = tuple[Any, ...]  # the keys and list indices that lead to a leaf
IsLeaf = Callable[[Any], bool] | None  # picks containers that should count as leaves, and so stay closed

_CONTAINERS = (dict, list, tuple, Mapping)
# These are spared the slow check against `Mapping`. The compiler of torch 2.6 cannot trace a set of them.
_USUAL_LEAVES = (Tensor, str, int, float, bool, type(None))


def as_builtin(container: Any, items: list[Any]) -> Any:
    """A plain dict, list or tuple like `container`, with `items` in place of its own."""
    if isinstance(container, list):
        return items
    return tuple(items) if isinstance(container, tuple) else dict(zip(container, items, strict=True))


def map_leaves(
    function: Callable[[Any], Any],
    value: Any,
    is_leaf: IsLeaf = None,
    rebuild: Callable[[Any, list[Any]], Any] = as_builtin,
) -> Any:
    """`value` with `function` applied to each leaf, in the order of `leaves`. `rebuild` makes each new container.

    Examples:
        >>> map_leaves(abs, {"a": [-1, 2], "b": (-3,)})
        {'a': [1, 2], 'b': (3,)}
    """
    if not _opens(value, is_leaf):
        return function(value)
    items = [
        function(item) if type(item) in _USUAL_LEAVES else map_leaves(function, item, is_leaf, rebuild)
        for item in (value if isinstance(value, (list, tuple)) else value.values())
    ]
    return rebuild(value, items)


def leaves(value: Any, is_leaf: IsLeaf = None, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Each leaf with its path, depth first.

    Examples:
        >>> list(leaves({"a": [-1, 2], "b": None}))
        [(('a', 0), -1), (('a', 1), 2), (('b',), None)]
    """
    if not _opens(value, is_leaf):
        yield path, value
        return
    for key, item in enumerate(value) if isinstance(value, (list, tuple)) else value.items():
        yield from leaves(item, is_leaf, (*path, key))


def _opens(value: Any, is_leaf: IsLeaf) -> bool:
    return type(value) not in _USUAL_LEAVES and isinstance(value, _CONTAINERS) and not (is_leaf and is_leaf(value))
