"""Passes the weights, slices and clusters of rows on to the units that `derive` made of them."""

import numpy as np
import torch

from ..errors import InputError
from ..kernels.arrays import host
from .identity.ids import as_id
from .state.columns import WEIGHT
from .units import Job, Units


def with_weights(units: Units, job: Job) -> Units:
    """Collective. The units with the column `WEIGHT`, if the job has weights and there is anything to weigh."""
    if not (job.weighted and units.terms):
        return units
    weights = of_units(host(job.with_weights().ordered(WEIGHT)[WEIGHT]), units, job, "sample_weight")
    return units._replace(terms={**units.terms, WEIGHT: torch.from_numpy(weights)})


def of_units(values: np.ndarray, units: Units, job: Job, keyword: str) -> np.ndarray:
    """Each unit's value, from one for each row of `job.ordered`. The rows of a unit must agree."""
    metric = type(job.metrics[0]).__name__
    if units.members is None:
        if units.ids is None:
            return values
        raise InputError(
            f"{metric} cannot take `{keyword}`: its derive() makes units of its own, and does not say which rows "
            "belong to which. Return them from derive_per_unit() too, with members=(rows, units)."
        )
    rows, places = (np.asarray(each) for each in units.members)
    given = values[rows]
    result = np.zeros(unit_count(units), values.dtype)
    result[places] = given
    if len(differing := places[result[places] != given]):
        unit = int(differing.min())
        raise InputError(
            f"The rows of {unit if units.ids is None else as_id(units.ids[unit], 'ids')!r} differ in `{keyword}`, but "
            f"{metric} takes them together, as one query, problem or other unit. Pass the same value for all its rows."
        )
    return result


def unit_count(units: Units) -> int:
    return len(next(iter(units.terms.values()), ()) if units.ids is None else units.ids)
