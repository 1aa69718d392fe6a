"""What exactness costs for the classes that run TorchMetrics' own code, and what importing the package costs."""

import compileall
import random
import statistics
import subprocess
import sys
from functools import partial
from pathlib import Path

import torch
import torchmetrics
from torch.utils.data import DataLoader

import exactmetrics as em
from benchmarks.measure import Case, compare


def images(rows):
    target = torch.rand(rows, 3, 128, 128)
    return torch.rand_like(target).mul_(0.1).add_(target, alpha=0.9), target


def sounds(rows):
    return torch.randn(2, rows, 16_000)


def sentences(rows):
    return ([" ".join(random.choices("abcdefghij", k=20)) for _ in range(rows)] for _ in range(2))


WORK = {  # the metric from either library, one batch, and the number of samples
    "PSNR, 3 x 128 x 128": (lambda lib: lib.image.PeakSignalNoiseRatio(1.0), images, 1600),
    "SI-SDR, 16,000 values": (lambda lib: lib.audio.ScaleInvariantSignalDistortionRatio(), sounds, 3200),
    "match error rate, 20 words": (lambda lib: lib.text.MatchErrorRate(), sentences, 3200),
}


def loop(make, batch, samples):
    """The batches are made as they are needed, so the peak shows what the metric keeps."""
    torch.manual_seed(0)
    random.seed(0)
    metric, loader = make(), DataLoader(range(samples), 16)
    for rows in em.track(loader, metric) if isinstance(metric, em.ExactMetric) else loader:
        metric.update(*batch(len(rows)))
    return float(metric.compute())


def stock_case(title):
    make, batch, samples = WORK[title]
    peers = {"stock": lambda: make(torchmetrics), "replayed": lambda: em.Exact(make(torchmetrics))}
    return Case(
        title,
        lambda scale: (batch, int(samples * scale)),
        partial(loop, partial(make, em)),
        {name: partial(loop, peer) for name, peer in peers.items()},
        tolerance=1e-3,
    )


def stock(repeats):
    """Under `track`, in batches of 16, beside TorchMetrics' class and beside that class under `Exact`."""
    yield "Work", "Samples", "Ours", "TorchMetrics", "`Exact`, replaying", "Ours at ten times the samples"
    for title, (*_, samples) in WORK.items():
        timings = [*compare(stock_case, title, repeats).values(), compare(stock_case, title, 1, 10, ["ours"])["ours"]]
        yield title, f"{samples:,}", *(f"{each.seconds:.2f} s, {each.megabytes:,.0f} MB" for each in timings)


IMPORTS = [
    "import exactmetrics",
    "from exactmetrics import Accuracy, MetricCollection",
    "from exactmetrics.image import StructuralSimilarityIndexMeasure",
    "from exactmetrics.functional import accuracy",
]


def imports(repeats):
    """The time that an import takes once TorchMetrics is loaded, with compiled bytecode as after `pip install`."""
    yield "Statement", "Time"
    compileall.compile_dir(Path(em.__file__).parent, quiet=1)
    for statement in IMPORTS:
        program = f"import time, torchmetrics; start = time.time(); {statement}; print(time.time() - start)"
        times = [float(subprocess.check_output([sys.executable, "-c", program])) for _ in range(repeats)]
        yield f"`{statement}`", f"{statistics.median(times):.2f} s"


STUDIES = {study.__name__: study for study in (stock, imports)}
