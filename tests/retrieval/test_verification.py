"""`VerificationMetrics` against references that list every pair."""

import itertools
import math
import tracemalloc

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score, roc_curve

import exactmetrics as em
from exactmetrics.retrieval._engine import all_pairs, roc
from exactmetrics.search import DISTANCES, Space, Vectors
from tests.helpers import assert_close, bits, feed, take
from tests.retrieval import embeddings, naive

NAMES = ["tar@0", "tar@1e-3", "tar@0.29", "tar@1", "eer", "auc"]


def identities(n=120, classes=20, d=8, noise=0.7, seed=0):
    rng = np.random.default_rng(seed)
    labels = rng.integers(classes, size=n)
    rows = rng.normal(size=(classes, d))[labels] + noise * rng.normal(size=(n, d))
    return {"embeddings": torch.from_numpy(rows).float(), "labels": torch.from_numpy(labels)}


def everything(metric):
    return bits(metric.compute()), metric.details()


def evaluated(inputs, names=NAMES, **options):
    metric = em.VerificationMetrics(names, **options)
    metric.update(**inputs)
    return metric


def by_true_keys(inputs, distance):
    """For embeddings whose distances only the search's own formula puts in one order."""
    vectors, labels = Vectors([inputs["embeddings"]]), inputs["labels"].numpy()
    formula = DISTANCES[distance]([(*vectors.extent, vectors.signs_only)])
    i, j = np.triu_indices(len(labels), 1)
    keys = Space(vectors, vectors, formula, 2**26, vectors.device).keys(i, j)
    return naive.verification(NAMES, keys, labels[i] == labels[j])


@pytest.mark.parametrize("distance", ["l2", "cosine", "dot"])
@pytest.mark.parametrize("whole", [False, True])
def test_values_and_thresholds_are_those_of_scikit_learn(distance, whole):
    inputs = identities()
    inputs["embeddings"] = inputs["embeddings"].round() if whole else inputs["embeddings"]
    rows, labels = inputs["embeddings"].double().numpy(), inputs["labels"].numpy()
    i, j = np.triu_indices(len(rows), 1)
    products, squares = (rows[i] * rows[j]).sum(1), (rows**2).sum(1)
    scores = {
        "l2": -np.linalg.norm(rows[i] - rows[j], axis=1),
        "dot": products,
        "cosine": np.sign(products) * np.sqrt(products**2 / (squares[i] * squares[j])),
    }[distance]
    genuine = labels[i] == labels[j]
    fpr, tpr, thresholds = roc_curve(genuine, scores, drop_intermediate=False)
    places = {name: np.flatnonzero(fpr <= float(name[4:]))[-1] for name in NAMES[:4]}
    places["eer"] = closest = abs(fpr + tpr - 1).argmin()
    expected = {name: tpr[place] for name, place in places.items()}
    expected |= {"eer": (fpr[closest] + 1 - tpr[closest]) / 2, "auc": roc_auc_score(genuine, scores)}
    metric = evaluated(inputs, distance=distance)
    assert_close(metric.compute(), expected)
    counts = {"genuine_pairs": genuine.sum(), "impostor_pairs": (~genuine).sum()}
    thresholds *= -1 if distance == "l2" else 1
    points = {name: {"threshold": thresholds[at], "tar": tpr[at], "far": fpr[at]} for name, at in places.items()}
    assert_close(metric.details(), {name: points.get(name, {}) | counts for name in NAMES})


@pytest.mark.parametrize("kind", embeddings.KINDS)
@pytest.mark.parametrize("distance", ["l2", "cosine", "dot"])
def test_hard_embeddings_in_little_memory(no_memory_limit, kind, distance):
    classes = 2 if list(embeddings.KINDS).index(kind) % 2 == (distance == "l2") else 12
    inputs = {"embeddings": embeddings.make(kind, 130, 12), "labels": torch.arange(130) % classes}
    roomy, tight = (evaluated(inputs, distance=distance, max_memory=memory) for memory in (None, 2**19))
    assert {name: value.item() for name, value in roomy.compute().items()} == by_true_keys(inputs, distance)
    assert everything(tight) == everything(roomy)


