"""The data that both sides of a benchmark get."""

import gzip
import os
from pathlib import Path

import numpy as np
import torch


def generator(seed=0):
    return torch.Generator().manual_seed(seed)


def embeddings(rows, dim, per_class=5, noise=1.0, seed=0):
    """Shuffled classes around random centres, with enough noise for a recall@1 of about 0.7.

    That is a hard case for us: a query is dropped only when it has missed, and no direction matters less.
    """
    rng = generator(seed)
    labels = torch.randperm(rows, generator=rng) // per_class
    centres = torch.randn(int(labels.max()) + 1, dim, generator=rng)
    noise *= (dim / 11.5) ** 0.25 * 0.76
    return torch.randn(rows, dim, generator=rng).mul_(noise).add_(centres[labels]), labels


def trained(rows, dim):
    """Embeddings whose variance falls off from axis to axis, as a trained model's does, in a random basis."""
    x, labels = embeddings(rows, dim, noise=0.4 * (128 / dim) ** 0.25)
    basis = torch.linalg.qr(torch.randn(dim, dim, generator=generator(1))).Q
    return (x / torch.arange(4, dim + 4) ** 1.0) @ basis, labels


def degenerate(kind, rows, dim, per_class):
    x, labels = embeddings(rows, dim, per_class)
    return (
        {
            "ordinary": lambda: x,
            "untrained": lambda: torch.randn(rows, dim, generator=generator(1)),
            "collapsed": lambda: x[:1].repeat(rows, 1),
            "nearly collapsed": lambda: x[0] + 1e-6 * x,
            "heavily duplicated": lambda: x[torch.randint(100, (rows,), generator=generator(1))],
            "binary": lambda: (x > 0).float(),
            "sparse": lambda: (
                x / x.std() - 1.9
            ).relu(),  # 3% of the elements are not 0; at 128, 90% of the products are
            "clumps": lambda: x[:5][labels % 5] + 3e-7 * x,
            "clumps across classes": lambda: x[:5][torch.arange(rows) % 5] + 3e-7 * x,
            "outlying dimensions": lambda: x * torch.where(torch.arange(dim) < 2, 20, 1),
        }[kind](),
        labels,
    )


def fashion_mnist(rows):
    """The test images as float32 pixels from 0 to 1, and their labels."""
    folder = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))
    pixels = np.frombuffer(gzip.decompress((folder / "t10k-images-idx3-ubyte.gz").read_bytes()), np.uint8, offset=16)
    labels = np.frombuffer(gzip.decompress((folder / "t10k-labels-idx1-ubyte.gz").read_bytes()), np.uint8, offset=8)
    return torch.tensor(pixels.reshape(-1, 784)[:rows]) / 255, torch.tensor(labels[:rows]).long()


def binary_scores(rows):
    rng = generator()
    target = (torch.rand(rows, generator=rng) < 0.1).long()
    return (torch.randn(rows, generator=rng) + 1.5 * target).sigmoid(), target


def class_logits(rows, classes):
    rng = generator()
    target = torch.randint(classes, (rows,), generator=rng)
    logits = torch.randn(rows, classes, generator=rng)
    logits[torch.arange(rows), target] += 3
    return logits, target


def class_labels(rows, classes):
    """Predicted and true classes, which agree for about 80% of the rows."""
    rng = generator()
    target, guesses = torch.randint(classes, (2, rows), generator=rng)
    return torch.where(torch.rand(rows, generator=rng) < 0.8, target, guesses), target


def batches(size, *columns):
    return zip(*(column.split(size) for column in columns), strict=True)
