"""A prefetcher around `track` ends in an error or a warning that names reading ahead."""

import collections
import itertools
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
from torch.utils.data import DistributedSampler

import exactmetrics as em
from tests.loaders.support import Seen, numbers


def ahead(batches, depth):
    waiting = collections.deque()
    for batch in batches:
        waiting.append(batch)
        if len(waiting) > depth:
            yield waiting.popleft()
    yield from waiting


class Preloading:
    """Like the prefetchers that copy the next batch to a device."""

    def __init__(self, loader):
        self.batches = iter(loader)
        self.next = next(self.batches, None)

    def __iter__(self):
        return self

    def __next__(self):
        batch, self.next = self.next, next(self.batches, None)
        if batch is None:
            raise StopIteration
        return batch


def by_length(loader, depth):
    """Never asks beyond the last batch, so the tracked loop is still open during the last updates."""
    batches = iter(loader)
    yield from ahead(itertools.islice(batches, len(loader)), depth)


def in_a_thread(loader, on_time=0):
    """Gets ahead of the loop only after `on_time` batches, and is not at its end before the last update."""
    batches = iter(loader)
    with ThreadPoolExecutor(1) as thread:
        loaded = (thread.submit(next, batches).result() for _ in range(len(loader)))
        yield from itertools.islice(loaded, on_time)
        yield from ahead(loaded, 1)


PREFETCHERS = {
    "generator": lambda loader: ahead(loader, 1),
    "deep generator": lambda loader: ahead(loader, 2),
    "class": Preloading,
    "list": list,
    "by length": lambda loader: by_length(loader, 1),
    "deep, by length": lambda loader: by_length(loader, 2),
    "thread": in_a_thread,
    "thread that starts slowly": lambda loader: in_a_thread(loader, 1),
}


def run_loop(size, ranks, body, wrap=iter, make_metric=em.SumMetric, **options):
    def run(rank):
        metric, sampler = make_metric(), DistributedSampler(range(size), ranks, rank)
        for step, rows in enumerate(wrap(em.track(numbers(size, sampler=sampler), metric, **options))):
            body(metric, step, rows)
        return metric.compute().tolist()

    return em.testing.simulate(ranks, run)


@pytest.mark.parametrize("trim", [False, True])
@pytest.mark.parametrize(("size", "ranks"), [(24, 2), (23, 2), (17, 2), (34, 3)])
@pytest.mark.parametrize("name", PREFETCHERS)
def test_it_is_named(name, size, ranks, trim):
    with warnings.catch_warnings(), pytest.raises((em.ExactMetricsError, em.InexactWarning), match="reading ahead"):
        warnings.simplefilter("error", em.InexactWarning)
        run_loop(size, ranks, lambda metric, _, rows: metric.update(rows, rows), PREFETCHERS[name], Seen, trim=trim)


def in_halves(metric, step, rows):
    for half in rows.split(2):
        metric.update(half)


def test_it_is_named_in_a_loop_with_several_updates_for_each_batch():
    with pytest.warns(em.InexactWarning, match="reading ahead"):
        run_loop(32, 2, in_halves, PREFETCHERS["by length"], trim=True)


@pytest.mark.parametrize("name", PREFETCHERS)
def test_ids_work_with_any(name):
    assert run_loop(23, 2, lambda metric, _, rows: metric.update(rows, index=rows), PREFETCHERS[name]) == [253] * 2


@pytest.mark.parametrize("body", [lambda metric, _, rows: metric.update(rows), in_halves])
def test_leaving_out_a_warm_up_batch_is_no_lag(body):
    warm_up = list(DistributedSampler(range(23), 1, 0))[:8]
    results = run_loop(23, 2, lambda metric, step, rows: step and body(metric, step, rows), trim=True)
    assert results == [253 - sum(warm_up)] * 2


def test_updates_from_other_threads_that_the_loop_waits_for_are_no_lag():
    with ThreadPoolExecutor(2) as threads:
        assert run_loop(24, 1, lambda metric, _, rows: list(threads.map(metric.update, rows.split(2)))) == [276]
