"""The Fashion-MNIST example, on scikit-learn's digits in Fashion-MNIST's files."""

import gzip
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits
from sklearn.neighbors import NearestNeighbors

EXAMPLE = str(Path(__file__).parents[2] / "examples" / "fashion_mnist.py")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """A folder of compressed IDX files, with 1,100 digits of 28 x 28 pixels in each set."""
    folder, digits = tmp_path_factory.mktemp("digits"), load_digits()
    images = np.pad(digits.images.repeat(3, 1).repeat(3, 2) * 15, [(0, 0), (2, 2), (2, 2)])
    for split, rows in (("train", slice(1100)), ("t10k", slice(-1100, None))):
        for kind, array in (("images", images[rows]), ("labels", digits.target[rows])):
            raw = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.astype("u1").tobytes()
            (folder / f"{split}-{kind}-idx{array.ndim}-ubyte.gz").write_bytes(gzip.compress(raw))
    return folder


def test_it_keeps_the_checkpoint_with_the_best_recall(pool, data, tmp_path):
    def run(rank):
        trainer = runpy.run_path(EXAMPLE)["main"]([f"--data={data}", f"--out={tmp_path}", "--limit=1001"])
        assert trainer.lightning_module.test_retrieval["recall@1"].coverage()[:3] == (1001, 1, 1001)
        return trainer.checkpoint_callback.best_model_score.item(), trainer.callback_metrics["recall@1"].item()

    (best, tested), again = pool.run(2, run)
    assert (best, tested) == again

    example, (checkpoint,) = runpy.run_path(EXAMPLE), tmp_path.iterdir()
    model = example["Embedder"].load_from_checkpoint(checkpoint)
    for logged, split, start in ((best, "train", 900), (tested, "t10k", 0)):
        images, labels = example["load"](data, split, 1001)[start:]
        embeddings = torch.empty(len(labels), 32, dtype=torch.float64)
        for rank in range(2):  # in the ranks' own batches, since a convolution's last bits may depend on them
            rows = torch.arange(rank, len(labels) + 1, 2) % len(labels)
            embeddings[rows] = torch.cat([model(batch).detach() for batch in images[rows].split(256)]).double()
        _, nearest = NearestNeighbors(n_neighbors=1, metric="cosine").fit(embeddings).kneighbors()
        assert logged == (labels[nearest[:, 0]] == labels).sum().item() / len(labels) > 0.4


def test_it_reads_a_folder_of_unpacked_files_and_names_a_missing_one(data, tmp_path):
    example, name = runpy.run_path(EXAMPLE), "t10k-labels-idx1-ubyte"
    (tmp_path / name).write_bytes(gzip.decompress((data / f"{name}.gz").read_bytes()))
    assert example["read"](tmp_path, name).tolist() == load_digits().target[-1100:].tolist()
    with pytest.raises(SystemExit, match=r"train-images.*dataset-fashion-mnist.*--data"):
        example["main"]([f"--data={tmp_path}"])
