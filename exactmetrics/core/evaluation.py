"""The steps of `compute` before `finish`: reconcile the ranks, check what arrived, and derive.

`derive` runs once for a state, and once for the metrics of a collection that can share it: one sort for three curves,
one search for ten retrieval names.
"""

import operator
from typing import Any, NamedTuple

from ..distributed import ALONE, Peers
from ..errors import CoverageError, InputError
from .data import Data
from .identity.hashing import fingerprint
from .identity.marks import Mark
from .identity.reconcile import Coverage, Ledger, Reconciled, reconcile
from .identity.summary import Request
from .members import with_weights
from .merged_rows import Computing
from .overrides import is_derive_hook, overrides_unknown_to
from .reference import together
from .state import config
from .state.state import State
from .subclasses.name_clashes import hint_on_num_samples, option
from .units import Job, Units, kept_rows

NO_SAMPLE_IDS = (
    "These rows have no sample ids, so that order depends on the ranks. Where an update does not have one row for each "
    "sample of its batch, pass owner=; with presharded=True or without tracking, pass index=."
)
_UNTRACKED = (
    "rows came on several ranks with nothing to say who they are, so samples that a DistributedSampler repeats as "
    "padding count twice, and the order of the rows depends on the number of ranks. Call update inside a loop over "
    "em.track(loader, metric), on this rank's own rows, without gathering them. If each rank has its own data, give "
    "track presharded=True. In Lightning, add the ExactEvaluation() callback instead. If you update after the loop, or "
    "a prefetcher is reading ahead of it, pass index= to update, with each sample's id. If you already use track, "
    "check that the metric exists before the loop begins, and that a module holds it directly or in a ModuleList or "
    "ModuleDict, not in a plain list or dict."
)


class Derived(NamedTuple):
    """The outcome of a `derive`, which each metric that it served keeps until its state changes."""

    state: State
    setting: tuple[Any, ...]  # all else that the ledgers depend on
    ledgers: list[Ledger]  # that of the state, then that of any reference
    units: Units  # with their weights, if they have any


class Evaluation(NamedTuple):
    data: Data | None  # None if no sample has arrived
    coverage: Coverage
    doubts: list[str]  # reasons why the value may not be that of one process
    marks: frozenset[str] = frozenset()
    arbitrary_order: bool = False  # whether several ranks hold rows that no id puts in order
    tracked_samples: int = 0  # how many samples the tracked batches held


def evaluate(metric: Any, state: State, peers: Peers) -> Evaluation:
    """Collective. Reconciles the ranks' states of an `ExactMetric`, checks what arrived, and derives the units."""
    setting, earlier = (peers.size, metric.sync_on_compute, option(metric, "duplicates")), metric._last_derived
    if earlier is not None and (earlier.state is not state or earlier.setting != setting):
        earlier = None
    # Metrics share a derive only if they are grouped alike on every rank. One that got no batch has formed no group.
    sharers = [metric] if earlier is not None else _sharers(metric, state)
    claim = fingerprint(str([config.call(*each._owner()) for each in sharers]))[:8] if peers.size > 1 else ""
    outcome = reconcile(state, peers, request(metric, peers, claim), earlier and earlier.ledgers[0])
    served = [metric] if outcome.summary.agreed[0] is None else sharers
    arbitrary_order, ledgers = _has_arbitrary_order(outcome), [outcome.ledger]
    if metric._has_reference:
        reference = reconcile(state.reference or State(), peers, request(metric, peers), earlier and earlier.ledgers[1])
        ledgers.append(reference.ledger)
        arbitrary_order |= _has_arbitrary_order(reference)
        outcome = together(reference, outcome, peers, metric._holds_rows)

    ledger, coverage, partial = outcome.ledger, outcome.coverage, Mark.PARTIAL in outcome.marks
    if metric._exact_watch is not None:
        unmerged = metric._exact_watch.doubts(metric, state, coverage.samples, peers)
        outcome = outcome._replace(warnings=outcome.warnings + unmerged)
    if (num_samples := option(metric, "num_samples")) is not None and not partial:
        coverage = _counted_against(outcome, num_samples, type(metric))
    doubts = _doubts_about_order(metric, outcome, coverage) if arbitrary_order else []
    so_undefined = f"so the result is {metric._empty_result}."
    if not ledger.rows:
        doubts.append(f"no sample has arrived on any rank since the last reset(), {so_undefined}")
        return Evaluation(None, coverage, outcome.warnings + doubts)

    job = Job(ledger, peers, served, partial=partial, arbitrary_order=arbitrary_order and not doubts)
    if not job.samples:
        doubts.append(f"every sample has the weight 0, {so_undefined}")
        return Evaluation(None, coverage, outcome.warnings + doubts)
    if earlier is not None and all(map(operator.is_, ledgers, earlier.ledgers)):
        units = earlier.units
    else:
        units = derived_units(metric, job)
        for each in served:
            each._note_derived(Derived(state, setting, ledgers, units))
    coverage = coverage._replace(skipped=units.skipped)
    about = outcome.marks, arbitrary_order, outcome.summary.covered
    return Evaluation(Data(job, units), coverage, outcome.warnings + doubts, *about)


