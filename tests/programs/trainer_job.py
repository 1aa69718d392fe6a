"""A fine-tuning job as it is written for stock TorchMetrics. test_trainer_job.py changes only two imports."""

import torch
import transformers
from torchmetrics import AUROC, Accuracy, F1Score, MaxMetric, MetricCollection
from torchmetrics.functional import matthews_corrcoef
from transformers import Trainer

CLASSES = {"task": "multiclass", "num_classes": 3}


def sentences(size, seed):
    """Each token is its sentence's label, or noise."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.arange(size) % 3
    noise = torch.randint(40, (size, 6), generator=generator)
    tokens = torch.where(torch.rand(size, 6, generator=generator) < 0.2, labels[:, None], noise)
    return [{"input_ids": row, "labels": label} for row, label in zip(tokens, labels.tolist(), strict=True)]


class BagOfWords(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scores = torch.nn.Parameter(torch.randn(40, 3, generator=torch.Generator().manual_seed(0)))

    def forward(self, input_ids, labels=None):
        logits = self.scores[input_ids].sum(1)
        if labels is None:
            return {"logits": logits}
        return {"loss": torch.nn.functional.cross_entropy(logits, labels), "logits": logits}


def main(folder, ranks):
    """Trains, and returns each epoch's evaluation, that of the best model, and its guesses for unlabelled sentences."""
    scores = MetricCollection(
        {"accuracy": Accuracy(**CLASSES), "f1": F1Score(**CLASSES, average="macro"), "auroc": AUROC(**CLASSES)}
    )
    best_f1 = MaxMetric()

    def compute_metrics(prediction):
        logits, labels = torch.from_numpy(prediction.predictions), torch.from_numpy(prediction.label_ids)
        scores.reset()
        scores.update(logits, labels)
        results = scores.compute()
        best_f1.update(results["f1"])
        return {**results, "best_f1": best_f1.compute(), "mcc": matthews_corrcoef(logits, labels, **CLASSES)}

    model = BagOfWords()
    # Rprop reads only the gradient's sign, so any number of ranks trains the same model.
    optimizer = torch.optim.Rprop(model.parameters(), lr=1.0)
    arguments = transformers.TrainingArguments(
        folder,
        use_cpu=True,
        num_train_epochs=4,
        per_device_train_batch_size=48 // ranks,
        per_device_eval_batch_size=8,
        lr_scheduler_type="constant",
        eval_strategy="epoch",
        save_strategy="epoch",
        metric_for_best_model="f1",
        load_best_model_at_end=True,
        ddp_find_unused_parameters=False,
        disable_tqdm=True,
    )
    trainer = Trainer(
        model,
        arguments,
        train_dataset=sentences(48, seed=0),
        eval_dataset=sentences(47, seed=1),
        compute_metrics=compute_metrics,
        optimizers=(optimizer, None),
    )
    trainer.train()
    trainer.evaluate()
    history = [
        {name: entry[f"eval_{name}"] for name in ("loss", "accuracy", "f1", "best_f1", "auroc", "mcc")}
        for entry in trainer.state.log_history
        if "eval_loss" in entry
    ]
    unlabelled = [{"input_ids": each["input_ids"]} for each in sentences(5, seed=2)]
    return history, trainer.predict(unlabelled).predictions.tolist()
