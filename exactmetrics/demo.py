"""`python -m exactmetrics.demo`: one model, evaluated in 1, 2 and 4 processes, with and without exactmetrics."""

import sys
from typing import Any, NamedTuple

import numpy as np
import torch
import torchmetrics
from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from . import classification, retrieval
from .distributed import all_gather
from .distributed.launch import launch
from .kernels import extension
from .loaders import track

WORLD_SIZES = (1, 2, 4)
_TRAINING_ROWS = 1200  # of 1,797; neither 2 nor 4 divides the rest, so the sampler pads
_TASK: dict[str, Any] = {"task": "multiclass", "num_classes": 10}


class Scores(NamedTuple):
    accuracy: float
    average_precision: float
    recall_at_1: float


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


def train() -> tuple[Network, np.ndarray, np.ndarray]:
    """A network fitted to some of the digits, and the pixels and labels of the others."""
    from sklearn.datasets import load_digits
    from sklearn.neural_network import MLPClassifier

    pixels, labels = load_digits(return_X_y=True)
    fitted = MLPClassifier([32], learning_rate_init=0.01, random_state=0)
    fitted.fit(pixels[:_TRAINING_ROWS] / 16, labels[:_TRAINING_ROWS])
    rounded = ([np.round(each * 2**12) / 2**12 for each in arrays] for arrays in (fitted.coefs_, fitted.intercepts_))
    return Network(*rounded), pixels[_TRAINING_ROWS:], labels[_TRAINING_ROWS:].astype(np.int64)


def evaluate(rank: int, network: Network, pixels: np.ndarray, labels: np.ndarray) -> tuple[Scores, Scores]:
    """One rank's loop. Returns our scores, and those of the same batches with their padding."""
    dataset = TensorDataset(torch.from_numpy(pixels), torch.from_numpy(labels))
    loader = DataLoader(dataset, batch_size=64, sampler=DistributedSampler(dataset, rank=rank))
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
    """Prints the table. The exit status says whether the promise held."""
    job = train()
    expected = reference(*job)
    runs = {size: launch(size, evaluate, *job) for size in WORLD_SIZES}

    print(f"A small network on {len(job[2])} held-out digits, in real processes joined by gloo.")
    print(f"The inner loops run in {extension.describe()}.\n")
    print(f"{'':14}{'processes':>9}" + "".join(f"{name:>20}" for name in ("accuracy", "AP", "recall@1")))
    rows = [("scikit-learn", 1, expected)]
    for column, name in enumerate(["exactmetrics", "without"]):
        rows += [(name, size, ranks[0][column]) for size, ranks in runs.items()]
    for name, size, scores in rows:
        print(f"{name:14}{size:9}" + "".join(f"{score:20.16f}" for score in scores))

    distinct = {exact for ranks in runs.values() for exact, _ in ranks}
    error = np.abs(np.array(list(distinct)) - expected).max()
    verdict = "the same bits on every rank of every run" if len(distinct) == 1 else "DIFFERENT values between runs"
    print(f"\nexactmetrics: {verdict}, at most {error:.0e} from scikit-learn.")
    print("without:      TorchMetrics and a gathered search on the same batches, which count the sampler's padding.")
    return 0 if len(distinct) == 1 and error <= 1e-12 else 1


if __name__ == "__main__":
    sys.exit(main())
