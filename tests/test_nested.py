"""The one walker of nested containers, and what its users promise about the containers that they return."""

from collections import OrderedDict, namedtuple
from types import MappingProxyType

import numpy as np
import torch

from exactmetrics._nested import leaves, map_leaves
from exactmetrics.core.identity.hashing import digest
from exactmetrics.core.state.columns import moved

Point = namedtuple("Point", ["x", "y"])


def test_both_walks_meet_the_same_leaves_in_the_same_order():
    value = OrderedDict(b=[1, Point(2, "ab")], a=MappingProxyType({0: (None, [], b"c")}))
    met = []
    result = map_leaves(lambda leaf: met.append(leaf) or len(met), value)
    assert met == [leaf for _, leaf in leaves(value)] == [1, 2, "ab", None, b"c"]
    assert repr(result) == "{'b': [1, (2, 3)], 'a': {0: (4, [], 5)}}"
    assert [path for path, _ in leaves(value)] == [("b", 0), ("b", 1, 0), ("b", 1, 1), ("a", 0, 0), ("a", 0, 2)]


def test_a_container_can_count_as_a_leaf():
    def is_tuple(value):
        return isinstance(value, tuple)

    assert map_leaves(len, ["a", (1, 2)], is_tuple) == [1, 2]
    assert list(leaves([(1, 2)], is_tuple)) == [((0,), (1, 2))]


def test_moving_leaves_named_tuples_alone():
    point = Point(torch.ones(1), 2)
    result = moved({"a": [(torch.ones(1), "s")], "b": point}, "meta")
    assert result["a"][0][0].is_meta and result["a"][0][1] == "s" and result["b"] is point


def test_digests_of_nested_rows_are_those_that_0_1_0_stored():
    rows = {
        3405396810240292928: "a",
        -2529193225762309570: ("x", 1, [2.5, None]),
        7593456727826853914: {"b": np.arange(3), "a": (torch.ones(2), b"z"), 3: {}},
        9047945824041712642: np.float32(2),
        7208434365845230458: np.array(["s"]),
        -480021318591522108: OrderedDict(z=1, y=[]),
    }
    assert digest(list(rows.values())).tolist() == list(rows)
