import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from exactmetrics import demo
from exactmetrics.kernels import extension
from tests.helpers import bits

EXTRAS = {"faiss", "faiss_cpu", "lightning", "pytorch_lightning", "matplotlib"}


def test_the_table_without_extras(tmp_path):
    packages = [*Path(torch.__file__).parents[1].iterdir(), Path(demo.__file__).parent]
    for name, package in {package.name: package for package in packages}.items():
        if name.partition("-")[0] not in EXTRAS:
            (tmp_path / name).symlink_to(package)
    command = [sys.executable, "-S", "-m", "exactmetrics.demo"]  # -S leaves only the packages linked above
    environment = {**os.environ, "PYTHONPATH": str(tmp_path)}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=200)
    assert (done.returncode, done.stderr) == (0, "")
    assert extension.describe() in done.stdout
    rows = [line.split() for line in done.stdout.splitlines()]
    table = {(row[0], int(row[1])): [float(x) for x in row[2:]] for row in rows if len(row) == 5 and row[1].isdigit()}
    reference = table["scikit-learn", 1]
    assert min(reference) > 0.9
    assert table["exactmetrics", 1] == table["exactmetrics", 2] == table["exactmetrics", 4]
    assert table["exactmetrics", 1] == pytest.approx(reference, abs=1e-12)
    assert table["without", 1] == pytest.approx(reference, abs=1e-6)
    assert all(abs(padded - right) > 1e-6 for padded, right in zip(table["without", 4], reference, strict=True))

    checkpoints, pixels, labels = demo.train()
    early, late = (network(torch.from_numpy(pixels))[1].argmax(1).numpy() == labels for network in checkpoints)
    difference, low, high, p = re.search(
        r"^(\S+) \(95% interval (\S+) to (\S+); p . ([\d.e-]+)", done.stdout, re.M
    ).groups()
    assert float(difference) == pytest.approx(late.mean() - early.mean(), abs=1e-4)
    assert 0 < float(low) < float(difference) < float(high) and float(p) < 0.05
    assert f"On the digit {min(range(10), key=lambda digit: late[labels == digit].mean())}:" in done.stdout


def test_the_networks_outputs_do_not_depend_on_the_batch():
    (_, network), pixels, _ = demo.train()
    pixels = torch.from_numpy(pixels)
    for size in (1, 7):
        pieces = zip(*map(network, pixels.split(size)), strict=True)
        assert bits([torch.cat(piece) for piece in pieces]) == bits(network(pixels))
