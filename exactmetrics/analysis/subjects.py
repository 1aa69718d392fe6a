"""Finds the exact metrics within what a user passed, and names their results as `compute` would."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from torch.nn import Module, ModuleDict
from torchmetrics import Metric
from torchmetrics.wrappers.abstract import WrapperMetric

from ..core import ExactMetric
from ..core.compat.stock_wrappers import named_parts, unwrapped
from ..core.evaluation import Evaluation, evaluate
from ..core.identity.marks import Mark
from ..errors import InputError, warn
from ..wrappers import Exact
from .population import Population, population_of
from .results import printable
from .run import Run

# Called as `listener(metric, result)` after each metric's analysis. The Lightning callback sets it during a batch.
result_listener: ContextVar[Callable[[ExactMetric, Any], None] | None] = ContextVar("result_listener", default=None)


class View(WrapperMetric):
    """A metric that holds no rows, and shows a result of another. In a collection it is passed over."""


class Subject(NamedTuple):
    """One exact metric to analyse."""

    metric: ExactMetric
    name: str  # for tables and plots
    present: Callable[[Any], Any]  # turns the metric's value into that of a wrapper around it
    base_name: str = ""  # its key in a collection, without the prefix and the postfix
    rename: Callable[[str], str] = str  # adds those to a key


def subjects(holder: Any, caller: str) -> Subject | dict[str, Subject]:
    """One subject for a metric; for a container of several, or a dict of metrics, one for each member."""
    holder, present = unwrapped(holder)
    if (members := named_parts(holder)) is None:
        if not isinstance(holder, (Mapping, ModuleDict)):
            return _subject(holder, present, caller)
        members = {key: (member, str) for key, member in holder.items()}
    found = {}
    for key, (member, rename) in members.items():
        if isinstance(member, View):
            continue
        within = subjects(member, caller)
        named = {key: within} if isinstance(within, Subject) else {f"{key}_{k}": each for k, each in within.items()}
        for name, each in named.items():
            if rename(name) in found:
                raise InputError(f"{caller}() would have two results named {rename(name)!r}. Rename one metric.")
            found[rename(name)] = each._replace(name=rename(name), base_name=name, rename=rename)
    if not found:
        raise InputError(f"{caller}() needs at least one metric, got an empty {type(holder).__name__}.")
    return found


def _subject(metric: Any, present: Callable[[Any], Any], caller: str) -> Subject:
    if not isinstance(metric, ExactMetric):
        fix = "Pass the metric itself, not its value; restore a snapshot into a metric first."
        if isinstance(metric, Module):
            holds_one = any(isinstance(each, ExactMetric) for each in metric.modules())
            fix = (
                "Pass one that it holds."
                if holds_one
                else "Use the class from exactmetrics, or wrap this one in em.Exact."
            )
        raise InputError(
            f"{caller}() takes an exact metric or a collection of them, got a {type(metric).__name__}. {fix}"
        )
    inner = [name for name, each in metric.named_modules() if name and isinstance(each, Metric)]
    if inner and type(metric).compute is not ExactMetric.compute and not isinstance(metric, Exact):
        raise InputError(
            f"{type(metric).__name__} has its own compute() and holds the metrics {inner}, which {caller}() cannot "
            "slice or resample along with it. Contribute all terms from one metric, and combine them in finish()."
        )
    return Subject(metric, str(metric.name or vars(metric).get("measure", type(metric).__name__)), present)


def without_affixes(found: Subject | dict[str, Subject]) -> Subject | dict[str, Subject]:
    """A collection's members under their own keys, without its prefix and postfix."""
    if isinstance(found, Subject):
        return found
    return {each.base_name: each._replace(name=each.base_name, rename=str) for each in found.values()}


def for_each(found: Subject | dict[str, Subject], analyse: Callable[[Subject], Any]) -> Any:
    """The result for one subject, or a flat dict of those of a collection's members."""
    if not isinstance(found, Subject):
        return merged(found, {key: for_each(subject, analyse) for key, subject in found.items()})
    result = analyse(found)
    if (listener := result_listener.get()) is not None:
        listener(found.metric, result)
    return result


def merged(members: Mapping[str, Subject], results: Mapping[str, Any]) -> dict[str, Any]:
    """A member's dict is spread out. If keys would clash, each gets its member's name in front."""
    keys = [key for name, result in results.items() for key in (result if type(result) is dict else [name])]
    flat = {}
    for name, result in results.items():
        member = members[name]
        if type(result) is not dict:
            flat[name] = result
            continue
        for key, item in result.items():
            flat[member.rename(key if len(set(keys)) == len(keys) else f"{member.base_name}_{key}")] = item
    return printable(flat)


@contextmanager
def evaluated(run: Run, *subjects: Subject) -> Iterator[list[Evaluation]]:
    """Collective. Evaluates as `compute` does. The ranks leave the block together, and then give their warnings."""
    metrics = [subject.metric for subject in subjects]
    if len({(metric.sync_on_compute, id(metric.process_group)) for metric in metrics}) > 1:
        raise InputError("These metrics sync in different ways. Give them one `process_group` and `sync_on_compute`.")
    states = [metric._state for metric in metrics]
    with metrics[0]._peers(run.caller, run.arguments) as peers, run.working(peers):
        evaluations = [evaluate(metric, state, peers) for metric, state in zip(metrics, states, strict=True)]
        if any(Mark.UNGUARDED in evaluation.marks for evaluation in evaluations):
            raise InputError(
                f"{run.caller}() must know which sample each row is, but the rows of {metrics[0]._known_as()} came on "
                "several ranks without ids. Loop over em.track(loader, metric), add the ExactEvaluation() callback in "
                "Lightning, or pass index= to update."
            )
        yield evaluations
    for metric, state, evaluation in zip(metrics, states, evaluations, strict=True):
        metric._conclude(state, evaluation)
    for message, category in run.take_warnings():
        warn(f"{metrics[0]._known_as()}: {message}", category)


def population_or_none(subject: Subject, evaluation: Evaluation, run: Run) -> Population | None:
    """Collective. None if no sample has arrived."""
    return None if evaluation.data is None else population_of(subject.metric, evaluation, run.caller)