def own_job(metric: Any, state: State) -> Job | None:
    """This rank's distinct rows, if it has any, without any check that they are all. Not collective."""
    peers, asked = Peers(ALONE), Request(id(metric), whole_job=False, keep_first=True)
    reference, rest = (reconcile(each, peers, asked) for each in (state.reference or State(), state))
    job = Job(together(reference, rest, peers, metric._holds_rows).ledger, peers, [metric])
    return job if job.samples else None


def request(metric: Any, peers: Peers, *claims: Any) -> Request:
    keep_first = option(metric, "duplicates") == "first"
    whole_job = metric.sync_on_compute or peers.size > 1
    return Request(id(metric), whole_job, keep_first, metric._tracked_path, claims, metric._without_copies)


def derived_units(metric: Any, job: Job) -> Units:
    """Collective. With weights, `derive_per_unit` is asked first, and the units that it gives get their weights."""
    if job.weighted and (units := metric._derive_weighted(job) or reusable_units(metric, job)) is not None:
        return units
    cls: Any = type(metric)
    if not is_derive_hook(cls):
        return kept_rows(job)
    # A built-in `derive`, such as `EpochMetric`'s, gives user code the whole job's rows. A user's may use `job.local`.
    with Computing(metric, has_merged=cls.derive.__module__.startswith("exactmetrics.")):
        return _checked(cls.derive(metric, job), cls)


def reusable_units(metric: Any, job: Job) -> Units | None:
    """Collective. Units that can be weighted, sliced and resampled without another `derive`, if the metric has any."""
    cls: Any = type(metric)
    if not metric._derives:
        units = kept_rows(job.with_weights())
    elif (
        overrides_unknown_to(cls, "derive_per_unit", ("derive",))
        or (units := metric.derive_per_unit(job.with_weights())) is None
    ):
        return None
    return with_weights(_checked(units, cls), job)


def _checked(units: Any, cls: type) -> Units:
    if not isinstance(units, Units):
        raise InputError(f"{cls.__name__}.derive returned a {type(units).__name__}; expected em.Units(...).")
    return units


def _sharers(metric: Any, state: State) -> list[Any]:
    """The metric, and the other members of its compute group that can use the result of its `derive`."""
    if len(group := metric._compute_group.members()) == 1 or (key := _derive_key(metric)) is None:
        return [metric]
    return [each for each in group if each is metric or (each._state is state and _derive_key(each) == key)]


def _derive_key(metric: Any) -> tuple[Any, ...] | None:
    key = metric.derive_key()
    if key is None or not metric.compute_with_cache or overrides_unknown_to(type(metric), "derive_key", ("derive",)):
        return None
    return type(metric).derive, metric.sync_on_compute, option(metric, "duplicates"), id(metric.process_group), key


def _counted_against(outcome: Reconciled, num_samples: int, cls: type) -> Coverage:
    """The coverage, if there are `num_samples` samples in all, or that many in each part or view."""
    ledger, samples = outcome.ledger, outcome.coverage.samples
    one_pass = ledger.mode != "tracked" or len({key[0] for key in ledger.streams}) == 1
    if samples == num_samples or (one_pass and set(ledger.samples) == {num_samples}):
        return outcome.coverage._replace(expected=samples)
    if ledger.mode == "tracked" and not ledger.has_ids and outcome.summary.covered == num_samples:
        # The rows are not the samples, but the tracked batches held that many samples.
        return outcome.coverage._replace(expected=num_samples)
    if samples < num_samples:
        fix = "Look for drop_last=True, a loop that ended early, or ids that repeat across ranks."
    elif len(ledger.samples) > 1:
        fix = f"They came in parts, views or passes of {list(ledger.samples[:8])} rows. Is a reset() missing?"
    else:
        fix = "Drop a sampler's padding with em.track or index=, and call reset() between epochs."
    raise CoverageError(f"num_samples is {num_samples}, but {samples} samples arrived. {fix}{hint_on_num_samples(cls)}")


def _has_arbitrary_order(outcome: Reconciled) -> bool:
    """Whether several ranks hold rows that no id puts in order."""
    if outcome.ledger.mode != "tracked" or outcome.ledger.has_ids:
        return Mark.UNGUARDED in outcome.marks
    holders = {id(report.origin): report.key[0] for report in outcome.summary.counted if report.samples}
    return len(holders) > len(set(holders.values()))


def _doubts_about_order(metric: Any, outcome: Reconciled, coverage: Coverage) -> list[str]:
    depends = type(metric).depends_on_order(metric)
    if Mark.UNGUARDED in outcome.marks:  # the padding is in doubt too, unless `num_samples` has held
        return [_UNTRACKED] if depends or coverage.expected is None else []
    if depends or (depends is None and outcome.ledger.keeps_rows and not metric._derives):
        return [f"its value can depend on the order of its rows. {NO_SAMPLE_IDS}"]
    return []
