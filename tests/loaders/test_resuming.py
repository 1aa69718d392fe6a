"""A loader saves and resumes as it would without us, and a metric restored with it goes on to the same bits."""

import copy
import itertools

import pytest
import torch
from accelerate import Accelerator
from accelerate.data_loader import prepare_data_loader, skip_first_batches
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, WeightedRandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

import exactmetrics as em
from tests.loaders.support import Buckets, Seen, generator, random_numbers, seed_all, seen

pytestmark = pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")

N = 23
ALL = list(range(N))


class Counting:
    """A sampler with a state of its own, and no rule that we know."""

    def __init__(self, items):
        self.items, self.given = items, 0

    def __len__(self):
        return len(self.items)

    def __iter__(self):
        while self.given < len(self.items):
            self.given += 1
            yield self.items[self.given - 1]
        self.given = 0

    def state_dict(self):
        return {"given": self.given}

    def load_state_dict(self, state):
        self.given = state["given"]


class Backwards(StatefulDistributedSampler):
    def __iter__(self):
        self.yielded, self.next_yielded = self.next_yielded or 0, None
        for index in list(DistributedSampler.__iter__(self))[::-1][self.yielded :]:
            self.yielded += 1
            yield index


def stateful(batch_size=3, **options):
    return StatefulDataLoader(ALL, batch_size, **options)


def prepared(ranks, rank, shuffle=False, stateful=True, **options):
    Accelerator(cpu=True)
    loader = DataLoader(ALL, 3, shuffle=shuffle, **options)
    return prepare_data_loader(
        loader, None, ranks, rank, use_seedable_sampler=shuffle, data_seed=5, use_stateful_dataloader=stateful
    )


LOADERS = {
    "sequential": lambda ranks, rank, **more: stateful(**more),
    "shuffled": lambda ranks, rank, **more: stateful(shuffle=True, generator=generator(), **more),
    "distributed": lambda *job, **more: stateful(sampler=DistributedSampler(ALL, *job), **more),
    "stateful distributed": lambda *job, **more: stateful(sampler=StatefulDistributedSampler(ALL, *job), **more),
    "unbatched": lambda *job, **more: stateful(None, sampler=StatefulDistributedSampler(ALL, *job), **more),
    "subclass": lambda *job, **more: stateful(sampler=Backwards(ALL, *job), **more),
    "buckets": lambda *job, **more: stateful(1, batch_sampler=Buckets(DistributedSampler(ALL, *job), 3), **more),
    "by hand": lambda ranks, rank, **more: stateful(sampler=ALL[rank::ranks], **more),
    "own state": lambda ranks, rank, **more: stateful(sampler=Counting(ALL[::-1]), **more),
    "own state, in batches": lambda ranks, rank, **more: stateful(
        1, batch_sampler=Counting(list(BatchSampler(ALL[::-1], 3, False))), **more
    ),
    "accelerate": prepared,
    "accelerate, shuffled": lambda *job, **more: prepared(*job, shuffle=True, **more),
}
WORKERS = {
    "none": {},
    "workers": {"num_workers": 2},
    "persistent": {"num_workers": 1, "persistent_workers": True},
    "rare snapshots": {"num_workers": 1, "snapshot_every_n_steps": 2},
}


def comparable(state):
    if isinstance(state, dict):
        return {key: comparable(value) for key, value in state.items()}
    return state.tolist() if isinstance(state, torch.Tensor) else state


def feed(batches, metric):
    for rows in batches:
        rows = torch.as_tensor(rows).reshape(-1)
        metric.update(rows, rows)
        yield rows.tolist()


def history(make_loader, tracked):
    """The batches and states of a pass that is interrupted and resumed, and of the next pass."""
    seed_all(0)
    events = []

    def run(loader, steps=None):
        metric = Seen()
        for batch in itertools.islice(feed(em.track(loader, metric) if tracked else loader, metric), steps):
            events.append((batch, comparable(loader.state_dict())))
        events.append((comparable(loader.state_dict()), random_numbers()))

    run(first := make_loader(), 3)
    (second := make_loader()).load_state_dict(copy.deepcopy(first.state_dict()))
    run(second)
    run(second)
    return events


CASES = [(name, "none") for name in LOADERS] + [
    ("shuffled", "workers"),
    ("stateful distributed", "persistent"),
    ("stateful distributed", "rare snapshots"),
    ("own state, in batches", "persistent"),
    ("buckets", "rare snapshots"),
    ("accelerate", "workers"),
]


@pytest.mark.parametrize(("name", "workers"), CASES)
def test_states_and_batches_are_those_of_an_untracked_loader(name, workers):
    def make_loader():
        return LOADERS[name](2, 1, **WORKERS[workers])

    assert history(make_loader, tracked=True) == history(make_loader, tracked=False)


def test_so_they_are_with_a_random_sampler_that_must_be_listed():
    def make_loader():
        return stateful(sampler=WeightedRandomSampler([1.0] * N, 30, generator=generator()))

    assert history(make_loader, tracked=True) == history(make_loader, tracked=False)


def interrupted(make_loader, metric, steps=3, **options):
    """The loader's state after some steps, and the loop, which is still open."""
    loader = make_loader()
    loop = feed(em.track(loader, metric, **options), metric)
    assert len(list(itertools.islice(loop, steps))) == steps
    return copy.deepcopy(loader.state_dict()) if isinstance(loader, StatefulDataLoader) else None, loop


