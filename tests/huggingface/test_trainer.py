"""The real Trainer on real processes."""

import math
import sys
import warnings
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
import transformers
from sklearn import metrics as sk
from torch.utils.data import DataLoader, DistributedSampler

import exactmetrics as em
from exactmetrics.huggingface import ExactSeq2SeqTrainer, ExactTrainer, ExactTrainerMixin, internals
from tests.huggingface.jobs import (
    VOCABULARY,
    Stream,
    bert,
    gpt,
    llama,
    on_any_split,
    one_by_one,
    padded,
    sentences,
    t5,
    texts,
    trainer,
    untimed,
)

LABELS = np.arange(13) % 3


def close(value):
    return pytest.approx(value, rel=1e-12)


def accuracy(classes=3, **options):
    return em.MulticlassAccuracy(classes, average="micro", **options)


@pytest.fixture(scope="module")
def logits():
    return torch.cat([each.logits for each in one_by_one(bert(num_labels=3), sentences())])


def test_a_collection_with_numbers_lists_and_dicts(pool, logits):
    def job(size):
        members = {
            "ap": em.MulticlassAveragePrecision(3, from_logits=True),
            "matrix": em.MulticlassConfusionMatrix(3),
            "by_class": em.ClasswiseWrapper(em.MulticlassRecall(3, average=None), prefix="recall_"),
        }
        made = trainer(bert(num_labels=3), size, metrics=em.MetricCollection(members))
        results = made.evaluate(sentences())
        made.log_metrics("eval", results)
        assert made.state.log_history[-1].keys() - {"step"} == results.keys() - {"eval_matrix"}
        assert members["ap"].coverage().samples == 13
        return untimed(results)

    results, guesses = on_any_split(pool, job), logits.argmax(1)
    assert results["eval_ap"] == close(sk.average_precision_score(np.eye(3)[LABELS], logits.softmax(1)))
    assert results["eval_matrix"] == sk.confusion_matrix(LABELS, guesses).tolist()
    assert [results[f"eval_recall_{n}"] for n in range(3)] == close(sk.recall_score(LABELS, guesses, average=None))
    assert results["eval_loss"] == close(F.cross_entropy(logits, torch.tensor(LABELS)).item())


def test_a_hook_with_columns_that_the_model_does_not_take(pool, logits):
    data = [{**each, "weight": n / 10, "file": f"{n}.txt"} for n, each in enumerate(sentences())]

    def weighted(outputs, batch):
        return {"preds": outputs.logits, "target": batch["labels"], "sample_weight": batch["weight"]}

    def filtered(outputs, batch):
        return outputs.logits[batch["labels"] > 0], batch["labels"][batch["labels"] > 0]

    def job(size):
        metrics = {"weighted": accuracy(), "filtered": accuracy(), "plain": accuracy(), "kept": em.Collect()}
        hooks = {"weighted": weighted, "filtered": filtered, "kept": lambda outputs, batch: {"file": batch["file"]}}
        options = {"metrics": metrics, "metric_inputs": hooks, "metric_columns": ["weight", "file"]}
        return untimed(trainer(bert(num_labels=3), size, **options).evaluate(data))

    results, right = on_any_split(pool, job), logits.argmax(1).numpy() == LABELS
    assert results["eval_weighted"] == close(np.average(right, weights=np.arange(13) / 10))
    assert (results["eval_filtered"], results["eval_plain"]) == (right[LABELS > 0].mean(), right.mean())
    assert results["eval_kept_file"] == [each["file"] for each in data]


def next_token_reference(data):
    scores = torch.cat([each.logits[0, :-1] for each in one_by_one(gpt(), data)])
    return scores, torch.cat([each["input_ids"][1:] for each in data])


@pytest.mark.parametrize("preprocess", [None, lambda logits, labels: logits.argmax(-1)], ids=["logits", "argmax"])
def test_a_causal_model_is_shifted(pool, preprocess):
    def job(size):
        metrics = [em.Perplexity(-100), accuracy(VOCABULARY, ignore_index=-100)]
        return untimed(
            trainer(gpt(), size, metrics=metrics, preprocess_logits_for_metrics=preprocess).evaluate(texts())
        )

    results, (scores, following) = on_any_split(pool, job), next_token_reference(texts())
    assert results["eval_loss"] == close(F.cross_entropy(scores, following).item())
    assert results["eval_Perplexity"] == math.exp(results["eval_loss"])
    assert results["eval_MulticlassAccuracy"] == sk.accuracy_score(following, scores.argmax(1))


