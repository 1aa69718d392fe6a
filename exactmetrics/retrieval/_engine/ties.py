"""Equal scores go to the lower id. This is about rows that have none."""

from collections.abc import Callable

import numpy as np

from ...core import Units
from ...core.evaluation import NO_SAMPLE_IDS

TIES_DECIDE = f"some scores or distances are tied, so the value depends on the order of the rows. {NO_SAMPLE_IDS}"


def checked_for_ties(search: Callable[[str], Units]) -> Units:
    """Searches with ties against the positives and for them. Where those agree, no order of the rows can matter."""
    worst, best = search("pessimistic"), search("optimistic")
    if all(np.array_equal(values, best.terms[name], equal_nan=True) for name, values in worst.terms.items()):
        return worst
    units = search("index")
    return units._replace(facts={**units.facts, "ties decide": True})
