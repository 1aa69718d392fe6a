"""Checks that two evaluations are of the same samples, so that their difference means something.

Ranks exchange only checksums, which do not depend on how either evaluation was split.
"""

from typing import Any

import numpy as np

from ..core.identity.hashing import MODULUS, mix
from ..core.state import columns
from ..core.state.columns import DIGEST, SLICE, Chunk
from ..core.subjobs import in_id_order
from ..errors import InexactWarning, InputError
from ..kernels.arrays import host
from . import labels
from .population import DerivedUnits, Population
from .run import Run
from .subjects import Subject
from .values import Layout

_SAME_ORDER = "Without ids, rows are numbered as they arrive: feed both in one order, or pass index=."
_ADVICE = {
    "sample ids": (
        "Evaluate both on the same samples, queries or problems, under the same ids. For runs that lack different "
        "queries, build both RunMetrics with complete=True."
    ),
    "targets": "Evaluate both on the same data.",
    "weights": "Pass the same sample_weight= to both.",
    "clusters": "Pass the same cluster= to both.",
    "slices": "Give each sample the same keys in slices= for both.",
}


def check_same_arguments(models: dict[Any, Subject]) -> None:
    (first, (kind, arguments)), *others = ((name, each.metric._owner()) for name, each in models.items())
    for name, (other_kind, other) in others:
        if other_kind != kind:
            raise InputError(
                f"compare() needs one metric for all models, but {first} is a {kind} and {name} a {other_kind}. "
                "Evaluate them with one class. For a search of embeddings, RunMetrics takes its neighbors(k)."
            )
        for key in {**arguments, **other}:
            if arguments.get(key) != other.get(key):
                raise InputError(
                    f"compare() needs metrics with the same arguments, but {first} has {key}={arguments.get(key)} and "
                    f"{name} has {key}={other.get(key)}. Build them alike; apply a model's own threshold before update."
                )


def check_paired(populations: dict[Any, Population | None], values: dict[Any, Any], by: list[str], run: Run) -> None:
    """Collective. `by` has the names in `slices=` that must agree too."""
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
    (first, expected), *others = ((name, _checksums(each, digested, by_id, by)) for name, each in present.items())
    if not expected["targets"] and any(each.lost_ids and each.clusters is None for each in present.values()):
        run.warn(
            "these tracked rows have neither ids nor targets, so they are paired in the order in which they came. That "
            "is wrong if a loader shuffles. Update with whole batches, or pass owner= or index=.",
            InexactWarning,
        )
    for name, checksums in others:
        for what, checksum in checksums.items():
            if checksum != expected[what]:
                sizes = present[first].size, present[name].size
                counts = f" ({sizes[0]:,} and {sizes[1]:,} of them)" if sizes[0] != sizes[1] else ""
                order = f" {_SAME_ORDER}" * (present[first].is_numbered or present[name].is_numbered)
                raise InputError(
                    f"compare() pairs the samples of {first} and {name}, but their {what} differ{counts}. "
                    f"{_ADVICE[what]}{order}"
                )
        if not Layout(values[first]).fits(values[name]):
            raise InputError(
                f"The values of {first} and {name} have different shapes or keys, so they have no difference."
            )


def _checksums(population: Population, digested: bool, by_id: bool, by: list[str]) -> dict[str, Any]:
    """Collective. That of the targets is 0 if there are none."""
    job, rows, peers = population.job, population.rows, population.peers

    def targets(chunk: Chunk) -> np.ndarray:
        digests = chunk[DIGEST] if digested else population.metric._kept_target(chunk)
        return np.zeros(columns.length(chunk), np.int64) if digests is None else host(digests)

    def checksum(keys: np.ndarray, values: np.ndarray) -> int:
        keys = (keys * by_id).view(np.uint64)
        return sum(peers.gather(int((mix(keys + mix(values)) - mix(keys + mix(0 * values))).sum()))) % MODULUS

    def slices(name: str) -> np.ndarray:
        keys, codes = population.coded(SLICE + name, f"slices[{name!r}]")
        clusters = 0 if population.clusters is None else population.clusters  # which pair the rows that have no ids
        return labels.hashed(keys)[codes] + clusters

    of_targets = labels.per_row(job, targets)
    if isinstance(population, DerivedUnits):  # the rows of a query may come in any order, and under any ids
        row_keys = population.row_keys(labels.keys(labels.ids(job)))
        of_targets = in_id_order(job, of_targets)
    else:
        row_keys = rows.keys + labels.subrows(job)
    return {
        "sample ids": checksum(rows.keys, rows.first.astype(np.int64)),
        "targets": checksum(row_keys, of_targets),
        "weights": checksum(rows.keys, population.weights().view(np.int64) * rows.first),
        "clusters": None if population.clusters is None else checksum(rows.keys, population.clusters * rows.first),
        "slices": [checksum(rows.keys, slices(name) * rows.first) for name in by],
    }
