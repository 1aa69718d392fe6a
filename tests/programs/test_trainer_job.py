"""trainer_job.py, with only the imports of the metrics and of the Trainer changed, on real processes."""

import warnings
from pathlib import Path

import pytest

STOCK = Path(__file__).with_name("trainer_job.py").read_text()
EXACT = STOCK.replace("from torchmetrics", "from exactmetrics").replace(
    "from transformers import Trainer", "from exactmetrics.huggingface import ExactTrainer as Trainer"
)


def run(rank, source, folder, ranks):
    exec(compile(source, "trainer_job.py", "exec"), program := {"__name__": "program"})
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        warnings.filterwarnings("ignore", ".*pin_memory")
        return program["main"](folder, ranks)


def test_the_stock_values_in_one_process_and_the_same_bits_on_more(pool, tmp_path):
    ((stock, stock_guesses),) = pool.run(1, run, STOCK, tmp_path / "stock", 1)
    ((alone, guesses),) = pool.run(1, run, EXACT, tmp_path / "1", 1)
    assert alone == [pytest.approx(epoch, rel=1e-6) for epoch in stock]
    assert guesses == stock_guesses
    assert alone[-2]["f1"] < alone[-1]["f1"] == alone[-1]["best_f1"]  # the best model was not the last
    for ranks in (2, 3):
        assert pool.run(ranks, run, EXACT, tmp_path / str(ranks), ranks) == [(alone, guesses)] * ranks
