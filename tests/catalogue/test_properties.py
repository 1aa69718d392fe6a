"""One test for each property that every metric has."""

import inspect
import io
import pickle
import warnings

import pytest
import torch
import torchmetrics

import exactmetrics as em
from exactmetrics.core.containers import Container
from exactmetrics.core.evaluation import evaluate
from exactmetrics.distributed import Peers
from tests.catalogue.table import TABLE
from tests.helpers import alone, assert_close, bits, count, feed, take

every_row = pytest.mark.parametrize("row", TABLE, ids=str)
BASES = (em.ExactMetric, em.Statistic, em.Metric, em.aggregation.BaseAggregator)
PUBLIC = [
    item
    for item in (getattr(em, name) for name in em.__all__)
    if isinstance(item, type) and issubclass(item, torch.nn.Module) and item not in BASES
    if item.__module__.startswith("exactmetrics") and not hasattr(item, "_stock_class")  # those have their own table
    if not issubclass(item, Container)  # they hold no rows, and have theirs in tests/containers
]


def stock_class(cls):
    if cls.__name__ == "Perplexity":
        return torchmetrics.text.Perplexity
    return getattr(getattr(torchmetrics, cls.__module__.split(".")[1], None), cls.__name__, None)


def halves(inputs):
    rows = list(range(count(inputs)))
    return take(inputs, rows[:20]), take(inputs, rows[20:])


def members(metric):
    return list(metric.values()) if isinstance(metric, torchmetrics.MetricCollection) else [metric]


def test_the_table_has_every_public_metric():
    assert {cls.__name__ for cls in PUBLIC} - {row.cls.__name__ for row in TABLE} == set()


@every_row
def test_reference_value(row):
    for seed in range(2):
        inputs = row.inputs(seed=seed)
        arrays = {name: x.numpy() if torch.is_tensor(x) else x for name, x in inputs.items()}
        assert_close(alone(row.make(), inputs), row.reference(**arrays))


@pytest.mark.parametrize("row", [row for row in TABLE if row.stock], ids=str)
@pytest.mark.filterwarnings("ignore::UserWarning:torchmetrics")
def test_torchmetrics_value(row):
    inputs = row.inputs()
    assert_close(alone(row.make(), inputs), alone(stock_class(row.cls)(**row.kwargs), inputs), 1e-5)


@pytest.mark.parametrize("cls", list(filter(stock_class, PUBLIC)), ids=lambda cls: cls.__name__)
def test_torchmetrics_signature(cls):
    def arguments(function):
        found = list(inspect.signature(function).parameters.values())[1:]
        return [(p.name, p.default) for p in found if p.kind == p.POSITIONAL_OR_KEYWORD]

    stock = stock_class(cls)
    if cls is em.segmentation.DiceScore and torchmetrics.__version__.startswith("1.8."):
        pytest.xfail('its default average is "macro", as from TorchMetrics 1.9 on')
    if "task" in inspect.signature(stock.__new__).parameters:
        assert arguments(cls.__new__) == arguments(stock.__new__)
    else:
        assert arguments(cls.__init__) == arguments(stock.__init__)
        assert arguments(cls.update) == arguments(stock.update)
        assert cls.higher_is_better == stock.higher_is_better


@every_row
def test_same_bits_for_any_ranks_batches_and_order(row):
    em.testing.assert_rank_invariant(row.make, **row.inputs(n=29))


def evaluate_all(rank, ranks):
    ways = ["tracked", "indexed"]
    return [
        bits(feed(row.make(), row.inputs(), rank, ranks, ways[number % 2], batch_size=9).compute())
        for number, row in enumerate(TABLE)
    ]


def test_same_bits_in_real_processes(pool):
    for results in pool.run(3, evaluate_all, 3, timeout=300):
        for row, result in zip(TABLE, results, strict=True):
            assert result == bits(alone(row.make(), row.inputs())), str(row)


@every_row
def test_empty_ranks_and_batches(row):
    inputs = row.inputs()

    def evaluate(rank):
        metric = row.make()
        if rank > 0:
            metric.update(**take(inputs, []), index=[])
        if rank == 2:
            metric.update(**inputs, index=range(count(inputs)))
        return bits(metric.compute())

    assert em.testing.simulate(3, evaluate) == [bits(alone(row.make(), inputs))] * 3


@every_row
def test_no_samples_warns_and_gives_no_number(row):
    def leaves(value):
        items = value.values() if isinstance(value, dict) else value
        return [value] if torch.is_tensor(value) else [leaf for item in items for leaf in leaves(item)]

    with pytest.warns(em.InexactWarning, match="no sample"):
        result = row.make().compute()
    assert all(leaf.isnan().all() for leaf in leaves(result))


@every_row
def test_forward_gives_the_batch_and_accumulates(row):
    inputs, metric = row.inputs(), row.make()
    first, second = halves(inputs)
    metric(**first)
    assert bits(metric(**second)) == bits(alone(row.make(), second))
    assert bits(metric.compute()) == bits(alone(row.make(), inputs))


@every_row
def test_reset(row):
    inputs, metric = row.inputs(), row.make()
    alone(metric, row.inputs(seed=1))
    metric.reset()
    assert bits(alone(metric, inputs)) == bits(alone(row.make(), inputs))


def through_state_dict(row, metric):
    metric.persistent(True)
    twin = row.make()
    twin.load_state_dict(through_file(metric.state_dict()))
    return twin


def through_snapshot(row, metric):
    twin = row.make()
    twin.restore(through_file(metric.snapshot()))
    return twin


def through_merge(row, metric):
    twin = row.make()
    twin.merge_state(metric)
    return twin


