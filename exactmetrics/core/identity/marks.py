"""What can be noted about a stream of rows, and the warning that some notes lead to."""

from collections.abc import Container


class Mark:
    """Stored states hold these strings, so they keep their spelling."""

    PARTIAL = "partial"  # the loop was cut short on purpose
    SANITY_CHECK = "sanity check"  # all of a reference set came in Lightning's sanity check
    SHORT_SANITY_CHECK = "short sanity check"  # and that left out some of the loader's batches
    WINDOW = "window"  # the metric was reset within the loop; such a window may reach into the next epoch
    TRAINING = "training"  # every row is meant to count, padding and all
    MERGED = "merged"  # by `merge_state`, or loaded from a pickle
    DISTRIBUTED = "distributed"  # the rows came while a process group of several ranks was up; never stored
    NUMBERS = "numbers"  # an aggregator was given a number without any dimension
    VECTORS = "vectors"  # an aggregator was given several values at once
    ANY_ORDER = "any order"  # with trim=True, the loop may have reordered the rows of a batch
    BURST = "burst"  # a batch got several updates, after one that got none
    WEIGHTED = "weighted"  # some rows came with `sample_weight=`
    SHUFFLED_SAMPLES = "shuffled samples"  # as `SHUFFLED`, for a metric whose own value does not depend on the ids
    UNGUARDED = "unguarded"  # rows came on several ranks, neither tracked nor with ids
    # Faults. `_WARNINGS` and `ERRORS` below say what each means.
    CARRIED_OVER = "carried over"
    REPEATED = "repeated"
    UNLIKE_REPLICAS = "unlike replicas"
    REORDERED = "reordered"
    SHUFFLED = "shuffled"
    GATHERED = "gathered"
    READ_AHEAD = "read ahead"
    BUFFERED = "buffered"
    SAMPLE_BY_SAMPLE = "sample by sample"
    MIXED = "mixed"
    DROPPED = "dropped"


# A metric that serves as a loss is never computed. So `forward` goes on without keeping rows, and `compute` raises.
ERRORS = {
    Mark.MIXED: (
        "Its forward was called in several ways (in a tracked loop, outside one, or with index=), so copies among the "
        "rows cannot be found. Feed it in one way, and call reset() before changing over. In Lightning, use one metric "
        "for training and another for validation."
    ),
    Mark.DROPPED: (
        "It would have had to keep every training input, since it was used as a loss and computes its value from all "
        "inputs at once. It dropped them to save memory, so it has no value. If the metric has an argument that lets "
        "it keep running totals instead, such as SSIM's data_range, pass that. Otherwise, compute a separate metric "
        "built with differentiable=False, which keeps its inputs."
    ),
}


_WARNINGS = {
    Mark.CARRIED_OVER: (
        "This metric still holds the rows of an earlier loader, or of an earlier validate or test, so its value is of "
        "both. Call reset() after compute(), or use one metric for each loader and stage. To pool them on purpose, "
        "give each its own part=."
    ),
    Mark.BUFFERED: (
        "An update was ignored, since it came with a batch that is all padding, but it seems to hold rows of earlier "
        "batches too. Update with each batch's rows before the next batch is asked for, with nothing reading ahead of "
        "the loop, or pass index=."
    ),
    Mark.REPEATED: (
        "This metric holds a second pass over the same loader or the same samples, so they count twice. Call reset() "
        "between epochs and before a retry; Lightning does if you log the metric itself, not metric.compute(). If "
        "both passes are meant to count, give each its own part=. To resume from a stored state, use a "
        "StatefulDataLoader or feed rows with index=."
    ),
    Mark.UNLIKE_REPLICAS: (
        "Ranks with the same indices brought different values, and only the first of them counts. If each rank's "
        "loader holds other samples, pass presharded=True to track() or ExactEvaluation(). If they are the same "
        'samples and differ by chance (dropout, random crops), build the metric with duplicates="first".'
    ),
    Mark.REORDERED: (
        "The rows of an update were not in the order of their batch, so a real sample was dropped in place of the "
        "padding. If the loop or the collate function sorts a batch, pass trim=True to track() or ExactEvaluation()."
    ),
    Mark.SHUFFLED: (
        "The rows of an update were not in the order of their batch, so the result lists them under the wrong "
        "samples. Pass owner=, the position in the batch of each row's sample: after x[order], that is order."
    ),
    Mark.SAMPLE_BY_SAMPLE: (
        "A batch seems to have been fed one sample at a time, without a batch axis, so a channel was dropped in place "
        "of the padding. Pass trim=True to track() or ExactEvaluation(). If these updates are views of the whole "
        "batch, give each its own part=."
    ),
    Mark.GATHERED: (
        "Every rank brought the same rows, so they count once for each rank. Update with each rank's own rows, without "
        "gathering them first, and pass presharded=True only if the ranks' loaders hold different samples."
    ),
    Mark.READ_AHEAD: (
        "Updates came after the loader had moved on from their batch, so something is reading ahead of the loop, such "
        "as a prefetcher. Rows may have been taken for other samples, or for padding. Loop over em.track(...) itself, "
        "or pass index=."
    ),
}


_EXPLAINED_BY = {Mark.CARRIED_OVER: Mark.REPEATED, Mark.BUFFERED: Mark.READ_AHEAD}  # one fault gets one warning


def warnings_for(marks: Container[str]) -> list[str]:
    found = [mark for mark in _WARNINGS if mark in marks]
    return [_WARNINGS[mark] for mark in found if _EXPLAINED_BY.get(mark) not in found]