@pytest.mark.parametrize("kind", ["ordinary", "binary", "twice"])
@pytest.mark.parametrize("keys", [[], [1e-3, 2e-3], [90.0, 91.0]], ids=["none", "too near", "too far"])
def test_a_misleading_sample_costs_only_time(no_memory_limit, monkeypatch, kind, keys):
    inputs = {"embeddings": embeddings.make(kind, 70, 6), "labels": torch.arange(70) % 3}
    expected = everything(evaluated(inputs))
    monkeypatch.setattr(all_pairs.AllPairs, "sample", lambda self: [np.repeat(keys, 500)] * 2)
    monkeypatch.setattr(roc, "_BINS", 8)
    assert everything(evaluated(inputs, max_memory=30_000)) == expected


def test_eer_is_that_of_binary_eer_also_where_two_points_are_equally_close():
    rng, undecided = np.random.default_rng(0), 0
    for _ in range(60):
        positions, target = rng.integers(4, size=9), np.arange(9) % 3 == 0
        metric = em.VerificationMetrics(["eer"])
        metric.update([[0]], [1], is_query=True)
        metric.update(positions[:, None], target.astype(int), is_query=False)
        assert_close(metric.compute()["eer"], em.BinaryEER()(1 - positions / 4, target))
        fpr, tpr, _ = roc_curve(target, -positions, drop_intermediate=False)
        undecided += np.ptp(np.sort(abs(fpr + tpr - 1))[:2]) < 1e-9
    assert undecided >= 3


def test_the_rate_is_the_decimal_as_typed():
    """0.29 * 100 is 28.999999999999996 in floats."""
    metric = em.VerificationMetrics(["tar@0.29", "tar@2.9e-1", "tar@.2899999999999999999999", "tar@1e-9"])
    metric.update([[0.0]], [1], is_query=True)
    metric.update([[0.5], [29.5], *[[n] for n in range(1, 101)]], [1, 1] + [0] * 100, is_query=False)
    assert [value.item() for value in metric.compute().values()] == [1, 1, 0.5, 0.5]


N = 40
LISTS = np.random.default_rng(1).integers(N, size=(2, N, 4)).tolist()
PROTOCOLS = {
    "labels": {},
    "radius": {"radius": 2.0},
    "qrels": {"qrels": {q: dict(zip(rows, [1, 2, 1, 0], strict=True)) for q, rows in enumerate(LISTS[0])}},
    "ignore": {"ignore": dict(enumerate(LISTS[1]))},
    "same group": {"exclude": "same_group"},
    "same label and group": {"exclude": "same_label_and_group"},
    "no gap": {"min_time_gap": 0},
    "gap and ignore": {"min_time_gap": 2, "ignore": dict(enumerate(LISTS[1]))},
}
PROTOCOLS["qrels and ignore"] = PROTOCOLS["qrels"] | PROTOCOLS["ignore"]


@pytest.mark.filterwarnings("ignore:.*ids in `(qrels|ignore)` match no")  # the lists name rows of either role
@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("roles", [[3], [1, 2], [1, 2, 3]], ids=["one set", "two sets", "mixed"])
def test_protocols(no_memory_limit, protocol, roles):
    rng, options, inputs = np.random.default_rng(2), PROTOCOLS[protocol], identities(N, 5, 100, 4)
    role, group, time, positions = rng.choice(roles, N), *rng.integers(6, size=(2, N)), rng.integers(7, size=(N, 2))
    rows, labels = inputs["embeddings"].double().numpy(), inputs["labels"].numpy()

    def is_positive(q, g):
        if "radius" in options:
            return math.dist(positions[q], positions[g]) <= 2
        return options["qrels"][q].get(g, 0) > 0 if "qrels" in options else labels[q] == labels[g]

    keys, genuine = [], []
    for a, b in itertools.combinations(range(N), 2):
        ways = [(q, g) for q, g in [(a, b), (b, a)] if role[q] & 1 and role[g] & 2]
        shared = group[a] == group[b] and (options.get("exclude") == "same_group" or labels[a] == labels[b])
        ignored = "ignore" in options and any(g in options["ignore"][q] for q, g in ways)
        in_time = any(time[q] - time[g] >= options.get("min_time_gap", -9) for q, g in ways)
        if in_time and not ignored and not ("exclude" in options and shared):
            keys.append(math.dist(rows[a], rows[b]))
            genuine.append(any(is_positive(*way) for way in ways))
    inputs |= {"is_query": torch.tensor(role & 1 > 0), "is_gallery": torch.tensor(role & 2 > 0)}
    for name, option, column in (
        ("positions", "radius", positions),
        ("group", "exclude", group),
        ("time", "min_time_gap", time),
    ):
        inputs |= {name: torch.tensor(column)} if option in options else {}
    metric = evaluated({**inputs, "index": range(N)}, **options)
    assert_close(metric.compute(), naive.verification(NAMES, keys, genuine))
    assert metric.details()["auc"] == {"genuine_pairs": sum(genuine), "impostor_pairs": len(keys) - sum(genuine)}

    def sharded(rank):
        own = list(range(rank, N, 2))
        return everything(evaluated({**take(inputs, own), "index": own}, **options, max_memory=31_000))

    if protocol in ("labels", "qrels", "gap and ignore"):
        assert em.testing.simulate(2, sharded) == [everything(metric)] * 2


