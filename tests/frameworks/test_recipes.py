"""Other frameworks, the real ones, on real processes."""

import itertools
import os
import socket
import subprocess
import sys

import pytest
import torch
from sklearn.metrics import average_precision_score
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

import exactmetrics as em
from tests.frameworks.recipes import recipe, run_recipe
from tests.loaders.support import Seen, feed, numbers, random_numbers, seed_all, seen


@pytest.fixture(scope="module")
def reference():
    data = run_recipe("frameworks")
    scores = data["model"](data["features"]).detach().double().softmax(1)
    assert data["expected"].item() == pytest.approx(
        average_precision_score(torch.eye(3)[data["labels"]], scores), abs=1e-12
    )
    return data["expected"].item()


# The duplicates show that each framework did shard, and how it padded the 37 samples.
@pytest.mark.parametrize(
    ("heading", "ranks", "duplicates"),
    [
        ("Plain PyTorch", 3, 2),
        ("Accelerate", 2, 11),
        ("Accelerate with ids", 2, 11),
        ("Ignite", 2, 0),
        ("Lightning Fabric", 2, 1),
        ("Iterable datasets", 3, 0),
        ("Iterable datasets with ids", 3, 0),
        ("A compiled module", 2, 1),
    ],
)
def test_recipe(pool, reference, heading, ranks, duplicates):
    def run(rank):
        metric = run_recipe("frameworks", heading)["metric"]
        return metric.compute().item(), metric.coverage()[:2]

    assert pool.run(ranks, run) == [(reference, (37, duplicates))] * ranks


def test_the_trainers_page(pool):
    def run(rank):
        results = run_recipe("huggingface")["results"]
        return results["eval_loss"], results["eval_accuracy"], results["eval_f1"]

    first, second = pool.run(2, run)
    assert first == second == pytest.approx(pool.run(1, run)[0], rel=1e-5)  # its model's logits vary with the batch


def test_two_torchrun_nodes(tmp_path, reference):
    script = tmp_path / "evaluate.py"
    report = "print(metric.compute().item().hex(), metric.coverage().duplicates)\ndist.destroy_process_group()\n"
    script.write_text(recipe("frameworks", "Plain PyTorch") + report)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1"]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    nodes = [
        subprocess.Popen(
            [*launch, f"--master-port={port}", f"--node-rank={node}", script],
            env=environment,
            stdout=subprocess.PIPE,
            text=True,
        )
        for node in range(2)
    ]
    try:
        lines = [node.communicate(timeout=120)[0].splitlines()[-1:] for node in nodes]
    finally:
        for node in nodes:
            node.terminate()
    assert lines == [[f"{reference.hex()} 1"]] * 2
    assert [node.returncode for node in nodes] == [0, 0]


def accelerator(**options):
    import accelerate

    return accelerate.Accelerator(cpu=True, dataloader_config=accelerate.DataLoaderConfiguration(**options))


def test_accelerate_in_every_configuration(pool):
    def run(rank):
        for even, split, seedable in itertools.product([True, False], repeat=3):
            prepare = accelerator(even_batches=even, split_batches=split, use_seedable_sampler=seedable).prepare
            for size, shuffle in itertools.product([1, 9, 23], [False, True]):
                loader = prepare(numbers(size, shuffle=shuffle))
                indexed, metric = prepare(DataLoader(em.Indexed(range(size)), 4, shuffle=shuffle)), Seen()
                for index, rows in indexed:
                    metric.update(rows, rows, index=index)
                assert seen(feed(loader)) == seen(feed(loader)) == seen(metric) == list(range(size))

    pool.run(2, run)


def test_accelerates_stateful_loader_resumes_with_its_metric(pool):
    def run(rank):
        prepare, metric = (
            accelerator(use_stateful_dataloader=True, use_seedable_sampler=True, data_seed=1).prepare,
            Seen(),
        )
        loader = prepare(numbers(23, shuffle=True))
        for rows in itertools.islice(em.track(loader, metric, trim=True), 2):
            metric.update(rows, rows)
        state, snapshot = loader.state_dict(), metric.snapshot()
        loader, metric = prepare(numbers(23, shuffle=True)), Seen()
        loader.load_state_dict(state)
        metric.restore(snapshot)
        return seen(feed(loader, metric))

    assert pool.run(2, run) == [list(range(23))] * 2


def test_accelerate_works_as_it_does_untracked(pool):
    def history(tracked, make_loader):
        seed_all(0)
        chosen = accelerator()
        loader, metric, gathered = chosen.prepare(make_loader()), Seen(), []
        for _ in range(2):
            metric.reset()
            for rows in em.track(loader, metric) if tracked else loader:
                metric.update(rows, rows, index=None if tracked else rows)
                gathered.append(chosen.gather_for_metrics(rows).tolist())
        return gathered, seen(metric), random_numbers()

    def run(rank):
        for make_loader in (
            lambda: numbers(11, shuffle=True),
            lambda: numbers(11, shuffle=True, num_workers=1, persistent_workers=True),
            lambda: DataLoader(torch.arange(11), None, sampler=BatchSampler(range(11), 4, False)),
        ):
            assert history(True, make_loader) == history(False, make_loader)

    pool.run(2, run)


