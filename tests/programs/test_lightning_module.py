"""lightning_module.py, with only its import changed and the callback added, on real processes."""

import warnings
from pathlib import Path

import pytest

STOCK = Path(__file__).with_name("lightning_module.py").read_text()
EXACT = STOCK.replace(
    "from torchmetrics import", "from exactmetrics.lightning import ExactEvaluation\nfrom exactmetrics import"
).replace("callbacks=[]", "callbacks=[ExactEvaluation()]")


def run(rank, source, ranks):
    exec(compile(source, "lightning_module.py", "exec"), program := {"__name__": "program"})
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for about_lightning in (".* does not have many workers", ".*LeafSpec", "GPU available but not used"):
            warnings.filterwarnings("ignore", about_lightning)
        return program["main"](ranks)


def test_the_stock_values_in_one_process_and_the_same_bits_on_more(pool):
    stock, alone = run(0, STOCK, 1), run(0, EXACT, 1)
    assert alone == [pytest.approx(epoch, rel=1e-6) for epoch in stock]
    assert any(epoch["val/acc"] < epoch["val/acc_best"] and epoch["val/f1"] < epoch["val/f1_best"] for epoch in alone)
    for ranks in (2, 3):
        assert pool.run(ranks, run, EXACT, ranks) == [alone] * ranks
