"""`per_sample`: a table with each sample's own value."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.compat.eager import without_compile_or_autocast
from ..core.hints import CURVE, SAMPLEWISE
from ..core.state import columns
from ..core.state.columns import CLUSTER, SLICE, STREAM, Column
from ..errors import InexactWarning, InputError
from . import labels
from .population import DerivedUnits, Population
from .run import Run
from .subjects import Subject, evaluated, merged, population_or_none, subjects
from .unit_values import known_values, own_values
from .values import Layout

Table = dict[str, Any]

_STREAM_COLUMNS: dict[Any, tuple[str, ...]] = {
    "anonymous": (),
    "indexed": ("part",),
    "tracked": ("pass", "part", "view"),
}
_MOST_NUMBERS = 2**28  # in the table's values


@without_compile_or_autocast
def per_sample(metric: Any, *, progress: bool = True) -> Table:
    """The metric's value on each sample alone, in id order, as a dict of columns for `pandas.DataFrame`. Collective.

    The columns are `"index"`, `"value"`, one for each name in `slices=`, and `"cluster"` and `"sample_weight"` where
    those were given. `"pass"`, `"part"` and `"view"` tell apart rows with one id. A collection, or a metric that
    returns a dict, has a column for each of its keys in place of `"value"`. A value that is undefined is NaN, and
    samples of weight 0 are left out.

    Retrieval has a row for each query. In a binary AUROC, a sample's value is the share of the other class that it is
    rightly ordered against; in a binary average precision, a positive's is the precision at its score.

    Args:
        metric: an exact metric or a collection, as for `interval`.
        progress: show a bar on rank 0 once the work has taken five seconds.

    Examples:
        >>> import exactmetrics as em
        >>> error = em.MeanAbsoluteError()
        >>> error.update([1.0, 5.0], [2.0, 2.0], index=["b.png", "a.png"])
        >>> em.per_sample(error)
        {'index': ['a.png', 'b.png'], 'value': tensor([3., 1.], dtype=torch.float64)}
    """
    run, found = Run("per_sample", progress=progress), subjects(metric, "per_sample")
    if isinstance(found, Subject):
        about, values = _table(found, run)
        return _joined(about, values if type(values) is dict else {"value": values})
    tables = {name: _table(subject, run) for name, subject in found.items()}
    (first, (about, _)), *others = tables.items()
    for name, (other, _) in others:
        if _as_list(other["index"]) != _as_list(about["index"]):
            raise InputError(
                f"{first} and {name} have different samples or units. Call per_sample() for each by itself."
            )
    return _joined(about, merged(found, {name: values for name, (_, values) in tables.items()}))


def _joined(about: Table, values: Table) -> Table:
    return {"index": about["index"], **_with_columns(values, about)}


def _with_columns(table: Table, more: Table) -> Table:
    if clashes := table.keys() & more.keys():
        raise InputError(
            f"per_sample() would have two columns named {min(clashes)!r}. Rename the slices or the metric."
        )
    return {**table, **more}


def _table(subject: Subject, run: Run) -> tuple[Table, Any]:
    """The columns that say who the samples are, and the column or dict of columns of their values."""
    with evaluated(run, subject) as (evaluation,):
        value = subject.metric._value_of(evaluation.data)
        if (population := population_or_none(subject, evaluation, run)) is None:
            nobody = {"index": torch.zeros(0, dtype=torch.int64, device="cpu")}
            return nobody, _columns(subject.present(value), np.zeros((0, Layout(value).size)))
        population.require_ids(run)
        if population.lost_ids:
            run.warn(
                "the tracked rows have no sample ids, because an update did not have one row for each sample of its "
                'batch. So the column "index" only numbers them as they came. To get the ids, pass owner= to update, '
                "with the position in the batch of each row's sample, or pass the ids as index=.",
                InexactWarning,
            )
        if subject.metric.lists_samples() or subject.metric._why_no_interval() == SAMPLEWISE:
            raise InputError(f"{subject.metric._known_as()} has a value for each sample already: call compute().")
        first = population.per_unit(population.rows.first)
        about = {name: _taken(column, np.flatnonzero(first)) for name, column in _about(population).items()}
        if (within := subject.metric._values_within_set(population.job)) is not None:
            samples = first.cumsum() - 1
            return about, torch.from_numpy(np.bincount(samples, within) / np.bincount(samples))
        rows = _values(population.unweighted(), Layout(value), run)
    return about, _columns(subject.present(value), rows)


def _about(population: Population) -> Table:
    """Collective. With an entry for each row, in id order."""
    job, table = population.job, dict[str, Any]()
    if isinstance(population, DerivedUnits):
        table["index"] = population.ids()
    else:
        own = {"index": population.ids(), "stream": job.local(STREAM)[STREAM]} if job.chunks() else {}
        table = job._in_id_order(own, ["index", "stream"])
        keys, streams = list(job._ledger.streams), columns.codes(table.pop("stream"))
        for place, name in enumerate(_STREAM_COLUMNS[job._ledger.mode]):
            if len(set(values := [key[place] for key in keys])) > 1 and job.has_ids:
                table[name] = columns.take(values, streams)
    if isinstance(table["index"], list):
        table["index"] = [each.item() if isinstance(each, Tensor) else each for each in table["index"]]
    named = [(name, SLICE + name, f"slices[{name!r}]") for name in population.slice_names()]
    for name, column, keyword in [*named, ("cluster", CLUSTER, "cluster")]:
        values, codes = population.coded(column, keyword)
        if values:
            table = _with_columns(table, {name: _decoded(values, population.per_unit(codes))})
    if job.weighted:
        table = _with_columns(table, {"sample_weight": torch.from_numpy(population.per_unit(population.weights()))})
    return table


def _decoded(values: list[Any], codes: np.ndarray) -> Column:
    """Integers and bools as a tensor. Anything else is a list, with None for a row without a key."""
    if all(isinstance(value, int) and abs(value) < 2**63 for value in values) and (codes != labels.MISSING).all():
        return torch.from_numpy(np.array(values)[codes])
    return columns.take([*values, None], codes)


def _values(population: Population, layout: Layout, run: Run) -> np.ndarray:
    """Collective. The row of each sample's value, in id order."""
    metric = population.metric
    if population.size * layout.size > _MOST_NUMBERS:
        raise InputError(
            f"{population.size:,} values of {layout.size:,} numbers each are too many; the limit is {_MOST_NUMBERS:,} "
            "numbers. Use a metric with an average over the classes."
        )
    if (known := known_values(population)) is not None:
        return known.values[:, None]
    if metric._why_no_interval() == CURVE:
        raise InputError(f"{metric._known_as()} is a curve, which no table can hold. Use an area, such as AUROC.")
    run.expect(population.size)
    own = np.concatenate([np.zeros((0, layout.size)), *run.paced(own_values(population, layout), population.peers)])
    first = population.rows.first
    rows = population.per_unit(own[first.cumsum() - 1])[population.per_unit(first)]
    if np.isnan(rows).all():
        raise InputError(
            f"{metric._known_as()} is undefined on every single sample, as a correlation is. Use by_slice for groups "
            "of samples, or Collect for the inputs."
        )
    return rows


def _columns(value: Any, rows: np.ndarray) -> Any:
    """One column, or a dict of them. A value of several numbers is a list in each row, as a data frame needs."""
    found = {}
    for field in Layout(value).fields:
        column = rows[:, field.numbers].reshape(len(rows), *field.shape)
        path = field.path if isinstance(value, dict) else ("value", *field.path)
        found["_".join(map(str, path))] = column.tolist() if field.shape else torch.from_numpy(column.copy())
    return found["value"] if isinstance(value, Tensor) else found


def _taken(column: Column, rows: np.ndarray) -> Column:
    return columns.take(columns.moved(column, "cpu") if isinstance(column, Tensor) else column, rows)


def _as_list(column: Column) -> list[Any]:
    return column.tolist() if isinstance(column, Tensor) else column