class OwnLanguageModel(torch.nn.Module):
    """No class or config says what it predicts."""

    def __init__(self, shifts, penalty):
        super().__init__()
        self.body, self.shifts, self.penalty = gpt(), shifts, penalty

    def forward(self, input_ids, attention_mask, labels):
        logits = self.body(input_ids, attention_mask=attention_mask).logits
        scores, labels = (logits[:, :-1], labels[:, 1:]) if self.shifts else (logits, labels)
        return F.cross_entropy(scores.transpose(1, 2), labels) + self.penalty, logits


@pytest.mark.parametrize("penalty", [0, 1])
@pytest.mark.parametrize("shifts", [True, False])
def test_labels_are_shifted_only_if_the_dataset_has_not_done_so(pool, shifts, penalty):
    data = texts() if shifts else [{"input_ids": row["input_ids"][:-1], "labels": row["labels"][1:]} for row in texts()]

    def run(rank):
        made = trainer(OwnLanguageModel(shifts, penalty), metrics=em.Perplexity(-100), exact_loss=not penalty)
        return made.evaluate(data)

    (results,), loss = pool.run(1, run), F.cross_entropy(*next_token_reference(texts())).item()
    assert (results["eval_Perplexity"], results["eval_loss"]) == close((math.exp(loss), loss + penalty))


@pytest.mark.parametrize(
    ("model", "label", "length", "arguments"),
    [
        (lambda: bert(num_labels=1), lambda n, tokens: n / 4, None, {}),
        (lambda: bert(num_labels=2), lambda n, tokens: [n % 2 / 1, n % 3 / 2], None, {}),
        (lambda: bert("ForTokenClassification", num_labels=3), lambda n, tokens: tokens % 3, 3, {}),
        (lambda: bert("ForQuestionAnswering", "qa_outputs"), None, 5, {}),
        (lambda: bert(num_labels=3), lambda n, tokens: n % 3, None, {"label_smoothing_factor": 0.1}),
        (llama, lambda n, tokens: tokens, 4, {"label_smoothing_factor": 0.1}),
    ],
    ids=["regression", "multilabel", "tokens", "spans", "smoothed", "smoothed causal"],
)
def test_the_usual_losses_are_those_of_the_stock_trainer_on_one_batch(pool, model, label, length, arguments):
    data = sentences(13, label or (lambda n, tokens: n), length)
    if label is None:
        data = [{"input_ids": x["input_ids"], "start_positions": x["labels"] % 3, "end_positions": 4} for x in data]

    def job(size, cls=ExactTrainer):
        return trainer(model(), size, cls, arguments).evaluate(data)["eval_loss"]

    (stock,) = pool.run(1, lambda rank: job(13, transformers.Trainer))
    assert on_any_split(pool, job) == pytest.approx(stock, rel=1e-6)


WEIGHTS = torch.tensor([1.0, 2.0, 5.0], dtype=torch.float64)