def resumed(make_loader, state, metric, **options):
    loader = make_loader()
    loader.load_state_dict(state)
    list(feed(em.track(loader, metric, **options), metric))
    return seen(metric), metric.coverage().samples


@pytest.mark.parametrize("stored_by", ["snapshot", "state_dict", "the same metric"])
@pytest.mark.parametrize("name", LOADERS)
def test_a_restored_metric_goes_on_to_the_whole_dataset(name, stored_by):
    def run(rank):
        def make_loader():
            return LOADERS[name](2, rank)

        metric, restored = Seen(), Seen()
        state, loop = interrupted(make_loader, metric)
        if stored_by == "snapshot":
            restored.restore(metric.snapshot())
        elif stored_by == "state_dict":
            metric.persistent(True), restored.persistent(True)
            restored.load_state_dict(metric.state_dict())
        loop.close()
        return resumed(make_loader, state, metric if stored_by == "the same metric" else restored)

    assert em.testing.simulate(2, run) == [(ALL, N)] * 2


@pytest.mark.parametrize("steps", [1, 3, 4])
@pytest.mark.parametrize("name", ["stateful distributed", "accelerate, shuffled"])
def test_resuming_twice_on_real_processes_with_workers_and_trimming(pool, name, steps):
    def run(rank):
        def make_loader(state=None):
            loader = LOADERS[name](2, rank, num_workers=1)
            loader.load_state_dict(state or {})
            return loader

        state, metric = None, Seen()
        for count in (1, steps - 1)[: min(steps, 2)]:
            state, loop = interrupted(lambda state=state: make_loader(state), metric, count, trim=True)
            snapshot = metric.snapshot()
            (metric := Seen()).restore(snapshot)
            loop.close()
        if steps == 4 and name.startswith("accelerate"):  # it knows that the pass is over, and would begin another
            return seen(metric), metric.coverage().samples
        return resumed(make_loader, state, metric, trim=True)

    assert pool.run(2, run) == [(ALL, N)] * 2


def test_a_metric_that_was_not_restored_warns():
    def run(rank):
        def make_loader():
            return LOADERS["stateful distributed"](2, rank)

        return resumed(make_loader, interrupted(make_loader, Seen())[0], Seen())

    with pytest.warns(em.InexactWarning, match="5 of the sampler's 23.*resumed from a checkpoint"):
        em.testing.simulate(2, run)


def test_so_it_does_if_the_loop_never_asks_beyond_its_last_batch():
    loader, metric = stateful(), Seen()
    loader.load_state_dict(interrupted(stateful, Seen())[0])
    loader.state_dict()  # makes the loader's iterator before we see it
    batches = feed(em.track(loader, metric), metric)
    assert [next(batches)[0] for _ in range(5)] == [9, 12, 15, 18, 21]
    with pytest.warns(em.InexactWarning, match="14 of the sampler's 23"):
        metric.compute()


def test_a_metric_from_another_moment_is_noticed():
    def resume_with_metric_after(steps):
        earlier, metric = Seen(), Seen()
        _, loop = interrupted(stateful, earlier, steps)
        metric.restore(earlier.snapshot())
        loop.close()
        resumed(stateful, interrupted(stateful, Seen(), 3)[0], metric)

    with pytest.warns(em.InexactWarning, match="same moment"):
        resume_with_metric_after(2)
    with pytest.raises(em.CoverageError, match="same moment"):
        resume_with_metric_after(4)


@pytest.mark.parametrize("shuffle", [False, True])
def test_accelerates_skip_first_batches(shuffle):
    def run(rank):
        metric, restored = Seen(), Seen()
        _, loop = interrupted(lambda: prepared(2, rank, shuffle, stateful=False), metric)
        restored.restore(metric.snapshot())
        loop.close()
        rest = skip_first_batches(prepared(2, rank, shuffle, stateful=False), 3)
        assert len(list(feed(em.track(rest, restored), restored))) == 1
        return seen(restored)

    assert em.testing.simulate(2, run) == [ALL] * 2


def test_a_presharded_stream_resumes():
    class Stream(torch.utils.data.IterableDataset):
        def __init__(self, rank):
            self.rank = rank

        def __iter__(self):
            return iter(ALL[self.rank :: 2])

    def run(rank):
        metric, restored = em.MeanAbsoluteError(), em.MeanAbsoluteError()
        loader = StatefulDataLoader(Stream(rank), 3)
        for rows in itertools.islice(em.track(loader, metric, presharded=True), 2):
            metric.update(rows, 0 * rows)
        restored.restore(metric.snapshot())
        state, loader = loader.state_dict(), StatefulDataLoader(Stream(rank), 3)
        loader.load_state_dict(state)
        for rows in em.track(loader, restored, presharded=True):
            restored.update(rows, 0 * rows)
        return restored.compute().item()

    assert em.testing.simulate(2, run) == [11, 11]


def test_a_sampler_that_was_given_its_state_directly_keeps_its_padding_apart():
    sampler, metric = StatefulDistributedSampler(ALL, 2, 1, shuffle=False), Seen(sync_on_compute=False)
    sampler.load_state_dict({"yielded": 9})
    assert list(feed(em.track(DataLoader(ALL, 3, sampler=sampler), metric), metric)) == [[19, 21, 0]]
    assert seen(metric) == [19, 21]
