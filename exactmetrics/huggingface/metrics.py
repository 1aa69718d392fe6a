"""Turns a step's outputs into the arguments of the user's metrics, and their values into the Trainer's results."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torchmetrics import Metric, MetricCollection

from .._nested import map_leaves
from ..core.inputs import brief
from ..errors import InputError
from ..loaders.paths import exact_metrics
from .step import Step

Hook = Callable[[Any, Any], Any]


class Metrics(Module):
    """The trainer's `metrics`, each with its hook from `metric_inputs`, if it has one."""

    def __init__(self, metrics: Any, hooks: Hook | Mapping[str, Hook] | None) -> None:
        super().__init__()
        self.named: dict[str, Any] = _by_name(metrics)
        self.members = torch.nn.ModuleList(self.named.values())
        self.hooks = _hooks_by_name(hooks, list(self.named))

    def need_predictions(self) -> bool:
        """Whether any metric reads more than the logits. That decides whether a seq2seq model has to generate."""
        return any(
            name in self.hooks or not all(map(_is_perplexity, _parts(metric))) for name, metric in self.named.items()
        )

    def update(self, step: Step, shifts: bool) -> set[str]:
        """Returns the names of the metrics that got rows. With `shifts`, position t predicts label t + 1."""
        updated, returned = set(), {}
        for name, metric in self.named.items():
            if (hook := self.hooks.get(name)) is not None:
                if id(hook) not in returned:
                    returned[id(hook)] = hook(step.outputs if step.generated is None else step.generated, step.batch)
                if returned[id(hook)] is None:
                    continue
                args, keywords = _as_arguments(returned[id(hook)])
                metric.update(*args, **keywords)
            elif step.labels is None:
                continue
            else:
                parts = _parts(metric)
                for part in parts if len(set(map(_is_perplexity, parts))) > 1 else [metric]:
                    _update_by_default(part, step, shifts)
            updated.add(name)
        return updated

    def results(self, names: set[str]) -> Iterator[tuple[str, Any]]:
        """Collective. The keys and values of these metrics: numbers, or lists for a value that is not one number."""
        for name, metric in self.named.items():
            if name in names:
                value = metric.compute()
                yield from _flattened(name or ("" if isinstance(value, Mapping) else _own_name(metric)), value)

    def higher_is_better(self) -> dict[str, bool | None]:
        """By the key of its result, for each metric."""
        found = {}
        for name, metric in self.named.items():
            if isinstance(metric, MetricCollection):
                for key, member in metric.items(copy_state=False):
                    found[_joined(name, key)] = member.higher_is_better
            else:
                found[name or _own_name(metric)] = metric.higher_is_better
        return found


def _by_name(metrics: Any) -> dict[str, Any]:
    """A metric or collection that is given by itself has the empty name."""
    if metrics is None:
        return {}
    if isinstance(metrics, (list, tuple)) and all(isinstance(each, Metric) for each in metrics):
        metrics = MetricCollection(list(metrics))
    several = isinstance(metrics, (Mapping, torch.nn.ModuleDict)) and not isinstance(metrics, MetricCollection)
    named = {str(name): metric for name, metric in metrics.items()} if several else {"": metrics}
    for metric in named.values():
        for part in _parts(metric):
            if not (isinstance(part, Metric) and exact_metrics(part)):
                raise InputError(
                    f"`metrics` takes an exact metric, a collection of them, or a dict of those, got a "
                    f"{type(part).__name__}. Import the metric from exactmetrics instead of torchmetrics; a function "
                    "goes in compute_metrics=."
                )
    found = [id(each) for metric in named.values() for each in exact_metrics(metric)]
    if len(set(found)) < len(found):
        raise InputError("`metrics` holds one metric under two names, so it would get each row twice. Use its clone().")
    return named


def _hooks_by_name(hooks: Any, names: list[str]) -> dict[str, Hook]:
    if hooks is None:
        return {}
    by_name = dict(hooks) if isinstance(hooks, Mapping) else dict.fromkeys(names or [""], hooks)
    if not all(map(callable, by_name.values())) or not by_name.keys() <= set(names):
        raise InputError(
            f"`metric_inputs` takes a function fn(outputs, batch) for the trainer's `metrics`, got {brief(hooks)}. For "
            f"a function for each metric, pass both as dicts with the same names; `metrics` has "
            f"{[name for name in names if name]}."
        )
    return by_name


def _parts(metric: Any) -> list[Any]:
    return list(metric.values(copy_state=False)) if isinstance(metric, MetricCollection) else [metric]


def _is_perplexity(metric: Module) -> bool:
    """Also within a wrapper, and TorchMetrics' own under `Exact`."""
    inner = [*metric.modules(), getattr(metric, "metric", None)]
    return any(base.__name__ == "Perplexity" for each in inner for base in type(each).__mro__)


def _as_arguments(returned: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(returned, Mapping):
        return (), dict(returned)
    return (returned if isinstance(returned, tuple) else (returned,)), {}


def _update_by_default(metric: Any, step: Step, shifts: bool) -> None:
    preds, target = _default_inputs(step, shifts, _is_perplexity(metric))
    try:
        if not (isinstance(preds, Tensor) and isinstance(target, Tensor)):
            raise InputError("Expected one tensor of predictions and one of labels.")
        metric.update(preds, target)
    except (ValueError, TypeError) as error:
        found = map_leaves(lambda leaf: leaf.shape if isinstance(leaf, Tensor) else None, [preds, target])
        raise InputError(
            f"{type(metric).__name__} cannot take the model's predictions and the labels as they are, of shapes "
            f"{found[0]} and {found[1]}: {error} To choose its arguments, pass the trainer "
            "metric_inputs=lambda outputs, batch: (preds, target)."
        ) from error


def _default_inputs(step: Step, shifts: bool, is_perplexity: bool) -> tuple[Any, Any]:
    """The predictions and the labels, lined up and in the layout that the metric takes."""
    preds, labels, logits = step.predictions, step.labels, step.logits
    if isinstance(preds, tuple) and preds and isinstance(preds[0], Tensor) and logits is not None:
        preds = preds[0] if preds[0].shape == logits.shape else preds  # the rest is a cache or hidden states
    if is_perplexity and logits is not None and getattr(preds, "shape", None) != logits.shape:
        preds = logits
    elif step.generated is not None:
        return preds, labels
    if not (isinstance(preds, Tensor) and isinstance(labels, Tensor)):
        return preds, labels
    if shifts and preds.ndim > 1 and labels.shape[1] - preds.shape[1] in (0, 1):
        preds, labels = step.for_next_token(preds)
    if preds.shape == (*labels.shape, 1):
        return preds[..., 0], labels
    if labels.ndim == 2 and preds.shape[:-1] == labels.shape and not is_perplexity:
        return preds.movedim(-1, 1), labels  # classification metrics take the classes second
    return preds, labels


def _own_name(metric: Any) -> str:
    name = getattr(metric, "name", None)
    return name if isinstance(name, str) else type(metric).__name__


def _joined(name: str, key: Any) -> str:
    return f"{name}_{key}" if name else str(key)


def _flattened(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _flattened(_joined(name, key), item)
    else:
        yield name, map_leaves(lambda leaf: leaf.tolist() if hasattr(leaf, "tolist") else leaf, value)