def test_accelerate_loaders_that_lose_rows_or_need_ids(pool):
    def run(rank):
        chosen = accelerator()
        for loader in (numbers(23, drop_last=True), numbers(23, sampler=DistributedSampler(range(23)))):
            with pytest.warns(em.InexactWarning, match="drop_last.*sharded twice"):
                feed(chosen.prepare(loader)).compute()
        with pytest.warns(em.InexactWarning, match="15 of the sampler's 23.*resumed"):
            feed(chosen.skip_first_batches(chosen.prepare(numbers(23)), 1)).compute()
        dispatched, metric = accelerator(dispatch_batches=True).prepare(numbers(23)), Seen()
        with pytest.raises(em.InputError, match=r"dispatches.*index="):
            feed(dispatched)
        with pytest.raises(em.InputError, match="do not pass the loader to Accelerate"):
            for rows in em.track(dispatched, metric, presharded=True):
                metric.update(rows, rows)
        metric.reset()
        for rows in dispatched:
            metric.update(rows, rows, index=rows)
        return seen(metric)

    assert pool.run(2, run) == [list(range(23))] * 2


def test_the_pasted_trainer_trains_a_transformer_and_keeps_its_best_checkpoint(pool, tmp_path):
    def run(rank):
        import transformers

        from tests.frameworks.pasted_trainer import ExactTrainer

        seed_all(0)
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
        model = transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=9, num_labels=3, **sizes))
        data = [{"input_ids": torch.randint(9, (5,)), "labels": n % 3} for n in range(21)]
        arguments = transformers.TrainingArguments(
            tmp_path,
            use_cpu=True,
            num_train_epochs=2,
            per_device_eval_batch_size=1,  # so that a sample's logits are the same in any run
            eval_strategy="epoch",
            save_strategy="best",
            metric_for_best_model="ap",
            disable_tqdm=True,
        )
        metric = em.AveragePrecision(task="multiclass", num_classes=3, from_logits=True)
        trainer = ExactTrainer(model, arguments, train_dataset=data, eval_dataset=data, metric=metric)
        trainer.train()
        with torch.no_grad():
            scores = torch.cat([model.eval()(row["input_ids"][None]).logits for row in data]).double().softmax(1)
        logged = [entry["eval_ap"] for entry in trainer.state.log_history if "eval_ap" in entry]
        assert logged[-1] == pytest.approx(average_precision_score(torch.eye(3).repeat(7, 1), scores), abs=1e-12)
        assert trainer.state.best_metric == max(logged)
        return logged, metric.coverage()

    first, second = pool.run(2, run)
    assert first == second
    assert first[1] == (21, 1, 21, 0)


def test_an_ignite_evaluator_runs_again_on_a_padded_loader(pool):
    def run(rank):
        import ignite.distributed
        from ignite.engine import Engine

        ignite.distributed.sync()
        metric, results = Seen(), []
        evaluator = Engine(lambda engine, rows: metric.update(rows, rows))
        for options in ({}, {"sampler": torch.utils.data.SubsetRandomSampler(range(11))}):
            loader = ignite.distributed.auto_dataloader(range(11), batch_size=4, **options)
            for _ in range(2):
                metric.reset()
                evaluator.run(em.track(loader, metric))
                results.append((seen(metric), metric.coverage().duplicates))
        return results

    assert pool.run(2, run) == [[(list(range(11)), 1)] * 4] * 2


def test_fabric_loaders_are_trimmed(pool):
    def run(rank):
        from lightning.fabric import Fabric

        fabric, metric = Fabric(accelerator="cpu", devices=2), em.SumMetric()
        fabric.launch()
        for rows in em.track(fabric.setup_dataloaders(numbers(23, sampler=range(22, -1, -1))), metric, trim=True):
            metric.update(rows[rows % 2 == 0])
        return metric.compute().item()

    assert pool.run(2, run) == [132] * 2


def test_fabric_sets_the_epoch_and_wraps_other_samplers(pool):
    def run(rank):
        from lightning.fabric import Fabric

        fabric = Fabric(accelerator="cpu", devices=2)
        fabric.launch()
        loaders = fabric.setup_dataloaders(numbers(11, shuffle=True), numbers(11, sampler=[4, 4, 9, 0, 4]))
        return [seen(feed(loader)) for loader in loaders for _ in range(2)]

    assert pool.run(2, run) == [[list(range(11))] * 2 + [[0, 4, 4, 4, 9]] * 2] * 2
