"""DTensors as inputs and device meshes as groups, on real processes."""

import pickle

import pytest
import torch
import torchmetrics
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import exactmetrics as em
from tests.catalogue.table import TABLE
from tests.core.toys import sharded
from tests.helpers import bits, count


def test_every_metric_takes_dtensors(pool):
    def run(rank):
        mesh, wrong = init_device_mesh("cpu", (2,)), []
        for number, row in enumerate(TABLE):
            inputs = row.inputs(n=13)
            inputs = {"index": torch.arange(count(inputs)), **inputs}
            plain = row.make()
            plain.update(**inputs)
            expected = bits(computed_alone(plain))
            for axis in None, [0, -1][number % 2]:
                placement = Replicate() if axis is None else Shard(axis)
                metric = row.make()
                metric.update(
                    **{
                        name: distribute_tensor(value, mesh, [placement]) if torch.is_tensor(value) else value
                        for name, value in inputs.items()
                    }
                )
                if bits(computed_alone(metric)) != expected:
                    wrong.append((str(row), axis))
        return wrong

    def computed_alone(metric):
        metric.sync_on_compute = False
        return metric.compute()

    assert pool.run(2, run) == [[], []]


def test_partial_dtensors_gradients_lists_and_inference_mode(pool):
    def run(rank):
        mesh = init_device_mesh("cpu", (2,))
        local = torch.tensor([1.0, 2.0, 3.0], requires_grad=True) * (rank + 1)
        partial = DTensor.from_local(local, mesh, [Partial()])
        pending = partial.redistribute(mesh, [Replicate()], async_op=True)
        total, outputs = em.SumMetric(sync_on_compute=False), em.Collect(sync_on_compute=False)
        values = [total(each).item() for each in (partial, pending, partial.sum(), [partial, pending])]
        with torch.inference_mode():
            values += [total(each).item() for each in (partial, pending, partial + partial)]
        outputs.update(rows=[{"x": partial}])
        collected = outputs.compute()["rows"][0]["x"]
        return values, type(collected), collected.tolist()

    assert pool.run(2, run) == [([18, 18, 18, 36, 18, 18, 36], torch.Tensor, [3, 6, 9])] * 2


def test_a_replicated_dtensor_needs_no_other_rank(pool):
    def run(rank):
        values = DTensor.from_local(torch.tensor([1.0, 2.0]), init_device_mesh("cpu", (2,)), [Replicate()])
        metric = em.SumMetric()
        if rank == 0:
            metric.update(values, index=[0, 1])
        return metric.compute().item()

    assert pool.run(2, run, timeout=60) == [3, 3]


def test_tracked_dtensors_count_each_sample_once(pool):
    def run(rank):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        data = torch.arange(16.0).reshape(8, 2)
        own, shared, flat = (em.SumMetric() for _ in range(3))
        dp, tp = mesh.get_coordinate()
        for rows in em.track(sharded(data, dp, 2, batch_size=2), own, shared, flat):
            own.update(DTensor.from_local(rows[:, tp, None], mesh, [Shard(0), Shard(1)]))
            shared.update(distribute_tensor(rows, mesh["tp"], [Shard(0)]))
            tokens = DTensor.from_local(rows.flatten(), mesh["dp"], [Shard(0)])
            with pytest.raises(em.InputError, match=r"8 rows, 4 of them on this rank.*to_local\(\)"):
                flat.update(tokens)
            flat.update(tokens.to_local())
        return [metric.compute().item() for metric in (own, shared, flat)]

    assert pool.run(4, run) == [[120] * 3] * 4


def test_a_mesh_dimension_is_a_process_group(pool):
    def run(rank):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        for call in lambda: em.SumMetric(process_group=mesh), lambda: em.all_gather(torch.ones(1), group=mesh):
            with pytest.raises(em.InputError, match=r'one dimension.*mesh\["dp"\]'):
                call()
        assigned = em.SumMetric()
        assigned.process_group = mesh["dp"]
        metrics = [em.SumMetric(process_group=mesh["dp"]), assigned]
        metrics.append(em.Exact(torchmetrics.SumMetric(), process_group=mesh["dp"]))
        metrics.append(em.Exact(torchmetrics.SumMetric(process_group=mesh["dp"])))
        sums = set()
        for metric in metrics:
            metric.update(torch.tensor([10.0**rank]), index=[rank])
            sums |= {each.compute().item() for each in (metric, metric.clone(), pickle.loads(pickle.dumps(metric)))}
        return sums, em.all_gather(torch.tensor([rank]), group=mesh["dp"]).tolist()

    assert pool.run(4, run) == [({101}, [0, 2]), ({1010}, [1, 3])] * 2
