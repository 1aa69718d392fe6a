"""A `max_memory` too small to search with gets a warning, and the search runs at the lower limit."""

import functools
import warnings

import pytest
import torch

import exactmetrics as em
from exactmetrics.search.tiles import Tile
from tests.helpers import alone, bits, feed
from tests.retrieval import embeddings

MAKERS = [em.RecallAtK, em.KNNAccuracy, functools.partial(em.RetrievalMetrics, ["map"])]
INPUTS = {"embeddings": embeddings.make("ordinary", 400, 16), "labels": torch.arange(400) % 100}


@pytest.fixture
def tiles(monkeypatch):
    made, make = [], Tile.of
    monkeypatch.setattr(Tile, "of", lambda *operands: made.append(1) or make(*operands))
    return made


@pytest.mark.parametrize("make", MAKERS)
@pytest.mark.parametrize("tiny", [4096, "900KB"])
def test_a_tiny_max_memory_warns_and_searches_as_the_limit_does(make, tiny, tiles):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        expected = bits(alone(make(), INPUTS))
        tiles.clear()
        assert bits(alone(make(max_memory="1MB"), INPUTS)) == expected  # the warning's advice
    at_the_limit = len(tiles)
    with pytest.warns(UserWarning, match='will use 1MB. Pass max_memory="1MB" or more') as caught:
        metric = make(max_memory=tiny)
    assert {warning.filename for warning in caught} == {__file__}
    assert bits(alone(metric, INPUTS)) == expected
    assert 0 < len(tiles) - at_the_limit == at_the_limit


@pytest.mark.filterwarnings("ignore:max_memory=")
def test_ranks_agree_at_the_limit():
    def evaluate(rank):
        return bits(feed(em.RecallAtK(max_memory=4096), INPUTS, rank, 3, batch_size=99).compute())

    assert em.testing.simulate(3, evaluate) == [bits(alone(em.RecallAtK(), INPUTS))] * 3


def test_other_tests_can_still_force_many_tiles(no_memory_limit, tiles):
    alone(em.RecallAtK(max_memory=4096), INPUTS)
    assert len(tiles) > 100
