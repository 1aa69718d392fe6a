"""Trains a small embedding model on Fashion-MNIST with Lightning DDP, and keeps the best checkpoint by recall@1.

    python examples/fashion_mnist.py --devices 2 --epochs 3

The four IDX files come from Debian's `dataset-fashion-mnist` package, or from the folder given as `--data`.
The end of the training set is held out to choose the checkpoint, which is then scored on the test set.
"""

import argparse
import gzip
from pathlib import Path

import lightning as L
import numpy as np
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import exactmetrics as em
from exactmetrics.lightning import ExactEvaluation


class Embedder(L.LightningModule):
    """A convolutional network, trained to put each image near a learnt point for its class."""

    def __init__(self, dimensions: int = 32) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.network = nn.Sequential(
            nn.Conv2d(1, 16, 5, stride=2, padding=2),
            nn.ReLU(),
            nn.Conv2d(16, 32, 3, stride=2, padding=1),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(32 * 7 * 7, 128),
            nn.ReLU(),
            nn.Linear(128, dimensions),
        )
        self.proxies = nn.Parameter(torch.randn(10, dimensions))
        retrieval = ["recall@1", "recall@10", "map@r"]
        self.val_retrieval = em.RetrievalMetrics(retrieval, distance="cosine")
        self.test_retrieval = em.RetrievalMetrics(retrieval, distance="cosine")

    def forward(self, images: Tensor) -> Tensor:
        return nn.functional.normalize(self.network(images[:, None] / 255))

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        images, labels = batch
        return nn.functional.cross_entropy(16 * self(images) @ nn.functional.normalize(self.proxies).T, labels)

    def validation_step(self, batch: list[Tensor], batch_idx: int) -> None:
        images, labels = batch
        self.val_retrieval.update(self(images), labels)  # every image is a query against all the others
        self.log_dict(self.val_retrieval, prog_bar=True)

    def test_step(self, batch: list[Tensor], batch_idx: int) -> None:
        images, labels = batch
        self.test_retrieval.update(self(images), labels)
        self.log_dict(self.test_retrieval)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=2e-3)


def read(folder: Path, name: str) -> Tensor:
    """An IDX file of bytes, compressed or not."""
    if (folder / name).exists():
        raw = (folder / name).read_bytes()
    elif (folder / f"{name}.gz").exists():
        raw = gzip.decompress((folder / f"{name}.gz").read_bytes())
    else:
        raise SystemExit(f"{folder} holds no {name}(.gz). Install dataset-fashion-mnist, or name a folder with --data.")
    shape = np.frombuffer(raw, ">u4", count=raw[3], offset=4)
    return torch.tensor(np.frombuffer(raw, np.uint8, offset=4 + shape.nbytes).reshape(shape))


def load(folder: Path, split: str, limit: int | None) -> TensorDataset:
    images, labels = read(folder, f"{split}-images-idx3-ubyte"), read(folder, f"{split}-labels-idx1-ubyte")
    return TensorDataset(images[:limit], labels[:limit].long())


def main(arguments: list[str] | None = None) -> L.Trainer:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--out", type=Path, default=Path("checkpoints"), help="where the best checkpoint goes")
    parser.add_argument("--accelerator", default="cpu")
    parser.add_argument("--devices", type=int, default=2)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--limit", type=int, help="use only this many images of each set")
    options = parser.parse_args(arguments)

    known, test = (load(options.data, split, options.limit) for split in ("train", "t10k"))
    cut = len(known) * 9 // 10
    train, val = TensorDataset(*known[:cut]), TensorDataset(*known[cut:])

    L.seed_everything(0)
    best = ModelCheckpoint(options.out, monitor="recall@1", mode="max")
    trainer = L.Trainer(
        accelerator=options.accelerator,
        devices=options.devices,
        max_epochs=options.epochs,
        callbacks=[ExactEvaluation(), best],
        logger=False,
    )
    model = Embedder()
    trainer.fit(model, DataLoader(train, batch_size=64, shuffle=True), DataLoader(val, batch_size=256))
    trainer.test(model, DataLoader(test, batch_size=256), ckpt_path="best")
    trainer.print(f"Kept {best.best_model_path}, with a validation recall@1 of {best.best_model_score:.4f}.")
    return trainer


if __name__ == "__main__":
    main()
