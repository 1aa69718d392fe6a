"""plain_loop.py, with only its imports changed and the line with `track` added, on real processes."""

import warnings
from pathlib import Path

import pytest

STOCK = Path(__file__).with_name("plain_loop.py").read_text()
EXACT = (
    STOCK.replace("from torchmetrics import", "from torchmetrics import track,")
    .replace("from torchmetrics", "from exactmetrics")
    .replace("batches, metrics):\n", "batches, metrics):\n    batches = track(batches, metrics)\n")
)


def run(rank, source):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        exec(compile(source, "plain_loop.py", "exec"), program := {"__name__": "program"})
        return program["main"]()


def test_the_stock_training_and_the_same_bits_on_any_number_of_ranks(pool):
    scores = {}
    for ranks in (1, 2, 3):
        stock, exact = pool.run(ranks, run, STOCK), pool.run(ranks, run, EXACT)
        for (stock_steps, _), (steps, _) in zip(stock, exact, strict=True):
            assert steps == [pytest.approx(step, rel=1e-5) for step in stock_steps]
        scores[ranks] = stock[0][1], [each for _, each in exact]

    stock, (alone,) = scores[1]
    assert alone == [pytest.approx(epoch, rel=1e-5) for epoch in stock]
    assert alone[0]["ssim"] < alone[-1]["ssim"]
    for ranks in (2, 3):
        padded, exact = scores[ranks]
        assert exact == [alone] * ranks
        assert padded[-1]["mae"] != pytest.approx(alone[-1]["mae"], rel=1e-4)
