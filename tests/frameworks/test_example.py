"""The Fashion-MNIST example, on a small part of the real data."""

import gzip
import os
import runpy
from pathlib import Path

import pytest
import torch
from sklearn.neighbors import NearestNeighbors

EXAMPLE = str(Path(__file__).parents[2] / "examples" / "fashion_mnist.py")
DATA = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))


def test_it_keeps_the_checkpoint_with_the_best_recall(pool, tmp_path):
    def run(rank):
        trainer = runpy.run_path(EXAMPLE)["main"]([f"--data={DATA}", f"--out={tmp_path}", "--limit=1001"])
        assert trainer.lightning_module.test_retrieval["recall@1"].coverage()[:3] == (1001, 1, 1001)
        return trainer.checkpoint_callback.best_model_score.item(), trainer.callback_metrics["recall@1"].item()

    (best, tested), again = pool.run(2, run)
    assert (best, tested) == again

    example, (checkpoint,) = runpy.run_path(EXAMPLE), tmp_path.iterdir()
    model = example["Embedder"].load_from_checkpoint(checkpoint)
    for logged, split, start in ((best, "train", 900), (tested, "t10k", 0)):
        images, labels = example["load"](DATA, split, 1001)[start:]
        embeddings = torch.empty(len(labels), 32, dtype=torch.float64)
        for rank in range(2):  # in the ranks' own batches, since a convolution's last bits may depend on them
            rows = torch.arange(rank, len(labels) + 1, 2) % len(labels)
            embeddings[rows] = torch.cat([model(batch).detach() for batch in images[rows].split(256)]).double()
        _, nearest = NearestNeighbors(n_neighbors=1, metric="cosine").fit(embeddings).kneighbors()
        assert logged == (labels[nearest[:, 0]] == labels).sum().item() / len(labels) > 0.4


def test_it_reads_a_folder_of_unpacked_files_and_names_a_missing_one(tmp_path):
    example, name = runpy.run_path(EXAMPLE), "t10k-labels-idx1-ubyte"
    (tmp_path / name).write_bytes(gzip.decompress((DATA / f"{name}.gz").read_bytes()))
    assert example["read"](tmp_path, name).bincount().tolist() == [1000] * 10
    with pytest.raises(SystemExit, match=r"train-images.*dataset-fashion-mnist.*--data"):
        example["main"]([f"--data={tmp_path}"])
