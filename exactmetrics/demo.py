"""`python -m exactmetrics.demo`: evaluates a model in 1, 2 and 4 processes, and compares two of its checkpoints."""

import sys
from typing import Any, NamedTuple

import numpy as np
import torch
import torchmetrics
from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from . import analysis, classification, retrieval
from .distributed import all_gather
from .distributed.launch import launch
from .kernels import extension
from .loaders import track

WORLD_SIZES = (1, 2, 4)
_TRAINING_ROWS = 1200  # of 1,797; neither 2 nor 4 divides the rest, so the sampler pads
_EPOCHS = (5, 60)  # of the two checkpoints
_TASK: dict[str, Any] = {"task": "multiclass", "num_classes": 10}


class Scores(NamedTuple):
    accuracy: float
    average_precision: float
    recall_at_1: float


class Report(NamedTuple):
    """What one rank found."""

    exact: Scores
    padded: Scores  # of the same batches, without exactmetrics
    comparison: analysis.Comparison
    by_digit: analysis.Slices


class Network(NamedTuple):
    """A perceptron with one hidden layer, which serves as the embedding.

    Pixels are small integers and weights are multiples of 2**-12, so float64 holds every product and sum
    exactly. A sample's outputs are therefore the same in any batch, which is the model's part of the promise.
    """

    weights: list[np.ndarray]
    biases: list[np.ndarray]

    def __call__(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        hidden = np.maximum(pixels.numpy() / 16 @ self.weights[0] + self.biases[0], 0)
        return torch.from_numpy(hidden), torch.from_numpy(hidden @ self.weights[1] + self.biases[1])


def train() -> tuple[list[Network], np.ndarray, np.ndarray]:
    """Two checkpoints of a network fitted to some of the digits, and the pixels and labels of the others."""
    from sklearn.datasets import load_digits
    from sklearn.neural_network import MLPClassifier

    pixels, labels = load_digits(return_X_y=True)
    model, checkpoints = MLPClassifier([32], learning_rate_init=0.01, random_state=0), []
    for epoch in range(1, _EPOCHS[-1] + 1):
        model.partial_fit(pixels[:_TRAINING_ROWS] / 16, labels[:_TRAINING_ROWS], classes=range(10))
        if epoch in _EPOCHS:
            rounded = ([np.round(each * 2**12) / 2**12 for each in part] for part in (model.coefs_, model.intercepts_))
            checkpoints.append(Network(*rounded))
    return checkpoints, pixels[_TRAINING_ROWS:], labels[_TRAINING_ROWS:].astype(np.int64)


def evaluate(rank: int, checkpoints: list[Network], pixels: np.ndarray, labels: np.ndarray) -> Report:
    """One rank's work."""
    dataset = TensorDataset(torch.from_numpy(pixels), torch.from_numpy(labels))
    loader = DataLoader(dataset, batch_size=64, sampler=DistributedSampler(dataset, rank=rank))
    early, late = (_accuracy_by_digit(network, loader) for network in checkpoints)
    by_digit = analysis.by_slice(late, "digit", interval=True)
    return Report(*_scores(checkpoints[-1], loader), analysis.compare(early, late), by_digit)


def _accuracy_by_digit(network: Network, loader: DataLoader) -> Any:
    accuracy = classification.Accuracy(**_TASK)
    for x, y in track(loader, accuracy):
        accuracy.update(network(x)[1], y, slices={"digit": y})
    return accuracy


def _scores(network: Network, loader: DataLoader) -> tuple[Scores, Scores]:
    """Our scores, and those of the same batches with their padding."""
    ours = [classification.Accuracy(**_TASK), classification.AveragePrecision(**_TASK)]
    stock = [torchmetrics.Accuracy(**_TASK), torchmetrics.AveragePrecision(**_TASK)]
    recall, kept = retrieval.RecallAtK(k=1), []
    for x, y in track(loader, *ours, recall):
        embeddings, logits = network(x)
        for metric in (*ours, *stock):
            metric.update(logits, y)
        recall.update(embeddings, y)
        kept.append((embeddings, y))
    exact = Scores(*(metric.compute().item() for metric in (*ours, recall)))
    accuracy, average_precision = (metric.compute().item() for metric in stock)
    gathered = [all_gather(torch.cat(column)) for column in zip(*kept, strict=True)]
    return exact, Scores(accuracy, average_precision, _recall_at_1(*gathered))


def reference(network: Network, pixels: np.ndarray, labels: np.ndarray) -> Scores:
    """What scikit-learn makes of the whole dataset."""
    from sklearn.metrics import accuracy_score, average_precision_score

    embeddings, logits = network(torch.from_numpy(pixels))
    return Scores(
        accuracy_score(labels, logits.argmax(1)),
        average_precision_score(np.eye(10)[labels], logits.softmax(1)),
        _recall_at_1(embeddings, torch.from_numpy(labels)),
    )


def _recall_at_1(embeddings: Tensor, labels: Tensor) -> float:
    from sklearn.neighbors import NearestNeighbors

    _, nearest = NearestNeighbors(n_neighbors=1, algorithm="kd_tree").fit(embeddings).kneighbors()
    return (labels[nearest[:, 0]] == labels).sum().item() / len(labels)


def main() -> int:
    """Prints the results. The exit status says whether the promise held."""
    checkpoints, pixels, labels = train()
    expected = reference(checkpoints[-1], pixels, labels)
    runs = {size: launch(size, evaluate, checkpoints, pixels, labels) for size in WORLD_SIZES}
    reports = [report for ranks in runs.values() for report in ranks]

    print(f"A small network on {len(labels)} held-out digits, in real processes joined by gloo.")
    print(f"The inner loops run in {extension.describe()}.")
    print("\n1. Does the number of processes change the result?\n")
    print(f"{'':14}{'processes':>9}" + "".join(f"{name:>20}" for name in ("accuracy", "AP", "recall@1")))
    rows = [("scikit-learn", 1, expected)]
    rows += [("exactmetrics", size, ranks[0].exact) for size, ranks in runs.items()]
    rows += [("without", size, ranks[0].padded) for size, ranks in runs.items()]
    for name, size, scores in rows:
        print(f"{name:14}{size:9}" + "".join(f"{score:20.16f}" for score in scores))
    print("\n'without' is TorchMetrics and a gathered search on the same batches, which count the sampler's padding.")

    print(f"\n2. Is the accuracy after {_EPOCHS[1]} epochs really higher than after {_EPOCHS[0]}?\n")
    print(reports[0].comparison)
    by_digit = reports[0].by_digit
    print("\n3. Where is the later checkpoint worst?\n")
    print(f"On the digit {by_digit.worst_key}: {by_digit[by_digit.worst_key]}")

    distinct = {str([each.exact, each.comparison.to_dict(), each.by_digit.to_dict()]) for each in reports}
    error = np.abs(np.array([each.exact for each in reports]) - expected).max()
    verdict = "the same bits on every rank of every run" if len(distinct) == 1 else "DIFFERENT values between runs"
    print(f"\nAll three answers have {verdict}. The scores are at most {error:.1g} from scikit-learn's.")
    return 0 if len(distinct) == 1 and error <= 1e-12 else 1


if __name__ == "__main__":
    sys.exit(main())
