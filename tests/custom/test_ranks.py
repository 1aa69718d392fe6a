"""On several ranks, a subclass of `em.Metric` gives the value of one process, or one warning with a fix that works."""

import dataclasses
from collections import UserDict, namedtuple
from types import SimpleNamespace

import pytest
import torch
import torchmetrics
from torch.utils.data import DataLoader

import exactmetrics as em
from exactmetrics.testing import simulate
from tests.custom.subclasses import (
    PREDS,
    SIZE,
    TARGET,
    Accuracy,
    Counts,
    Holder,
    Lists,
    PythonNumbers,
    SquaredError,
    fed,
    loader,
    on,
    one_process,
    ours,
    pair,
    stock,
    with_warnings,
)
from tests.frameworks.modules import Trainable, agreed, module, trainer
from tests.helpers import assert_close, bits

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def values(ranks, make, arguments=pair, call="update", trim=False, **options):
    def run(rank):
        return bits(fed(make(), loader(rank, ranks, **options), arguments, call, trim=trim).compute())

    return simulate(ranks, run)


@pytest.mark.parametrize("body", [Counts, PythonNumbers, Lists, Holder])
@pytest.mark.parametrize(
    ("ranks", "size", "options"),
    [
        (1, SIZE, {"shuffle": True}),
        (2, SIZE, {}),
        (3, SIZE, {"shuffle": True, "batch_size": 2}),
        (4, 21, {"call": "forward"}),
        (2, SIZE, {"trim": True, "call": "forward"}),
        (3, 7, {"batch_size": 1}),
        (5, 3, {}),
    ],
)
def test_the_bits_of_one_process(body, ranks, size, options):
    assert values(ranks, lambda: ours(body), size=size, **options) == [bits(one_process(body, size))] * ranks


@pytest.mark.parametrize("body", [Counts, Lists, Holder, SquaredError])
def test_replicas_count_once(body):
    def run(rank):
        return bits(fed(ours(body), DataLoader(range(SIZE), 5)).compute())

    assert simulate(3, run) == [bits(one_process(body))] * 3