class WeightedTrainer(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels, outputs = inputs.pop("labels"), model(**inputs)
        return F.cross_entropy(outputs.logits, labels, WEIGHTS), outputs


class ExactWeightedTrainer(ExactTrainerMixin, WeightedTrainer):
    pass


def test_a_loss_of_its_own_warns_and_each_advice_works(pool, logits):
    def by_sample(outputs, batch):
        return F.cross_entropy(outputs.logits, batch["labels"], reduction="none"), WEIGHTS[batch["labels"]]

    def loss(size, **options):
        return trainer(bert(num_labels=3), size, ExactWeightedTrainer, **options).evaluate(sentences())["eval_loss"]

    def job(size):
        with pytest.warns(em.InexactWarning, match="loss of its own.*exact_loss=fn.*exact_loss=False"):
            inexact = loss(size)
        assert loss(size, exact_loss=False) == inexact
        with pytest.raises(em.InputError, match=r'got shape \(\)\. Compute the loss with reduction="none"'):
            loss(size, exact_loss=lambda outputs, batch: outputs.logits.mean())
        return loss(size, exact_loss=by_sample)

    assert on_any_split(pool, job) == close(F.cross_entropy(logits, torch.tensor(LABELS), WEIGHTS).item())


def test_generation(pool):
    data = sentences(7, lambda n, tokens: tokens[: 2 + n % 2])

    def words(rows):
        return [" ".join(str(token) for token in row if token > 0) for row in rows.tolist()]

    def decoded(tokens, batch):
        return words(tokens), words(batch["labels"])

    def job(size):
        metrics = {"wer": em.Exact(torchmetrics.text.WordErrorRate()), "perplexity": em.Perplexity(-100)}
        options = {"metrics": metrics, "metric_inputs": {"wer": decoded}}
        made = trainer(t5(), size, ExactSeq2SeqTrainer, {"predict_with_generate": True}, **options)
        unlabelled = made.predict([{"input_ids": each["input_ids"]} for each in data], max_length=5)
        return untimed(made.evaluate(data, max_length=5)), words(unlabelled.predictions)

    (results, predicted), model = on_any_split(pool, job), t5()
    generated = [words(model.generate(each["input_ids"][None], max_length=5))[0] for each in data]
    assert predicted == generated
    expected = torchmetrics.functional.text.word_error_rate(generated, words(padded(data)["labels"]))
    assert results["eval_wer"] == pytest.approx(expected.item())
    scores = torch.cat([each.logits[0] for each in one_by_one(model, data)])
    assert results["eval_loss"] == close(F.cross_entropy(scores, torch.cat([x["labels"] for x in data])).item())
    assert results["eval_perplexity"] == math.exp(results["eval_loss"])


class OwnLoader(ExactTrainer):
    def get_test_dataloader(self, dataset):
        return dataset(self.args.process_index, self.args.world_size, self.args.eval_batch_size)


@pytest.mark.parametrize("count", [1, 9])  # ranks without any sample; a last round with a full, a short and no batch
def test_every_way_to_load_gives_each_sample_once_and_in_order(pool, logits, count):
    data = sentences(count)

    def sampled(rank, ranks, size):
        return DataLoader(data, size, sampler=DistributedSampler(data, ranks, rank, shuffle=False), collate_fn=padded)

    def predicted(size, dataset, cls=ExactTrainer, **config):
        metrics = {"accuracy": accuracy(), "kept": em.EpochMetric(lambda preds, target: preds)}
        made = trainer(bert(num_labels=3), size, cls, {"accelerator_config": config}, metrics=metrics)
        output = made.predict(dataset)
        assert metrics["accuracy"].coverage().samples == count
        return untimed(output.metrics), output.predictions.tolist(), output.label_ids.tolist()

    def job(size):
        found = [
            predicted(size, data),
            predicted(size, data, even_batches=False),
            predicted(size, data, dispatch_batches=True),
            predicted(6, data, dispatch_batches=True, split_batches=True),
            predicted(size, Stream(data)),
            predicted(size, Stream(data), dispatch_batches=False),
            predicted(size, sampled, OwnLoader),
            predicted(size, lambda rank, ranks, size: DataLoader(data, size, collate_fn=padded), OwnLoader),
        ]
        assert found == [found[0]] * len(found)
        return found[0]

    found = pool.run(1, lambda rank: job(4)) + pool.run(3, lambda rank: job(2))
    assert found == [found[0]] * 4
    results, predictions, labels = found[0]
    assert results["test_kept"] == predictions == logits[:count].tolist()
    assert labels == LABELS[:count].tolist()


def test_streams_of_unequal_length_on_each_rank(pool, logits):
    def own_files(rank, ranks, size):
        shard = sentences() if ranks == 1 else [sentences()[:10], [], sentences()[10:]][rank]
        return DataLoader(Stream(shard), size, collate_fn=padded)

    def job(size):
        output = trainer(bert(num_labels=3), size, OwnLoader, metrics=accuracy(name="accuracy")).predict(own_files)
        return untimed(output.metrics), sorted(output.predictions.tolist())

    results, predictions = on_any_split(pool, job)
    assert predictions == sorted(logits.tolist())
    assert results["test_accuracy"] == sk.accuracy_score(LABELS, logits.argmax(1))


class OwnStates(em.Metric):
    def __init__(self):
        super().__init__()
        self.add_state("rows", torch.tensor(0), dist_reduce_fx="sum")
        self.add_state("labels", [], dist_reduce_fx="cat")

    def update(self, preds, target):
        self.rows += len(target)
        self.labels.append(target)

    def compute(self):
        return {"rows": self.rows, "labels": torchmetrics.utilities.dim_zero_cat(self.labels)}


def test_a_metric_with_its_own_states(pool):
    def job(size):
        made = trainer(bert(num_labels=3), size, metrics=OwnStates())
        found = map(made.evaluate, (sentences(), Stream(sentences())))
        return [(each["eval_rows"], each["eval_labels"]) for each in found]

    assert on_any_split(pool, job) == [(13, LABELS.tolist())] * 2


def test_unlabelled_samples(pool, logits):
    data = [{"input_ids": each["input_ids"]} for each in sentences()]

    def job(size):
        hook = {"hooked": lambda outputs, batch: (outputs.logits, batch["labels"])}
        made = trainer(bert(num_labels=3), size, metrics={"a": accuracy(), "hooked": accuracy()}, metric_inputs=hook)
        with pytest.warns(UserWarning, match="got no rows.*label_names"):
            assert untimed(made.evaluate(data)).keys() <= {"epoch"}
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "The metrics")
            output = made.predict(data)
        return untimed(output.metrics), output.predictions.tolist(), output.label_ids

    assert on_any_split(pool, job) == ({}, logits.tolist(), None)


