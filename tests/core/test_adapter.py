"""Each private part of TorchMetrics and torch that the shell leans on, against the real thing."""

import copy
import io
import pickle
import subprocess
import sys
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from torchmetrics import MetricCollection, wrappers

import exactmetrics as em
from tests.core.toys import Total, given


class Shared(Total):
    """Two of these in a collection keep the same statistics, whatever their offset."""

    def __init__(self, offset=0, **kwargs):
        super().__init__(**kwargs)
        self.offset, self._calls = offset, 0

    def contribute(self, preds, target):
        self._calls += 1
        return super().contribute(preds, target)

    def finish(self, data):
        return data["total"] + self.offset

    def update_key(self):
        return (self.scale,)


def values(collection):
    return {name: value.item() for name, value in collection.compute().items()}


@pytest.mark.parametrize("make", [Total, lambda: Total().clone(), lambda: pickle.loads(pickle.dumps(Total()))])
def test_update_and_compute_are_wrapped_by_us(make):
    metric = make()
    with pytest.raises(em.InputError):
        metric.update([1], [1, 2])
    assert not metric.update_called  # the stock wrapper counts a refused update
    assert given(metric, [1]).compute() == 1
    metric.merge_state(given(Total(), [2]))
    assert (metric.compute(), metric.update_count) == (3, 1)  # the stock wrapper would return its cache


def test_forward_leaves_its_value_where_lightning_looks():
    metric = Total()
    assert metric([1, 2], [0, 0]) is metric._forward_cache
    metric.reset()
    assert metric._forward_cache is None


def test_a_collection_groups_by_statistics_and_not_by_values():
    collection = MetricCollection({"a": Shared(), "b": Shared(offset=100), "c": Shared(scale=2), "d": Total()})
    collection.update([0], [0], index=[0])  # all four states are equal now
    collection.update([1, 2], [0, 0], index=[1, 2])
    assert list(collection.compute_groups.values()) == [["a", "b"], ["c"], ["d"]]
    assert (collection["a"]._calls, collection["b"]._calls) == (2, 1)
    assert collection["b"].update_count == 2
    for twin in (collection, collection.clone(), pickle.loads(pickle.dumps(collection))):
        twin([4], [0], index=[4])
        twin.update([8], [0], index=[8])
        assert values(twin) == {"a": 15, "b": 115, "c": 30, "d": 15}
        twin.reset()
        twin.update([1], [0])
        assert values(twin) == {"a": 1, "b": 101, "c": 2, "d": 1}


def test_a_member_that_already_holds_other_rows_stays_apart():
    collection = MetricCollection({"a": Shared(), "b": given(Shared(), [10])})
    for _ in range(2):
        collection.update([1], [0])
    assert values(collection) == {"a": 2, "b": 12}


def test_a_wrong_compute_group_is_refused():
    collection = MetricCollection({"a": Shared(), "b": Shared(scale=2)}, compute_groups=[["a", "b"]])
    with pytest.raises(em.InputError, match="other statistics"):
        collection.update([1], [0])


def test_classwise_wrapper_and_tracker():
    recalls = wrappers.ClasswiseWrapper(em.Accuracy(task="multiclass", num_classes=2, average=None), ["x", "y"])
    tracker = wrappers.MetricTracker(MetricCollection({"recall": recalls}), maximize=True)
    for preds in ([0, 0, 0], [0, 1, 0]):
        tracker.increment()
        for row in range(3):
            tracker.update(torch.tensor(preds[row : row + 1]), torch.tensor([min(row, 1)]), index=[row])
    assert [value.tolist() for value in tracker.compute_all().values()] == [[1, 1], [0, 0.5]]


@pytest.mark.parametrize(
    "wrap",
    [wrappers.BootStrapper, wrappers.Running, wrappers.MinMaxMetric, lambda m: wrappers.MultioutputWrapper(m, 2)],
)
def test_wrappers_that_would_give_a_wrong_number_are_refused(wrap):
    with pytest.raises(em.InputError, match="cannot hold an exact metric"):
        wrap(Total())


def test_arithmetic_on_metrics():
    combined = Total() + 2 * Total(scale=10)
    combined.update([1], [0], index=[0])
    combined.update([2], [0], index=[1])
    assert combined.compute() == 63


def test_the_hash_does_not_depend_on_the_state():
    metric = Total()
    before = hash(metric)
    assert hash(given(metric, [1], index=["a"])) == before


def test_a_parent_module_moves_the_state_and_does_not_cast_it():
    model = torch.nn.ModuleDict({"metric": given(Total(), [0.1], index=["a"])}).bfloat16().to(torch.float16)
    assert model["metric"].compute().item() == 0.1
    assert not list(model.buffers())  # DDP would overwrite them
    assert given(model["metric"].clone().to("meta"), torch.empty(1, device="meta"), index=["b"]).device.type == "meta"


def test_the_state_is_in_a_state_dict_only_if_persistent():
    model = torch.nn.ModuleDict({"metric": given(Total(), [3])})
    assert not model.state_dict()
    model["metric"].persistent(True)
    stored = copy.deepcopy(model).state_dict()
    assert list(stored) == ["metric.exact_state"]
    twin = torch.nn.ModuleDict({"metric": Total()})
    twin.load_state_dict(stored, strict=True)
    assert twin["metric"].compute() == 3
    assert list(stored) == ["metric.exact_state"]


def test_a_metric_can_be_handed_to_another_process():
    sent = bytes(ForkingPickler.dumps(given(Total(), [3])))
    assert b"rebuild_storage" not in sent  # a tensor would travel as a file descriptor that is closed too early
    assert pickle.loads(sent).compute() == 3


def test_metric_state_can_be_saved_and_loaded_as_weights():
    file, metric = io.BytesIO(), Total()
    torch.save(given(Total(), [3]).metric_state, file)
    metric.merge_state(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert metric.compute() == 3


def test_autocast_is_off_inside_and_back_on_afterwards():
    class Product(Total):
        def contribute(self, preds, target):
            return {"total": em.Sum(preds @ preds.new_ones(1, 1))}

    with torch.autocast("cpu", torch.bfloat16):
        assert given(Product(), torch.tensor([[257.0]])).compute() == 257
        assert torch.is_autocast_enabled("cpu")


def test_a_metric_does_not_import_the_compiler():
    program = (
        "import sys, torchmetrics; before = 'torch._dynamo' in sys.modules; import exactmetrics as em;"
        "metric = em.Accuracy(task='binary'); metric([0.9], [1]); metric.compute();"
        "assert ('torch._dynamo' in sys.modules) == before"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
