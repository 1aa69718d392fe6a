"""Draws whole evaluation programs, runs them on simulated ranks, and says what plain Python makes of them.

A sample is a number i. It has one row, or `1 + i % 3` rows in the loops that unpack it, and each row has a score and a
label. The oracle lists the rows of each sample once.
"""

import random
import warnings
from dataclasses import dataclass

import torch
from accelerate.data_loader import BatchSamplerShard
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset, RandomSampler, Subset

import exactmetrics as em

PADDING_SAMPLERS = ["distributed", "replicas", "accelerate", "lightning"]
OWN_DATA = ["own list", "own subset", "own stream"]
SHARDINGS = ["unsharded", "by hand", *PADDING_SAMPLERS, "distributed", *OWN_DATA]
COLLATES = ["default", "default", "default", "custom", "sorts", "sorts all but names", "drops"]
LINED_UP = ["plain", "views", "ragged", "nodes with owner", "filter with owner", "sort with owner"]
LOOPS = [*LINED_UP, "filter", "route", "sort", "split", "each sample", "nodes", "gather"]
FAULTS = ["one rank leaves", "second pass", "rebuilt second pass", "retry", "drop_last"]
EVENTS = [None, None, None, "peek", "running value", "auxiliary loader", "all leave", "snapshot", *FAULTS]


