"""An update whose inputs are lists of tensors of different sizes, with one sample for each entry."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..errors import InputError
from .inputs import as_ids, as_owner, has_rows
from .state.annotations import ANNOTATIONS


def update_by_entry(
    metric: Any, update: Any, args: tuple[Any, ...], keywords: dict[str, Any], rows: dict[str, Any], entries: int
) -> None:
    """Feeds one entry at a time, each as a batch of one with its `owner=`. `rows` are the row keywords."""
    index, owner = rows.get("index"), rows.get("owner")
    if index is not None:
        index = as_ids(index, entries if owner is None else None)
        # How a list of tuples is read depends on the number of rows. An array is read alike for every entry.
        rows["index"] = np.fromiter(index, object) if isinstance(index, list) else index
    samples = metric._tracked_samples() if index is None else len(index)
    if owner is None and (samples == entries or index is not None):
        owner = range(samples)
    annotations = {name: rows.pop(name) for name in ANNOTATIONS if name in rows}
    for name, value in {
        **{f"argument {n}": each for n, each in enumerate(args, 1)},
        **keywords,
        "index= or owner=": owner,
    }.items():
        if has_rows(value) and len(value) != entries:
            raise InputError(
                f"This update has a list of {entries} samples, but {name} has {len(value)}. They must agree."
            )
    positions = range(entries) if owner is None else as_owner(owner, None).tolist()
    for entry in range(entries):
        rows["owner"] = None if owner is None else owner[entry : entry + 1]
        rows.update(_of_one_sample(annotations, positions[entry], entries if owner is None else samples))
        try:
            update(
                metric,
                *(_entry(value, entry) for value in args),
                **{name: _entry(value, entry) for name, value in keywords.items()},
                **rows,
            )
        except InputError as error:
            error.args = (
                f"In entry {entry} of a list, which stands for one sample and gets a batch axis added: {error} If the "
                "entries have a batch axis already, remove it. If they hold rows of their own, such as a graph's "
                "nodes, join them with torch.cat and pass owner=.",
            )
            raise


def _of_one_sample(value: Any, position: int, samples: int | None, name: str = "") -> Any:
    """`sample_weight=`, `slices=` or `cluster=`, or a dict of them, cut down to the sample at this position."""
    if isinstance(value, Mapping):
        return {key: _of_one_sample(each, position, samples, name or key) for key, each in value.items()}
    if not has_rows(value) or len(value) == 1:
        return value
    if len(value) <= position or samples not in (None, len(value)):
        raise InputError(
            f"This update has {samples or 'more'} samples, but `{name}` has {len(value)}. They must agree."
        )
    return value[position : position + 1]


def _entry(value: Any, entry: int) -> Any:
    return value[entry : entry + 1] if has_rows(value) else value