@pytest.mark.parametrize("by_batch", [False, True])
def test_compute_metrics_gets_each_sample_once_and_its_metrics_do_not_sync(pool, logits, by_batch):
    def job(size):
        matrix, losses, tokens = em.MulticlassConfusionMatrix(3), em.MeanMetric(), []

        def compute_metrics(prediction, compute_result=True):
            matrix.update(prediction.predictions, prediction.label_ids)
            losses.update(prediction.losses)
            tokens.extend([] if by_batch else (prediction.inputs > 0).sum(1).tolist())
            if compute_result:
                if torch.distributed.get_rank() == 0:  # no other rank comes
                    matrix.compute()
                return {"rows": matrix.compute().sum(), "right": matrix.compute().trace(), "mean": losses.compute()}
            return None

        arguments = {"include_for_metrics": ["loss", "inputs"], "batch_eval_metrics": by_batch}
        made = trainer(bert(num_labels=3), size, arguments=arguments, compute_metrics=compute_metrics)
        return untimed(made.evaluate(Stream(sentences()))), tokens

    results, tokens = on_any_split(pool, job)
    assert (results["eval_rows"], results["eval_right"]) == (13, (logits.argmax(1).numpy() == LABELS).sum())
    assert results["eval_mean"] == results["eval_loss"]
    assert tokens == ([] if by_batch else [len(each["input_ids"]) for each in sentences()])


def test_a_metric_that_each_rank_has_updated_still_syncs_within_compute_metrics(pool, logits):
    def job(size):
        metric = accuracy()
        options = {"metrics": metric, "compute_metrics": lambda prediction: {"again": metric.compute()}}
        return trainer(bert(num_labels=3), size, **options).evaluate(sentences())["eval_again"]

    assert on_any_split(pool, job) == sk.accuracy_score(LABELS, logits.argmax(1))


def test_own_states_count_each_sample_once_within_compute_metrics(pool):
    def run(rank):
        tracked, within = OwnStates(), OwnStates()

        def compute_metrics(prediction):
            within.update(prediction.predictions, torch.from_numpy(prediction.label_ids))
            return {"within": within.compute()["rows"], "again": tracked.compute()["rows"]}

        results = trainer(bert(num_labels=3), metrics=tracked, compute_metrics=compute_metrics).evaluate(sentences())
        return results["eval_rows"], results["eval_within"], results["eval_again"]

    assert pool.run(2, run) == [(13, 13, 13)] * 2


def test_training_keeps_the_best_model_for_one_of_several_datasets(pool, tmp_path):
    def run(rank):
        torch.manual_seed(0)
        model = transformers.GPT2LMHeadModel(gpt().config)
        arguments = {
            "num_train_epochs": 3,
            "learning_rate": 0.5,
            "eval_strategy": "epoch",
            "save_strategy": "epoch",
            "metric_for_best_model": "few_perplexity",
            "load_best_model_at_end": True,
        }
        options = {"folder": tmp_path, "train_dataset": texts(), "eval_dataset": {"all": texts(), "few": texts(3)}}
        options["metrics"] = {"perplexity": em.Perplexity(-100)}
        with pytest.warns(UserWarning, match="worst value.*greater_is_better=False"):
            trainer(model, arguments=arguments, **options)
        made = trainer(model, arguments={**arguments, "greater_is_better": False}, **options)
        made.train()
        logged = [entry["eval_few_perplexity"] for entry in made.state.log_history if "eval_few_perplexity" in entry]
        assert len(set(logged)) == 3
        assert made.state.best_metric == min(logged) == made.evaluate()["eval_few_perplexity"]
        assert min(logged) == pytest.approx(model(**padded(texts(3))).loss.exp().item(), rel=1e-4)
        assert made.args.average_tokens_across_devices
        return logged

    first, second = pool.run(2, run)
    assert first == second


def test_logits_do_not_pile_up(pool):
    def run(rank):
        model, made, alive = gpt(), [], []

        def note(module, args, logits):
            alive.append(sum(each() is not None for each in made))
            made.append(weakref.ref(logits.untyped_storage()))

        model.lm_head.register_forward_hook(note)
        evaluator = trainer(model, 1, metrics=em.Perplexity(-100))
        assert evaluator.evaluation_loop(evaluator.get_eval_dataloader(texts()), "Evaluation", True).predictions is None
        return alive

    assert pool.run(2, run) == [[0] * 7] * 2


