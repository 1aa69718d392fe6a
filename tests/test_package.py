import re
import subprocess
import sys
from pathlib import Path

import exactmetrics as em

PACKAGE = Path(em.__file__).parent


def test_importing_loads_nothing_optional():
    program = """
import sys, torchmetrics
before = set(sys.modules)
import exactmetrics
from exactmetrics import Accuracy, Exact, RetrievalMetrics, interval, track
assert "torch.distributed.tensor" not in set(sys.modules) - before
print(*{name.partition(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)
"""
    loaded = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert set(loaded.split()) - {"tqdm"} == {"exactmetrics"}


def test_only_one_package_touches_torch_distributed():
    uses = re.compile(
        r"^\s*(import torch\.distributed|from torch\.distributed|from torch import .*\bdistributed)", re.M
    )
    users = {path.relative_to(PACKAGE).parts[0] for path in PACKAGE.rglob("*.py") if uses.search(path.read_text())}
    assert users == {"distributed"}