def on_ranks(rank, ranks):
    found = []
    for memory, inputs in (None, identities(130, 3)), ("1MB", identities(70, 9, d=1800, noise=6)):
        metric = em.VerificationMetrics(NAMES[1::2], distance="cosine", max_memory=memory)
        found.append(everything(feed(metric, inputs, rank, ranks, batch_size=50)))
    return found


@pytest.mark.parametrize("classes", [2, 60])
def test_the_ranks_share_the_pairs(no_memory_limit, monkeypatch, classes):
    inputs, scanned, scan = identities(200, classes), [], roc.scan
    expected = everything(evaluated(inputs))
    monkeypatch.setattr(roc, "scan", lambda space, *rest: scanned.append(space.part) or scan(space, *rest))

    def evaluate(rank):  # the last rank has no rows
        own = list(range(rank, 200, 2))[: 200 * (rank < 2)]
        return everything(evaluated({**take(inputs, own), "index": own}, max_memory=300_000))

    assert em.testing.simulate(3, evaluate) == [expected] * 3
    assert set(scanned) == {(0, 3), (1, 3), (2, 3)}


def test_real_ranks(pool):
    """With 1 MB, the gallery stays sharded."""
    assert pool.run(2, on_ranks, 2) == [on_ranks(0, 1)] * 2


@pytest.mark.parametrize("kind", ["ordinary", "binary", "collapsed"])
def test_two_large_classes_stay_within_max_memory(kind):
    """The keys of the 1.1 million pairs alone would take 9 MB. Only NumPy's memory is traced."""
    inputs = {"embeddings": embeddings.make(kind, 1500, 8), "labels": torch.arange(1500) % 2}
    expected, metric = everything(evaluated(inputs, NAMES[1::2])), evaluated(inputs, NAMES[1::2], max_memory="6MB")
    tracemalloc.start()
    try:
        assert everything(metric) == expected
        assert tracemalloc.get_traced_memory()[1] < 6e6
    finally:
        tracemalloc.stop()


def test_rates_take_one_pass_and_few_true_keys(monkeypatch):
    passes, rescored, scan, keys = [], [], roc.scan, Space.keys
    monkeypatch.setattr(roc, "scan", lambda *arguments: passes.append(1) or scan(*arguments))
    monkeypatch.setattr(Space, "keys", lambda self, q, g: rescored.append(len(q)) or keys(self, q, g))
    evaluated(identities(2000, 400, 32, 1.5), ["tar@1e-3", "tar@1e-4", "eer"], distance="cosine").compute()
    assert len(passes) == 1 and sum(rescored) < 2_000_000 / 200


def test_a_pair_weighs_the_product_of_its_whole_weights():
    inputs, weights = identities(30, 4), np.arange(30) % 4
    i, j = np.repeat(np.triu_indices(30, 1), np.outer(weights, weights)[np.triu_indices(30, 1)], 1)
    rows, labels = inputs["embeddings"].double(), inputs["labels"]
    expected = naive.verification(NAMES, (rows[i] - rows[j]).norm(dim=1), labels[i] == labels[j])
    inputs["sample_weight"] = torch.from_numpy(weights)
    assert_close(evaluated(inputs).compute(), expected)
    for way in ("tracked", "indexed"):
        found = em.testing.simulate(
            2, lambda r, way=way: feed(em.VerificationMetrics(NAMES), inputs, r, 2, way).compute()
        )
        assert_close(found, [expected] * 2)