def through_file(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


COPIES = {
    "clone": lambda row, metric: metric.clone(),
    "pickle": lambda row, metric: pickle.loads(pickle.dumps(metric)),
    "state_dict": through_state_dict,
    "snapshot": through_snapshot,
    "merge_state": through_merge,
}


@every_row
@pytest.mark.parametrize("how", COPIES)
def test_a_copy_goes_on_by_itself(row, how):
    inputs, metric = row.inputs(), row.make()
    first, second = halves(inputs)
    metric.update(**first)
    twin = COPIES[how](row, metric)
    assert bits(alone(twin, second)) == bits(alone(row.make(), inputs))
    assert bits(metric.compute()) == bits(alone(row.make(), first))


@every_row
@pytest.mark.parametrize("way", ["tracked", "indexed"])
def test_merging_padded_shards(row, way):
    inputs = row.inputs()
    merged, *others = [feed(row.make(), inputs, rank, 3, way) for rank in range(3)]
    for other in others:
        merged.merge_state(other)
    assert bits(merged.compute()) == bits(alone(row.make(), inputs))


@every_row
def test_casts_autocast_and_the_default_dtype_change_nothing(row):
    inputs, metric = row.inputs(), row.make()
    first, second = halves(inputs)
    metric.update(**first)
    metric = metric.to(torch.bfloat16).half().set_dtype(torch.float16)
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.autocast("cpu", torch.bfloat16):
            result = alone(metric, second)
    finally:
        torch.set_default_dtype(torch.float32)
    assert bits(result) == bits(alone(row.make(), inputs))


@every_row
def test_inference_mode_then_training(row):
    inputs, metric = row.inputs(), row.make()
    first, second = halves(inputs)
    with torch.inference_mode():
        alone(metric, first)
    assert bits(alone(metric, second)) == bits(alone(row.make(), inputs))


@every_row
def test_a_refused_update_changes_nothing(row):
    inputs, metric = row.inputs(), row.make()
    first, second = halves(inputs)
    ids = torch.arange(count(inputs))
    last = list(inputs)[-1]
    spoilt = row.spoil(dict(second)) if row.spoil else {**second, last: second[last][:-1]}
    metric.update(**first, index=ids[:20])
    for call in (metric.update, metric):
        for arguments in ({**spoilt, "index": ids[20:]}, {**second, "index": ids[20:].float()}):
            with pytest.raises(em.InputError):
                call(**arguments)
    assert all(member.update_count == 1 for member in members(metric))
    assert bits(alone(metric, {**second, "index": ids[20:]})) == bits(alone(row.make(), inputs))


def reversed_read_only(tensor):
    array = tensor.numpy()[::-1].copy()[::-1]
    array.flags.writeable = False
    return array


SPELLINGS = {
    "numpy": reversed_read_only,
    "strided": lambda x: torch.stack([x, x], -1)[..., 0],
    "graph": lambda x: x.clone().requires_grad_(x.is_floating_point()),
    "int32": lambda x: x.int() if x.dtype == torch.int64 else x,
}


@every_row
def test_ordinary_spellings(row):
    inputs = row.inputs()
    expected = bits(alone(row.make(), inputs))
    for name, spell in SPELLINGS.items():
        if name == "int32" and row.cls.__name__ == "Collect":
            continue  # it returns its columns in the dtypes that they came in
        spelt = {key: spell(x) if torch.is_tensor(x) else x for key, x in inputs.items()}
        assert bits(alone(row.make(), spelt)) == expected, name


@every_row
@pytest.mark.parametrize("indexed", [False, True])
def test_the_caller_may_overwrite_its_buffers(row, indexed):
    inputs, metric = row.inputs(), row.make()
    buffers = {**row.inputs(), "index": torch.arange(count(inputs))} if indexed else row.inputs()
    metric.update(**buffers)
    for buffer in buffers.values():
        buffer.zero_() if torch.is_tensor(buffer) else buffer.clear()
    assert bits(metric.compute()) == bits(alone(row.make(), inputs))


@every_row
def test_string_ids_and_batches_of_one(row):
    inputs, metric = row.inputs(n=23), row.make()
    for number in reversed(range(23)):
        metric.update(**take(inputs, [number]), index=[f"img{number:03}.png"])
    assert bits(metric.compute()) == bits(alone(row.make(), inputs))


@every_row
def test_a_misspelt_argument_is_named(row):
    with pytest.raises(em.InputError, match=r"num_sample`.*num_samples"):
        row.make(num_sample=3)


@every_row
def test_finish_is_repeatable_changes_nothing_and_calls_no_collective(row, monkeypatch):
    def run(rank):
        collection = feed(row.make(), row.inputs(), rank, 2)
        finished = []
        for metric in members(collection):
            expected = bits(metric.compute())
            with metric._peers("compute") as peers:
                finished.append((metric, evaluate(metric, metric._state, peers).data, expected))
        return finished

    finished = em.testing.simulate(2, run)[1]
    for collective in ("gather", "decide", "reduce", "route", "gather_bytes"):
        monkeypatch.setattr(Peers, collective, lambda *args, **kwargs: pytest.fail("finish called a collective"))
    for metric, data, expected in finished:
        attributes, stored = dict(vars(metric)), pickle.dumps(metric)
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            for _ in range(3):
                value = metric._deliver(metric.finish(data))
                assert bits(value) == expected
                for leaf in torch.utils._pytree.tree_leaves(value):  # a caller may write to a result
                    if torch.is_tensor(leaf):
                        leaf.zero_()
        assert vars(metric).keys() == attributes.keys()
        assert all(vars(metric)[name] is value for name, value in attributes.items())
        assert pickle.dumps(metric) == stored