def test_an_error_on_one_rank_is_raised_on_all_and_the_trainer_goes_on(pool):
    def run(rank):
        failing = [rank == 1]

        def hook(outputs, batch):
            return outputs.logits, batch["labels"] + 0 // (not failing[0])

        made = trainer(bert(num_labels=3), metrics=accuracy(), metric_inputs=hook)
        with pytest.raises(ZeroDivisionError if rank else em.SyncError):
            made.evaluate(Stream(sentences()))
        failing[0] = False
        return made.evaluate(sentences())["eval_MulticlassAccuracy"]

    first, second = pool.run(2, run, timeout=30)
    assert first == second


def test_mistakes(pool):
    def run(rank):
        model, data = bert(num_labels=2), sentences(6, lambda n, tokens: n % 2)
        for options, message in [
            ({"metrics": torchmetrics.MeanMetric()}, "Import the metric from exactmetrics"),
            ({"metrics": len}, "a function goes in compute_metrics="),
            ({"metrics": dict.fromkeys("ab", accuracy())}, "two names"),
            ({"metrics": {"a": accuracy()}, "metric_inputs": {"b": len}}, r"same names; `metrics` has \['a'\]"),
            ({"exact_loss": "yes"}, "True, False or a function"),
            ({"metrics": {"loss": accuracy(2)}}, "Two results are named 'eval_loss'"),
            ({"metrics": em.BinaryAUROC()}, "of shapes.*metric_inputs="),
        ]:
            with pytest.raises(em.InputError, match=message):
                trainer(model, **options).evaluate(data)
        with pytest.raises(em.InputError, match="Put it first"):
            type("Late", (transformers.Trainer, ExactTrainerMixin), {})
        with pytest.warns(em.InexactWarning, match="4 of the sampler's 6"):
            trainer(model, 4, arguments={"dataloader_drop_last": True}).evaluate(data)

        def scores(outputs, batch):
            return outputs.logits.softmax(1)[:, 1], batch["labels"]

        value = trainer(model, metrics=em.BinaryAUROC(), metric_inputs=scores).evaluate(data)["eval_BinaryAUROC"]
        assert value == close(sk.roc_auc_score([0, 1] * 3, scores(model(**padded(data)), {"labels": 0})[0].detach()))

    pool.run(1, run)


def test_the_private_parts_that_are_relied_on(pool):
    def run(rank):
        made = trainer(llama(), metrics=em.Perplexity(-100), metric_columns=["file", "input_ids"])
        assert internals.unknown_to_model(made, ["file", "input_ids"]) == ["file"]
        assert made._loss_shifts_labels
        models = (llama(), gpt(), t5(), bert(), OwnLanguageModel(True, 0))
        assert [internals.is_causal(trainer(model)) for model in models] == [True, True, False, False, None]
        assert internals.unsharded(made.get_eval_dataloader(texts())) is None
        for dispatch in (True, False):
            streaming = trainer(llama(), arguments={"accelerator_config": {"dispatch_batches": dispatch}})
            loader, *place = internals.unsharded(streaming.get_eval_dataloader(Stream(texts(5))))
            assert ([len(batch["labels"]) for batch in loader], place) == ([2, 2, 1], [rank, 2])
        replaced = ("prediction_step", "compute_loss", "gather_function", "data_collator", "_signature_columns")
        before = [getattr(made, name) for name in replaced]
        made.evaluate([{**each, "file": "a"} for each in texts(3)])
        assert [getattr(made, name) for name in replaced] == before

    pool.run(2, run)


def test_without_transformers(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    monkeypatch.delitem(sys.modules, "exactmetrics.huggingface")
    with pytest.raises(ImportError, match="install the `transformers` extra"):
        __import__("exactmetrics.huggingface")


def test_a_subclass_of_metric(pool, logits):
    class Guesses(em.Metric):
        def __init__(self):
            super().__init__()
            self.add_state("guesses", [], dist_reduce_fx="cat")

        def update(self, preds, target):
            self.guesses.append(preds.argmax(1))

        def compute(self):
            return torch.cat(self.guesses)

    def job(size):
        made = trainer(bert(num_labels=3), size, metrics={"guesses": Guesses()})
        with warnings.catch_warnings():
            warnings.simplefilter("error", em.InexactWarning)
            return [made.evaluate(data)["eval_guesses"] for data in (sentences(), Stream(sentences()))]

    assert on_any_split(pool, job) == [logits.argmax(1).tolist()] * 2
