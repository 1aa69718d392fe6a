"""Every public path of the installed TorchMetrics imports under our name."""

import importlib
import importlib.util
import inspect
import pkgutil
import re
import subprocess
import sys

import pytest
import torchmetrics

import exactmetrics as em

MODULES = ["torchmetrics"] + [
    each.name
    for each in pkgutil.walk_packages(torchmetrics.__path__, "torchmetrics.")
    if "._" not in each.name and not each.name.startswith("torchmetrics.utilities")
]
# These hold or combine other metrics, are there to be subclassed, or take no samples.
NOT_EXACT = re.compile(
    r"torchmetrics\.(wrappers|metric)\b|.*\.(RetrievalMetric|BaseAggregator|Running.*|PerceptualPathLength)$"
)


def public(module):
    """What a package exports, or a module defines."""
    if hasattr(module, "__path__"):
        return {name: getattr(module, name) for name in module.__all__}
    found = ((name, item) for name, item in vars(module).items() if inspect.isclass(item) or inspect.isfunction(item))
    return {name: item for name, item in found if item.__module__ == module.__name__ and name[0] != "_"}


def test_every_public_path():
    paths, objects = 0, {}
    for path in MODULES:
        ours = importlib.import_module(path.replace("torchmetrics", "exactmetrics", 1))
        for name, stock in public(importlib.import_module(path)).items():
            item, paths = getattr(ours, name), paths + 1
            assert (inspect.isclass(item), callable(item)) == (inspect.isclass(stock), callable(stock)), (path, name)
            if inspect.isclass(stock) and issubclass(stock, torchmetrics.Metric):
                assert item is objects.setdefault(name, item), f"{name} differs by path"
                if not NOT_EXACT.match(f"{stock.__module__}.{name}"):
                    chooses_by_task = "task" in inspect.signature(stock.__new__).parameters
                    assert issubclass(item, em.ExactMetric) or (chooses_by_task and item is not stock), (path, name)
                    if hasattr(ours, "__path__"):  # what a domain exports is at the top level too
                        assert getattr(em, name) is item
    assert paths > 870


def test_a_function_is_not_hidden_by_the_module_of_its_name():
    importlib.import_module("exactmetrics.functional.text.perplexity")
    assert callable(importlib.import_module("exactmetrics.functional.text").perplexity)


NEEDS = {
    "FrechetInceptionDistance": "torch-fidelity",
    "IntersectionOverUnion": "torchvision",
    "LearnedPerceptualImagePatchSimilarity": "torchvision",
    "VideoMultiMethodAssessmentFusion": "vmaf",
}
HAS_TORCHVISION = importlib.util.find_spec("torchvision") is not None  # as under `make test-newest`


@pytest.mark.parametrize(
    ("name", "package"), [each for each in NEEDS.items() if not HAS_TORCHVISION or each[1] != "torchvision"]
)
def test_a_class_that_needs_an_absent_package_says_which(name, package):
    with pytest.raises((ModuleNotFoundError, RuntimeError), match=f"(?i){package}"):
        getattr(em, name)()


def test_what_does_not_exist():
    with pytest.raises(ImportError, match="Nope"):
        from exactmetrics.image import Nope  # noqa: F401
    with pytest.raises(ModuleNotFoundError, match=r"exactmetrics\.image\.nope"):
        importlib.import_module("exactmetrics.image.nope")
    with pytest.raises(ModuleNotFoundError, match=r"importing from torchmetrics\.utilities"):
        importlib.import_module("exactmetrics.utilities.data")
    assert not hasattr(em, "Nope") and not hasattr(em, "nope") and not hasattr(em, "utilities")


def test_names_load_when_they_are_used():
    program = """
import sys, exactmetrics
assert "exactmetrics.core" not in sys.modules
from exactmetrics import Accuracy, MetricCollection
assert not {"exactmetrics.retrieval", "exactmetrics.analysis"} & set(sys.modules)
from exactmetrics import *
from exactmetrics.audio import *
assert exactmetrics.image.psnr.PeakSignalNoiseRatio is PeakSignalNoiseRatio and SignalNoiseRatio and interval
"""
    subprocess.run([sys.executable, "-c", program], check=True)
