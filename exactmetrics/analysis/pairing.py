"""Checks that two evaluations are of the same samples, so that their difference means something.

Ranks exchange only checksums, which do not depend on how either evaluation was split.
"""

from typing import Any

import numpy as np

from ..core.identity.hashing import MODULUS, mix
from ..core.state import columns
from ..core.state.columns import DIGEST, Chunk
from ..errors import InputError
from ..kernels.arrays import host
from . import labels
from .population import DerivedUnits, Population
from .subjects import Subject
from .values import Layout

_SAME_ORDER = "Without ids, rows are numbered as they arrive: feed both in one order, or use em.track or index=."
_ADVICE = {
    "sample ids": "Evaluate both on the same samples, under the same ids.",
    "targets": f"Evaluate both on the same data. {_SAME_ORDER}",
    "units": "Evaluate both on the same queries or problems, under the same ids.",
    "weights": "Pass the same sample_weight= to both.",
    "clusters": "Pass the same cluster= to both.",
}


def check_same_arguments(models: dict[Any, Subject]) -> None:
    (first, (kind, arguments)), *others = ((name, each.metric._owner()) for name, each in models.items())
    for name, (other_kind, other) in others:
        if other_kind != kind:
            raise InputError(
                f"compare() needs one metric for all models, but {first} is a {kind} and {name} a {other_kind}."
            )
        for key in {**arguments, **other}:
            if arguments.get(key) != other.get(key):
                raise InputError(
                    f"compare() needs metrics with the same arguments, but {first} has {key}={arguments.get(key)} and "
                    f"{name} has {key}={other.get(key)}. Build them alike; apply a model's own threshold before update."
                )


def check_paired(populations: dict[Any, Population | None], values: dict[Any, Any]) -> None:
    """Collective."""
    present = {name: each for name, each in populations.items() if each is not None}
    if not present:
        return
    if empty := [name for name in populations if name not in present]:
        raise InputError(f"compare() needs the same samples for all models, but {empty[0]} has none. Was it reset?")
    # Digests of the targets are kept with the samples. A metric that keeps its rows in any case has the targets.
    digested = all(
        all(each.job.gather(all(DIGEST in chunk for chunk in each.job.chunks()))) for each in present.values()
    )
    # Rows without ids on several ranks can still be paired by their clusters.
    by_id = not any(each.lacks_ids for each in present.values())
    (first, expected), *others = ((name, _checksums(each, digested, by_id)) for name, each in present.items())
    for name, checksums in others:
        for what, checksum in checksums.items():
            if checksum != expected[what]:
                sizes = present[first].size, present[name].size
                counts = f" ({sizes[0]:,} and {sizes[1]:,} of them)" if sizes[0] != sizes[1] else ""
                raise InputError(
                    f"compare() pairs the samples of {first} and {name}, but their {what} differ{counts}. "
                    + _ADVICE[what]
                )
        if not Layout(values[first]).fits(values[name]) and present[name].metric._why_no_interval() is None:
            raise InputError(
                f"The values of {first} and {name} have different shapes or keys, so they have no difference."
            )


def _checksums(population: Population, digested: bool, by_id: bool) -> dict[str, int | None]:
    job, metric, rows = population.job, population.metric, population.rows
    keys, subrows = rows.keys, labels.subrows(job)
    if isinstance(population, DerivedUnits):
        keys = np.concatenate([np.zeros(0, np.int64), *map(labels.hashed, labels.ids(job))])
    if not by_id:
        keys = np.zeros_like(keys)

    def targets(chunk: Chunk) -> np.ndarray:
        digests = chunk[DIGEST] if digested else metric._kept_target(chunk)
        return np.zeros(columns.length(chunk), np.int64) if digests is None else host(digests)

    def checksum(keys: np.ndarray, values: Any, peers: Any) -> int:
        return sum(peers.gather(int(mix(keys.view(np.uint64) + mix(np.asarray(values))).sum()))) % MODULUS

    of_targets = labels.per_row(job, targets)
    unit_keys = rows.keys if by_id else np.zeros_like(rows.keys)
    return {
        "sample ids": checksum(keys, subrows, job.peers),
        "targets": checksum(keys + subrows, of_targets, job.peers),
        "units": checksum(unit_keys, [0], population.peers),
        "weights": checksum(unit_keys, population.weights().view(np.int64), population.peers),
        "clusters": None if population.clusters is None else checksum(unit_keys, population.clusters, population.peers),
    }