def test_a_slice_has_the_pairs_within_it():
    inputs = identities(60, 6)
    sites = ["ab"[label % 2] for label in inputs["labels"].tolist()[:-1]] + ["lone"]
    metric = evaluated({**inputs, "slices": {"site": sites}}, ["tar@0.1", "auc"])
    whole = everything(metric)
    with pytest.warns(UserWarning, match="in the slice 'lone', the value is NaN. There is no genuine pair"):
        found = em.by_slice(metric, "site")
    for site in "ab":
        expected = evaluated(take(inputs, [n for n in range(60) if sites[n] == site]), ["tar@0.1", "auc"]).compute()
        assert bits({name: found[name][site] for name in expected}) == bits(expected)
    assert found["auc"]["lone"].isnan() and (bits(metric.compute()), metric.details()) == whole


def test_a_slice_need_not_have_the_rows_that_the_options_name():
    inputs = {**identities(40, 3), "index": torch.arange(40), "is_query": torch.arange(40) % 2 == 0}
    sites = ["a"] * 20 + ["b"] * 18 + ["queries", "b"]
    metric = evaluated({**inputs, "slices": {"site": sites}}, ["auc"], ignore={0: [1, 3]})
    with pytest.warns(UserWarning, match="in the slice 'queries', the value is NaN") as caught:
        found = em.by_slice(metric)["auc"]
    assert len(caught) == 1 and found["queries"].isnan()
    assert found["a"] == evaluated(take(inputs, range(20)), ["auc"], ignore={0: [1, 3]}).compute()["auc"]
    assert found["b"] == evaluated(take(inputs, [*range(20, 38), 39]), ["auc"]).compute()["auc"]


def test_packed_bits_and_leading_dimensions():
    inputs = identities(d=40)
    codes = (inputs["embeddings"] > 0).numpy()
    plain = evaluated({**inputs, "embeddings": codes[:, :32].astype(np.float32)})
    packed = evaluated({**inputs, "embeddings": np.packbits(codes, axis=1)}, distance="hamming", dims=32)
    assert bits(packed.compute()) == bits(plain.compute())
    assert packed.details()["eer"]["threshold"] == round(plain.details()["eer"]["threshold"] ** 2)


def test_what_would_take_pairs_for_independent_is_refused():
    metric = evaluated({**identities(), "index": range(120), "slices": {"site": [0] * 120}})
    for analyse in em.interval, lambda m: em.compare(m, m), lambda m: em.by_slice(m, interval=True):
        with pytest.raises(em.InputError, match=r"no interval for VerificationMetrics: .*not independent"):
            analyse(metric)
    with pytest.raises(em.InputError, match="a single sample has no value"):
        em.per_sample(metric)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"labels": [0, 1, 2]}, "no genuine pair, only 3 impostor"),
        ({"labels": [0, 0, 0]}, "no impostor pair, only 3 genuine"),
        ({"labels": [0, 0, 1], "is_query": True}, "gallery is empty"),
    ],
)
def test_without_both_kinds_of_pair(inputs, message):
    metric = em.VerificationMetrics(NAMES)
    assert all(value.isnan() for value in metric(torch.eye(3), **inputs).values())
    with pytest.raises(em.InputError, match=message):
        metric.compute()
    with pytest.raises(em.ExactMetricsError, match=f"{message}|last compute"):
        metric.details()
    metric.update(torch.eye(3), [0, 1, 1], is_query=True, is_gallery=True)
    assert not any(value.isnan() for value in metric.compute().values())


@pytest.mark.parametrize("name", ["tar", "tar@", "tar@2", "tar@-1", "tar@nan", "tar@1/3", "tar@1e-999999999", "map", 3])
def test_bad_names(name):
    with pytest.raises(em.InputError, match="is not a verification metric"):
        em.VerificationMetrics([name])


@pytest.mark.parametrize("option", [{"ties": "index"}, {"average": "label"}, {"empty_target_action": "neg"}])
def test_options_of_rankings_are_refused(option):
    with pytest.raises(em.InputError, match="has no argument"):
        em.VerificationMetrics(["eer"], **option)


def test_a_snapshot_restores_under_other_names_and_from_retrieval():
    inputs, retrieval = identities(), em.RetrievalMetrics(["recall@1"], empty_target_action="neg")
    retrieval.update(**inputs)
    expected = bits({f"val/{name}": value for name, value in evaluated(inputs).compute().items()})
    for source in evaluated(inputs, ["tar@0.5"]), retrieval:
        metric = em.VerificationMetrics(NAMES, prefix="val/")
        with pytest.raises(em.ExactMetricsError, match="last compute"):
            metric.details()
        metric.restore(source.snapshot())
        assert bits(metric.compute()) == expected
        assert metric.coverage().samples == 120 and metric.details().keys() == expected.keys()
