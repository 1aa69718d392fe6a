"""What type checkers see of the names that `_mirror.py` supplies."""

import importlib
import os
import re
import shutil
import subprocess
import sys
import zipfile

import pytest
import torchmetrics

import exactmetrics as em
from tests.stubs import make
from tests.test_mirror import MODULES, public

REPOSITORY = make.ROOT.parent
PROGRAM = """\
import torch
import exactmetrics as em
import exactmetrics.functional as F
from exactmetrics.classification import BinaryAccuracy
from exactmetrics.functional.image import structural_similarity_index_measure as ssim
from exactmetrics.image import PeakSignalNoiseRatio, TotalVariation
from exactmetrics.image.sam import SpectralAngleMapper
from exactmetrics.image.ssim import StructuralSimilarityIndexMeasure

class Mine(TotalVariation): ...

x = torch.ones(1)
variation: TotalVariation = Mine(reduction="sum", name="mine")
exact: em.ExactMetric = variation
variation.update(x, index=[0])
ssim(x, x, data_range=1.0)
em.Accuracy(task="binary").update(x, x)
reveal_type(variation.snapshot())  # dict[str, Any]
reveal_type(em.SignalNoiseRatio(zero_mean=True))  # exactmetrics.audio.SignalNoiseRatio
reveal_type(BinaryAccuracy())  # exactmetrics.classification.accuracy.BinaryAccuracy
reveal_type(PeakSignalNoiseRatio(1.0))  # exactmetrics.image.psnr.PeakSignalNoiseRatio
reveal_type(F.accuracy(x, x, task="binary"))  # torch._tensor.Tensor
reveal_type(em.functional.text.perplexity(x, x))  # torch._tensor.Tensor
TotalVariation(reduction="median")  # [arg-type]
F.accuracy(x, x, task="binary", treshold=0.5)  # [call-arg]
em.PeakSignalNoiseRation()  # [attr-defined]
"""
# mypy reads only the parts of torch and other libraries that the programs need, which is much faster.
SETTINGS = """\
[mypy]
follow_imports = skip
[mypy-torchmetrics.*,torch,torch._tensor,torch.nn,torch.nn.modules,torch.nn.modules.module]
follow_imports = silent
[mypy-exactmetrics.*]
follow_imports = silent
implicit_reexport = False
"""
ONLY_INSTALLED = """\
import exactmetrics.image.arniqa
reveal_type(StructuralSimilarityIndexMeasure())  # exactmetrics.image.ssim.StructuralSimilarityIndexMeasure
reveal_type(SpectralAngleMapper())  # exactmetrics.image.SpectralAngleMapper
reveal_type(exactmetrics.image.arniqa.ARNIQA())  # exactmetrics.image.arniqa.ARNIQA
em.image.PeakSignalNoiseRation()  # [attr-defined]
"""


def said_by_mypy(program, folder, **environment):
    """By line, the revealed type or the error's code."""
    (folder / "program.py").write_text(program)
    (folder / "mypy.ini").write_text(SETTINGS)
    command = [sys.executable, "-m", "mypy", "program.py"]
    done = subprocess.run(command, cwd=folder, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 1, done.stdout + done.stderr
    said = re.findall(r'program\.py:(\d+): (?:note: Revealed type is "(.*)"|error: .*(\[[\w-]+\]))$', done.stdout, re.M)
    return [(int(number), (revealed or error).replace("builtins.", "")) for number, revealed, error in said]


def comments(program):
    return [
        (number, line.partition("  # ")[2]) for number, line in enumerate(program.splitlines(), 1) if "  # " in line
    ]


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A user's folder. The tests share mypy's cache in it."""
    return tmp_path_factory.mktemp("project")


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """A folder with the unpacked wheel, which is built from the source distribution."""
    folder = tmp_path_factory.mktemp("wheel")
    shutil.copytree(make.ROOT, folder / "source/exactmetrics", ignore=shutil.ignore_patterns("__pycache__", "*.so"))
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(REPOSITORY / name, folder / "source")
    command = [sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, folder / "source"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        wheel.extractall(folder / "site")
    return folder / "site"


@pytest.mark.extension
def test_the_wheel_has_the_extension_and_not_its_sources(installed):
    (built,) = installed.rglob("_compiled*")
    assert not list(installed.rglob("*.[ch]"))
    if sys.version_info >= (3, 11):
        assert built.name == "_compiled.abi3.so" and list(installed.parent.glob("*-cp311-abi3-*.whl"))


def test_the_stubs_are_current():
    files = make.expected()
    assert set(make.ROOT.rglob("__init__.pyi")) <= files.keys()
    if torchmetrics.__version__.startswith("1.9."):
        stale = [str(path) for path, text in files.items() if not path.exists() or path.read_text() != text]
    else:  # they list the names of 1.9, which has all of 1.8's
        stale = [str(path) for path in files if not path.exists()]
    assert not stale, "Run `python -m tests.stubs.make`."


def test_mypy_in_a_checkout(project):
    assert said_by_mypy(PROGRAM, project, PYTHONPATH=str(REPOSITORY)) == comments(PROGRAM)


def test_mypy_knows_every_public_path_of_the_wheel(installed, project):
    paths = [("exactmetrics", name) for name in em.__all__]
    for module in MODULES:
        ours = module.replace("torchmetrics", "exactmetrics", 1)
        paths += [(ours, name) for name in public(importlib.import_module(module))]
    paths = [path for path in paths if path[1] != "InferenceSession"]  # a stand-in for an absent package's class
    snippet = PROGRAM + ONLY_INSTALLED
    lines = [f"from {module} import {name} as n{i}; reveal_type(n{i})" for i, (module, name) in enumerate(paths)]
    said = said_by_mypy(snippet + "\n".join(lines), project, PYTHONPATH=str(installed))
    start = snippet.count("\n") + 1
    assert [each for each in said if each[0] < start] == comments(snippet)
    types = [(paths[number - start], text) for number, text in said if number >= start]
    unknown = sorted({".".join(path) for path, text in types if text == "Any" or text.startswith("[")})
    assert not unknown, "Import these under `if TYPE_CHECKING:` in their modules:\n" + "\n".join(unknown)
    assert len(types) == len(paths) > 1000


def test_folders_of_stubs_in_the_wheel_import_as_mirrors(installed):
    program = """
import exactmetrics as em
from exactmetrics.audio.snr import SignalNoiseRatio
from exactmetrics.functional.classification.accuracy import binary_accuracy
assert em.audio.SignalNoiseRatio is SignalNoiseRatio and issubclass(SignalNoiseRatio, em.ExactMetric)
print(em.__file__, binary_accuracy([1, 0], [1, 1]).item())
"""
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=installed, text=True)
    assert printed == f"{installed / 'exactmetrics/__init__.py'} 0.5\n"