@dataclass(frozen=True)
class Program:
    samples: int
    ranks: int
    batch_size: int
    sharding: str
    shuffle: bool
    collate: str
    loop: str
    event: str | None
    metric: str
    labels: str
    trim: bool
    presharded: bool

    @classmethod
    def draw(cls, seed):
        rng = random.Random(seed)
        sharding, loop = rng.choice(SHARDINGS), rng.choice(LOOPS)
        ranks = rng.choice([2, 4] if sharding == "replicas" else [1, 2, 2, 3, 4])
        samples = rng.choice([rng.randint(1, 8), rng.randint(9, 40)])
        if loop == "gather":  # it is recognised by the rows that ranks of different shards have in common
            sharding, samples = rng.choice(["distributed", "lightning"]), max(samples, 3 * ranks)
        collate, metric = rng.choice(COLLATES), rng.choice(["counts", "counts", "sum", "rows"])
        if metric == "rows" and loop == "ragged":  # `Collect` keeps a list as it is
            metric = "counts"
        elif metric == "rows" and loop == "sort":  # it is recognised by finding the same rows in the batch
            collate = rng.choice(COLLATES[3:])
        # A false presharded=True is recognised by rows that the ranks have in common.
        may_claim = sharding not in ("unsharded", "replicas") or (loop == "plain" and collate == "default")
        return cls(
            samples=samples,
            ranks=ranks,
            batch_size=rng.randint(1, 7),
            sharding=sharding,
            shuffle=rng.random() < 0.4,
            collate=collate,
            loop=loop,
            event=rng.choice(EVENTS),
            metric=metric,
            labels=rng.choice(["constant", "sorted", "scattered"]),
            trim=rng.random() < 0.6,
            presharded=may_claim and rng.random() < (0.8 if sharding in OWN_DATA else 0.05),
        )

    # The data.

    def label(self, i):
        return {"constant": 0, "sorted": 2 * i // self.samples, "scattered": i * 7 % 11 % 3}[self.labels]

    def scores(self, i):
        """Those of a sample's rows. No two rows have the same whole part, and all add up without rounding."""
        rows = 1 + i % 3 if self.loop in ("ragged", "nodes", "nodes with owner") else 1
        return [4 * i + row + (hash((i, row)) % 2**19 * 2 + 1) / 2**20 for row in range(rows)]

    def keeps(self, i):
        filters = self.loop in ("filter", "filter with owner", "route")
        return not (filters and i * 5 % 7 < 3) and not (self.collate == "drops" and i % 4 == 1)

    def loses_samples(self):
        return not all(map(self.keeps, range(self.samples)))

    def oracle(self, samples):
        views = 2 if self.loop == "views" else 1
        return [score for i in sorted(samples) if self.keeps(i) for score in self.scores(i) * views]

    # The loader.

    def loader(self, rank, batch_size=None):
        size, data, sampler = batch_size or self.batch_size, list(range(self.samples)), None
        drop_last, generator = self.event == "drop_last", torch.Generator().manual_seed(0)
        options = {} if self.collate == "default" else {"collate_fn": self.collated}
        if self.sharding == "accelerate":
            order = RandomSampler(data, generator=generator) if self.shuffle else range(self.samples)
            split = self.samples % 2 == 1
            batches = BatchSampler(order, size * self.ranks if split else size, drop_last)
            return DataLoader(data, batch_sampler=BatchSamplerShard(batches, self.ranks, rank, split), **options)
        if self.sharding == "distributed":
            sampler = DistributedSampler(data, self.ranks, rank, self.shuffle)
        elif self.sharding == "replicas":
            sampler = DistributedSampler(data, self.ranks // 2, rank // 2, self.shuffle)
        elif self.sharding == "lightning":
            order = RandomSampler(data, generator=generator) if self.shuffle else range(self.samples)
            sampler = DistributedSamplerWrapper(order, self.ranks, rank, shuffle=False)
        elif self.sharding == "by hand":
            sampler = data[rank :: self.ranks]
        elif self.sharding == "own stream":
            data = Stream(data[rank :: self.ranks])
        elif self.sharding != "unsharded":
            own = data[rank :: self.ranks]
            data = own if self.sharding == "own list" else Subset(data, own)
        elif self.shuffle:
            sampler = RandomSampler(data, generator=generator.manual_seed(rank))
        return DataLoader(data, size, sampler=sampler, drop_last=drop_last, **options)

    def collated(self, samples):
        names = [str(i) for i in samples]
        if self.collate == "drops":
            samples = [i for i in samples if i % 4 != 1]
        elif self.collate.startswith("sorts"):
            samples = sorted(samples, key=lambda i: (i * 5 % 13, -i))
        scores = torch.tensor([self.scores(i)[0] for i in samples], dtype=torch.float64)
        batch = {"samples": torch.tensor(samples, dtype=torch.int64), "scores": scores}
        return {**batch, "names": names} if self.collate == "sorts all but names" else batch

    def is_padded(self):
        if self.sharding not in PADDING_SAMPLERS:
            return False
        shards = range(0, self.ranks, 2 if self.sharding == "replicas" else 1)
        return sum(len(batch) for rank in shards for batch in self.loader(rank).batch_sampler) > self.samples

    def is_correct(self):
        """Whether the manual promises the right value, without a warning."""
        several = self.ranks > 1
        if self.event in FAULTS or (self.loop == "gather" and several):
            return False
        if self.metric == "sum" and (self.samples < 9 or self.batch_size < 3) and self.loses_samples():
            return False  # one value for a batch of several might be their mean
        if self.metric == "sum" and self.loop == "each sample" and self.collate == "drops":
            return False  # and so might two
        if self.presharded:
            disjoint = self.sharding in (*OWN_DATA, "by hand") or (not several and self.sharding == "unsharded")
            return disjoint and not (self.metric == "rows" and several) and self.event != "all leave"
        if self.sharding == "own stream" or (self.sharding in OWN_DATA and several):
            return False
        if self.event == "all leave" and (self.sharding not in ("distributed", "replicas") or self.steps(0) < 3):
            return False
        lined_up = self.loop in LINED_UP and self.collate in ("default", "custom")
        return lined_up or (self.metric != "rows" and (self.trim or not self.is_padded()))

    def steps(self, rank):
        return sum(1 for _ in self.loader(rank))

    # The loop.

    def update(self, metric, samples):
        def feed(rows, **keywords):
            scores = torch.tensor([score for i in rows for score in self.scores(i)], dtype=torch.float64)
            labels = torch.tensor([self.label(i) for i in rows for _ in self.scores(i)], dtype=torch.int64)
            give(scores, labels, **keywords)

        def give(scores, labels, **keywords):
            if self.metric == "counts":
                metric.update(scores, labels, **keywords)
            elif self.metric == "rows":
                metric.update(score=scores, target=labels, **keywords)
            else:
                metric.update(scores[0] if self.loop == "each sample" else scores, **keywords)

        places = range(len(samples))
        kept = [place for place in places if self.keeps(samples[place])]
        order = sorted(places, key=lambda place: (samples[place] * 3 % 11, -samples[place]))
        if self.loop in ("plain", "nodes"):
            feed(samples)
        elif self.loop == "views":
            feed(samples)
            feed(samples)
        elif self.loop == "ragged":
            scores = [torch.tensor(self.scores(i), dtype=torch.float64) for i in samples]
            give(scores, [torch.full((len(self.scores(i)),), self.label(i)) for i in samples])
        elif self.loop == "nodes with owner":
            feed(samples, owner=[place for place in places for _ in self.scores(samples[place])])
        elif self.loop in ("filter with owner", "sort with owner"):
            owner = kept if self.loop == "filter with owner" else order
            feed([samples[place] for place in owner], owner=owner)
        elif self.loop in ("filter", "sort") or (self.loop == "route" and kept):
            feed([samples[place] for place in (order if self.loop == "sort" else kept)])
        elif self.loop in ("split", "each sample"):
            size = 2 if self.loop == "split" else 1
            for start in range(0, len(samples), size):
                feed(samples[start : start + size])
        elif self.loop == "gather":
            feed(em.all_gather(torch.tensor(samples, dtype=torch.int64)).tolist())

    def evaluate(self, rank, seen):
        make = {"counts": Histogram, "sum": em.SumMetric, "rows": em.Collect}[self.metric]
        metric, loader = make(), self.loader(rank)

        def tracked(loader):
            return em.track(loader, metric, trim=self.trim, presharded=self.presharded)

        def run(loader, steps=None):
            for step, batch in enumerate(tracked(loader)):
                if step == steps:
                    break
                samples = (batch["samples"] if isinstance(batch, dict) else batch).tolist()
                seen.update(samples)
                self.update(metric, samples)
                if self.event == "running value" and self.sharding in ("distributed", "replicas", "lightning"):
                    with warnings.catch_warnings():
                        warnings.filterwarnings("ignore", ".*no sample has arrived")
                        metric.compute()

        if self.event == "peek" and rank == 0:
            next(iter(tracked(loader)), None)
            loader = self.loader(rank)  # a random sampler has moved on
        elif self.event == "auxiliary loader":
            list(em.track(DataLoader(range(5), 2), metric))
        elif self.event == "retry":
            run(self.loader(rank, self.batch_size + 1), steps=1)
        leaves = self.event == "all leave" or (self.event == "one rank leaves" and rank == self.ranks - 1 > 0)
        run(loader, 1 + (self.event == "all leave") if leaves else None)
        if self.event in ("second pass", "rebuilt second pass"):
            run(loader if self.event == "second pass" else self.loader(rank))
        if self.event == "snapshot":
            stored, metric = metric.snapshot(), make()
            metric.restore(stored)
        return metric.compute()

    def outcome(self):
        """Whether every rank got the oracle's value, and the errors and warnings that were given."""
        seen, complaints = set(), []

        def run(rank):
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                try:
                    return self.evaluate(rank, seen)
                except em.ExactMetricsError as error:
                    complaints.append(str(error))
                finally:
                    complaints.extend(str(warning.message) for warning in caught)

        values = em.testing.simulate(self.ranks, run)
        rows = self.oracle(seen if self.event == "all leave" else range(self.samples))
        if not rows:  # NaN is the right value, and comes with a warning
            return True, []
        if self.metric == "rows":
            right = [value is not None and "score" in value and value["score"].tolist() == rows for value in values]
            if self.presharded:  # one process, and no ids: the order is the loop's own
                right = [
                    value is not None and "score" in value and sorted(value["score"].tolist()) == sorted(rows)
                    for value in values
                ]
        else:
            expected = (
                sum(rows)
                if self.metric == "sum"
                else [[int(score) for score in rows].count(row) for row in range(Histogram.SIZE)]
            )
            right = [value is not None and value.tolist() == expected for value in values]
        return all(right), complaints


class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


class Histogram(em.ExactMetric):
    """How often each row counted."""

    SIZE = 164

    def contribute(self, preds, target):
        return {"rows": em.Count(preds.long(), self.SIZE)}

    def finish(self, data):
        return data["rows"]