def test_shards_of_replicas():
    results = simulate(4, lambda rank: bits(fed(ours(Lists), loader(rank // 2, 2)).compute()))
    assert results == [bits(one_process(Lists))] * 4


def test_other_samples_do_not_pass_for_replicas():
    def run(rank, **tracking):
        return fed(ours(Counts), DataLoader(range(rank, 22, 2), 5), **tracking).compute()

    with pytest.raises(em.CoverageError, match="presharded=True"):
        simulate(2, run)
    assert bits(simulate(2, lambda rank: run(rank, presharded=True))) == [bits(one_process(Counts, 22))] * 2


def test_a_samplers_own_order_is_kept():
    order = torch.argsort(PREDS).tolist()
    assert fed(ours(Lists), DataLoader(range(SIZE), 5, sampler=order)).compute()[0].tolist() == sorted(PREDS.tolist())


def test_epochs_running_values_and_local_states():
    def run(rank):
        metric, results = ours(Holder), []
        for _ in range(2):
            for rows in em.track(loader(rank, 2), metric):
                metric.update(*pair(rows))
                metric.compute()
            results += [bits(metric.to("cpu").compute()), bits(metric.compute())]
            assert metric.own.total == 12 - rank
            metric.reset()
        return results

    assert simulate(2, run) == [[bits(one_process(Holder))] * 4] * 2


class Forms:
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.add_state("joined", [], dist_reduce_fx="cat")
        self.add_state("batches", [], dist_reduce_fx=None)

    def update(self, preds, target):
        self.columns = 2
        self.joined.append(preds)
        self.batches.append(preds)

    def compute(self):
        return self.joined, list(self.batches), self.columns


def test_lists_come_as_in_one_process():
    assert values(2, lambda: ours(Forms)) == [bits((PREDS.split(5), PREDS.split(5), 2))] * 2
    assert values(3, lambda: ours(Forms), size=2) == [bits((list(PREDS[:2]), list(PREDS[:2]), 2))] * 3


def test_a_compute_that_needs_the_tensor_of_the_stock_sync():
    class Synced(Forms):
        def compute(self):
            return self.joined.cumsum(0)

    assert values(2, lambda: ours(Synced)) == [bits(PREDS.cumsum(0))] * 2


def test_a_compute_that_needs_the_list_and_resets():
    class Resetting(Forms):
        def compute(self):
            joined = torch.cat(self.joined)
            self.reset()
            return joined

    def run(rank):
        metric = ours(Resetting)
        return [bits(fed(metric, loader(rank, 2)).compute()) for _ in range(2)], metric.joined

    assert simulate(2, run) == [([bits(PREDS)] * 2, [])] * 2


def test_sync_by_hand_and_on_each_step():
    def run(rank):
        metric = ours(Counts, dist_sync_on_step=True)
        steps = [metric(*pair(rows))["classes"].sum().item() for rows in em.track(loader(rank, 2), metric)]
        with metric.sync_context():
            total = metric.total.item()
        return steps, total, metric.total.item()

    assert simulate(2, run) == [([12, 12, 5], SIZE, 12), ([12, 12, 5], SIZE, 11)]


# Arguments.

Pair = namedtuple("Pair", "preds target")


@dataclasses.dataclass(frozen=True)
class Output:
    preds: torch.Tensor
    target: torch.Tensor


def unpacking(read):
    class Unpacking(Counts):
        def update(self, *args):
            super().update(*map(torch.as_tensor, read(*args)))

    return lambda: ours(Unpacking)


@pytest.mark.parametrize(
    ("pack", "read"),
    [
        (lambda p, t: [{"a": {"p": p}, "t": t, "mode": "val"}, 0.5, 2, None], lambda d, *_: (d["a"]["p"], d["t"])),
        (lambda p, t: [(p, t)], lambda both: both),
        (lambda p, t: [Pair(p, t)], lambda both: (both.preds, both.target)),
        (lambda p, t: [Output(p, t)], lambda both: (both.preds, both.target)),
        (lambda p, t: [UserDict(p=p, t=t)], lambda both: (both.data["p"], both["t"])),
        (lambda p, t: [p.numpy(), t.tolist()], lambda p, t: (p, t)),
        (lambda p, t: [list(map(Output, p, t))], lambda rows: ([x.preds for x in rows], [x.target for x in rows])),
    ],
)
def test_padding_is_cut_from_any_container(pack, read):
    assert values(2, unpacking(read), lambda rows: pack(*pair(rows))) == [bits(one_process(Counts))] * 2


@pytest.mark.parametrize(
    ("pack", "read", "batch_size", "message"),
    [
        (lambda p, t: [SimpleNamespace(p=p, t=t)], lambda x: (x.p, x.t), 5, r"`args\[0\]` is a SimpleNamespace"),
        (
            lambda p, t: [p, t, p.repeat(7)[:7]],
            lambda p, t, _: (p, t),
            5,
            "has 7 rows where the other arguments have 5",
        ),
        (lambda p, t: [p[None], t[None]], lambda p, t: (p[0], t[0]), 5, "This update has 1 rows"),
        (lambda p, t: [[p, t]], lambda both: both, 2, "either could be the samples"),
    ],
)
def test_what_cannot_be_cut_needs_trim(pack, read, batch_size, message):
    def run(trim):
        return values(2, unpacking(read), lambda rows: pack(*pair(rows)), trim=trim, batch_size=batch_size)

    with pytest.raises(em.InputError, match=f"{message}.*trim=True"):
        run(trim=False)
    assert run(trim=True) == [bits(one_process(Counts))] * 2


class Told:
    def __init__(self):
        super().__init__()
        self.add_state("total", torch.tensor(0), dist_reduce_fx="sum")

    def update(self, size, preds=None):
        self.total += size

    def compute(self):
        return self.total


@pytest.mark.parametrize("arguments", [lambda rows: [len(rows)], lambda rows: [len(rows), PREDS[rows]]])
def test_a_number_for_the_whole_batch_needs_trim(arguments):
    for _, (message,) in simulate(2, lambda rank: with_warnings(fed(ours(Told), loader(rank, 2), arguments))):
        assert "`size` stood for a whole batch" in message
        assert "trim=True" in message
    assert values(2, lambda: ours(Told), arguments, trim=True) == [bits(torch.tensor(SIZE))] * 2


def test_owner():
    def run(rank):
        metric = ours(Lists)
        for rows in em.track(loader(rank, 2), metric):
            order = torch.argsort(PREDS[rows])
            metric.update(*pair(rows[order]), owner=order)
        return bits(metric.compute())

    assert simulate(2, run) == [bits(one_process(Lists))] * 2


# Warnings.


def with_state(default, reduction, change, read=lambda state: state):
    class Mine:
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            self.add_state("state", default(), dist_reduce_fx=reduction)

        def update(self, preds, target):
            self.state = change(self.state, preds)

        def compute(self):
            return read(self.state)

    return Mine


def zero():
    return torch.tensor(0.0)


class Batches(Told):
    def update(self, preds, target):
        self.total += 1


class Attribute(Counts):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.seen = {"rows": 0}

    def update(self, preds, target):
        super().update(preds, target)
        self.seen["rows"] += len(preds)

    def compute(self):
        return self.correct / self.seen["rows"]


@pytest.mark.parametrize(
    ("body", "reason", "reduce"),
    [
        (SquaredError, "`error` is a sum of floats", True),
        (with_state(zero, "sum", lambda s, p: s + (p * 2**23).round().sum()), "`state` is a sum of floats", True),
        (with_state(lambda: torch.zeros(2**16 + 1), "sum", lambda s, p: s + p.sum(), torch.max), "of floats", False),
        (Batches, "`total` counts the calls of update", False),
        (with_state(zero, "mean", lambda s, p: s + p.sum()), "`state` is averaged", False),
        (with_state(zero, lambda x: x.sum(0), lambda s, p: s + p.sum()), "`state` has a dist_reduce_fx", False),
        (with_state(zero, None, lambda s, p: s + p.sum(), torch.sum), "`state` is a tensor without", False),
        (with_state(list, None, lambda s, p: [*s, p.sum()], sum), "`state` cannot be put in sample order", False),
        (with_state(list, None, lambda s, p: [*s, p][:2], torch.cat), "`state` cannot be put in sample order", False),
        (Attribute, "update changes `seen`, which is not a state", False),
    ],
)
def test_one_warning_with_a_fix_that_works(body, reason, reduce):
    for _, (message,) in simulate(2, lambda rank: with_warnings(fed(ours(body), loader(rank, 2)))):
        assert reason in message
        assert message.endswith(f"em.Exact({body.__name__}(...){', reduce=True' * reduce}).")
    options = {"reduce": True} if reduce else {}
    alone, *others = (values(ranks, lambda: em.Exact(ours(body), **options)) for ranks in (1, 3))
    assert others == [alone * 3]


@pytest.mark.parametrize(
    ("arguments", "read", "name"),
    [
        (lambda rows: [PREDS[rows].sum()], lambda loss: loss, "args[0]"),
        (lambda rows: [PREDS[rows], len(rows)], lambda preds, size: preds.mean() * size, "args[1]"),
        (lambda rows: [Output(*pair(rows))], lambda output: output.preds.sum(), "args[0]"),
    ],
)
def test_the_fix_names_the_arguments_that_exact_could_not_split(arguments, read, name):
    class Loss(with_state(zero, "sum", None)):
        def update(self, *args):
            self.state += read(*args)

    for _, (message,) in simulate(2, lambda rank: with_warnings(fed(ours(Loss), loader(rank, 2, 20), arguments))):
        assert f"a row for each sample in place of `{name}`, and use em.Exact(Loss(...), reduce=True)." in message


def test_forward_without_a_full_state_update():
    def quick(body):
        return ours(type("Quick", (body,), {"full_state_update": False}))

    assert values(2, lambda: quick(Lists), call="forward", shuffle=True) == [bits(one_process(Lists))] * 2
    for _, (message,) in simulate(2, lambda rank: with_warnings(fed(quick(Counts), loader(rank, 2), call="forward"))):
        assert "forward adds the default of `smoothed` once for each batch" in message
    assert values(2, lambda: em.Exact(quick(Counts), reduce=True), call="forward") == values(
        2, lambda: em.Exact(ours(Counts))
    )


def test_the_check_for_users():
    em.testing.assert_rank_invariant(lambda: ours(Holder), PREDS[:9], TARGET[:9])
    em.testing.assert_rank_invariant(lambda: em.Exact(ours(SquaredError), reduce=True), PREDS[:9], TARGET[:9])
    with pytest.raises(AssertionError, match=r"With 2 ranks.*is a sum of floats"):
        em.testing.assert_rank_invariant(lambda: ours(SquaredError), PREDS, TARGET)
    above_mean = with_state(zero, "sum", lambda state, preds: state + (preds > preds.mean()).sum())
    with pytest.raises(AssertionError, match="but one process gets"):
        em.testing.assert_rank_invariant(lambda: ours(above_mean), PREDS, TARGET)


@pytest.mark.parametrize("reduce", [False, True])
def test_exact_leaves_no_trace_of_tracking_in_a_snapshot(reduce):
    tracked, fresh = (em.Exact(ours(SquaredError), reduce=reduce) for _ in range(2))
    fresh.restore(fed(tracked, loader()).snapshot())
    assert fresh.compute() == tracked.compute()
    assert_close(fresh.compute(), one_process(SquaredError), 1e-6)


def test_a_float_sum_is_close_and_exact_takes_it_without_replay():
    expected = one_process(SquaredError)
    for value, _ in simulate(3, lambda rank: with_warnings(fed(ours(SquaredError), loader(rank, 3)))):
        assert_close(value, expected, 1e-6)
    for value in simulate(3, lambda rank: fed(em.Exact(ours(SquaredError), replay=False), loader(rank, 3)).compute()):
        assert_close(value, expected, 1e-6)


def test_untracked_rows_warn():
    def run(rank):
        metric = ours(Counts)
        for rows in loader(rank, 2):
            metric.update(*pair(rows))
        return with_warnings(metric)

    for value, (message,) in simulate(2, run):
        assert value["classes"].sum() == SIZE + 1 + 2
        assert "without being tracked" in message


@pytest.mark.parametrize("when", ["before", "after"])
def test_states_from_elsewhere_warn(when):
    def run(rank):
        metric = ours(Counts)
        metric.correct += 3 * (when == "before")
        fed(metric, loader(rank, 2))
        metric.correct += 3 * (when == "after")
        return with_warnings(metric)[1]

    for (message,) in simulate(2, run):
        assert "`correct` was changed outside update" in message


def test_a_rank_that_is_a_replica_in_one_loader_only_warns():
    def run(rank):
        return with_warnings(fed(fed(ours(Counts), loader(rank, 2)), DataLoader(range(7), 5)))[1]

    for (message,) in simulate(2, run):
        assert "rows that other ranks have too" in message


def test_the_other_bases():
    class Largest(em.aggregation.BaseAggregator):
        def __init__(self):
            super().__init__("max", torch.tensor(0.0))

        def update(self, value, _):
            self.value = torch.maximum(self.value, self._cast_and_nan_check_input(value)[0].max())

    class Positives:
        def _metric(self, preds, target):
            return (preds * target).sum()

    def scored(rows):
        return *pair(rows), rows % 3

    reference = on(torchmetrics.retrieval.base.RetrievalMetric, Positives)()
    reference.update(*scored(torch.arange(SIZE)))
    assert values(2, on(em.retrieval.base.RetrievalMetric, Positives), scored) == [bits(reference.compute())] * 2
    assert values(2, Largest) == [bits(PREDS.max())] * 2


@pytest.mark.parametrize("reduce", [False, True])
def test_exact_around_python_numbers_and_an_own_reset(reduce):
    def run(rank):
        metric = em.Exact(ours(PythonNumbers), reduce=reduce)
        return float(fed(metric, loader(rank, 2), call="forward").compute())

    assert simulate(2, run) == [one_process(PythonNumbers)] * 2


# Real processes.


def test_real_ranks(pool):
    class Failing(Counts):
        def compute(self):
            return 1 / self.rank

    def run(rank):
        failing = fed(ours(Failing), loader(rank, 3))
        failing.rank = rank
        with pytest.raises(em.SyncError if rank else ZeroDivisionError, match="division by zero"):
            failing.compute()
        cases = [(body, size) for body in (Counts, Lists, Holder) for size in (SIZE, 2)]
        return [bits(fed(ours(body), loader(rank, 3, size, shuffle=True)).compute()) for body, size in cases]

    expected = [bits(one_process(body, size)) for body in (Counts, Lists, Holder) for size in (SIZE, 2)]
    assert agreed(pool, run, 3) == expected


def test_lists_stay_lists_in_a_process_group_of_one(pool):
    assert pool.run(1, lambda rank: bits(fed(ours(Forms), loader()).compute())) == [bits(one_process(Forms))]


def test_lightning(pool):
    class Steps(Trainable):
        def __init__(self):
            super().__init__()
            self.train_error, self.accuracy, self.rare = ours(SquaredError), ours(Accuracy), ours(Accuracy)
            self.best, self.error = em.MinMaxMetric(ours(Accuracy)), em.Exact(ours(SquaredError), reduce=True)
            self.history = []

        def training_step(self, rows, batch_idx):
            self.train_error(*pair(rows))
            self.log("train", self.train_error, on_step=True, on_epoch=True)
            return self.weight * 1

        def validation_step(self, rows, batch_idx):
            self.accuracy(*pair(rows))
            self.log("accuracy", self.accuracy)
            self.best.update(*pair(rows))
            self.error.update(*pair(rows))
            self.log("error", self.error)
            if self.global_rank == 0:  # the other rank has to compute it too
                self.rare.update(*pair(rows))
                self.log("rare", self.rare)

        def on_validation_epoch_end(self):
            self.log("best", self.best.compute()["max"])
            self.best.reset()

        def on_validation_end(self):
            logged = self.trainer.callback_metrics
            self.history.append([logged[name].item() for name in ("accuracy", "best", "rare", "error")])

    def run(rank):
        model = module(Steps)
        trainer().fit(model, DataLoader(range(SIZE), 5), DataLoader(range(SIZE), 5))
        return model.history[1:]

    correct = (PREDS > 0.5) == TARGET
    accuracy, rare = correct.float().mean().item(), correct[::2].float().mean().item()
    error = fed(em.Exact(stock(SquaredError), reduce=True), loader()).compute().item()
    assert agreed(pool, run) == [[accuracy, accuracy, rare, error]] * 2
