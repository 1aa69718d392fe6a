"""`RunMetrics` against pytrec_eval, on any split, and with ids and scores that are not what they should be."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, default_collate

import exactmetrics as em
from exactmetrics.distributed import Peers
from tests.frameworks.modules import Trainable, agreed, module, trainer
from tests.helpers import bits
from tests.loaders.support import numbers
from tests.retrieval import naive, trec

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

NAMES = ["map", "map_cut_5", "P_5", "recall_10", "success_1", "Rprec", "recip_rank", "ndcg", "ndcg_cut_5", "bpref"]


def drawn(seed, queries=30, spell=str):
    """Ties, grades from -1 up, and queries that only one side has or that have no positive. The rows are shuffled."""
    rng = np.random.default_rng(seed)
    qrels, rows = {}, []
    for query in range(queries):
        judged = rng.choice(120, rng.integers(1, 60), replace=False).tolist()
        grades = [0, *rng.integers(-1, 1 if query % 7 == 3 else 4, len(judged) - 1).tolist()]
        if query % 10 != 4:
            qrels[spell(query)] = dict(zip(map(spell, judged), grades, strict=True))
        for document in rng.choice(120, rng.integers(1, 50) * (query % 10 != 5), replace=False).tolist():
            score = float(rng.integers(-3, 4)) if query % 2 else rng.normal()
            rows.append((spell(query), spell(document), score + 1e-12 * rng.integers(2)))
    return qrels, [*map(list, zip(*(rows[row] for row in rng.permutation(len(rows))), strict=True))]


def evaluated(qrels, *run, names=NAMES, keywords=None, **options):
    metrics = em.RunMetrics(names, qrels=qrels, **{"complete": False, **options})
    metrics.update(*run, **keywords or {})
    return metrics


def values(*args, **options):
    return {name: value.item() for name, value in evaluated(*args, **options).compute().items()}


def any_text(number):
    return "aéZ文😀"[number % 5] * (number % 7) + str(number)


def some_long(number):
    return "x" * (70 if number % 29 == 1 else number % 20) + str(number)


@pytest.mark.parametrize("spell", [str, int, any_text, some_long])
@pytest.mark.parametrize("level", [1, 2, 3])
def test_it_equals_pytrec_eval(level, spell):
    for seed in range(4):
        qrels, run = drawn(seed, spell=spell)
        expected = trec.per_query(NAMES, qrels, *run, level=level)
        metrics = evaluated(qrels, *run, relevance_level=level)
        means, table = metrics.compute(), metrics.per_query()
        ids = table["index"].tolist() if spell is int else table["index"]
        assert ids == sorted(ids) and set(map(str, ids)) == set(expected)
        assert metrics.coverage() == (len(run[0]), 0, None, 3)
        whole = values(qrels, *run, relevance_level=level, complete=True)
        for name in NAMES:
            each = [expected[str(query)][name] for query in ids]
            assert table[name].tolist() == pytest.approx(each, rel=0, abs=1e-12)
            assert means[name].item() == pytest.approx(np.mean(each), rel=0, abs=1e-12)
            assert whole[name] == pytest.approx(sum(each) / len(qrels), rel=0, abs=1e-12)


@pytest.mark.parametrize("ties", ["index", "pessimistic", "optimistic"])
def test_other_tie_orders_compare_scores_in_full(ties):
    names = ["map_trapezoid", "ndcg@4", "minp", "map_found@4", "mrr@2", "judged@6"]
    qrels, run = drawn(0, spell=int)
    metrics = evaluated(qrels, *run, names=names, ties=ties)
    metrics.compute()
    table, sign = metrics.per_query(), {"index": 0, "pessimistic": 1, "optimistic": -1}[ties]
    for row, query in enumerate(table["index"].tolist()):
        own = qrels[query]
        ranking = sorted((-s, sign * own.get(d, -9), d) for q, d, s in zip(*run, strict=True) if q == query)
        grades, positives = [max(own.get(d, 0), 0) for *_, d in ranking], [each for each in own.values() if each > 0]
        for name in names[:-1]:
            expected = naive.value(name, grades, positives, len(grades)) if positives else 0
            assert table[name][row].item() == pytest.approx(expected, abs=1e-12)
        assert table["judged@6"][row] == np.mean([d in own for *_, d in ranking[:6]])


def test_positives_that_were_never_retrieved_count():
    qrels = {"q": dict.fromkeys("abcde", 1)}
    found = values(qrels, "q", ["a", "b", "c"], [3, 2, 1], names=["R@10", "P.10", "map"])
    assert found == {"R@10": 0.6, "P.10": 0.3, "map": 0.6}


QRELS = {1: {10: 1, 30: 2}, 2: {20: 1}}
DOCS, SCORES = torch.tensor([[10, 20, 30], [30, 20, 10]]), torch.tensor([[0.5, 0.75, 0.25], [3.0, 2.0, 1.0]])
FRAME = pd.DataFrame({"q": [1, 1, 1, 2, 2, 2], "d": DOCS.flatten(), "s": SCORES.flatten()}, index=range(9, 3, -1))


@pytest.mark.parametrize(
    "batches",
    [
        [(torch.tensor([1, 2]), DOCS, SCORES)],
        [(np.array([1, 2]), DOCS.numpy(), SCORES.bfloat16()[..., None])],
        [(torch.tensor([[1] * 3, [2] * 3]), DOCS, SCORES)],
        [([1, 2], DOCS.tolist(), SCORES.tolist())],
        [([1, 2, 1], [DOCS[0, :1], DOCS[1], DOCS[0, 1:]], [SCORES[0, :1], SCORES[1], SCORES[0, 1:]])],
        [(1, DOCS[0], SCORES[0]), (torch.tensor(2), DOCS[1].tolist(), SCORES[1].long()), ([], [], [])],
        [(FRAME.q, FRAME.d, FRAME.s)],
        [(FRAME.q.tolist(), DOCS.flatten(), SCORES.reshape(6, 1))],
        [(row.q, row.d, row.s) for row in FRAME.itertuples()],
        [({1: {10: 0.5, 20: 0.75, 30: 0.25}, 2: {30: 3, 20: 2, 10: 1}},)],
    ],
)
def test_forms_of_a_batch(batches):
    metrics = em.RunMetrics("map", QRELS)
    for batch in batches:
        metrics.update(*batch)
    assert metrics.compute()["map"].item() == pytest.approx(((1 / 2 + 2 / 3) / 2 + 1 / 2) / 2)


def test_strings_in_tables_and_integer_queries_with_them():
    qrels = {1: {"a": 1}, 2: {"b": 1}}
    for documents in ([["a", "b"], ["c", "b"]], np.array([["a", "b"], ["c", "b"]])):
        assert values(qrels, [1, 2], documents, torch.tensor([[2, 1], [2, 1]]), names=["mrr"]) == {"mrr": 0.75}


@pytest.mark.parametrize("size", [2, 3])
def test_collated_lists_of_ids_are_refused_with_a_fix_that_works(size):
    qrels, scores = {"x": {"a": 1}, "y": {"d": 1}}, -torch.arange(size).expand(2, size)
    documents = default_collate([["a", "b", "e"][:size], ["c", "d", "f"][:size]])
    with pytest.raises(em.InputError, match=r"np.array\(doc_ids\).T"):
        evaluated(qrels, ["x", "y"], documents, scores)
    assert values(qrels, ["x", "y"], np.array(documents).T, scores, names=["mrr"]) == {"mrr": 0.75}


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        (([1, 2], [10, 20, 30], [0.1, 0.2, 0.3]), "2 query ids, 3 document ids"),
        (([1, 2], DOCS, SCORES[:, :2]), "lengths"),
        (([1, 2], [10, 20], SCORES), "2 document ids and 6 scores"),
        (([1, 2], [10, 20]), "needs query ids"),
        (([1], [10], [float("nan")]), "NaN"),
        (([1], [10.0], [1.0]), "integers or strings"),
        (([1], [2**64 - 1], [1.0]), "Pass strings"),
        ((["1"], [10], [1.0]), r"query ids in `qrels` are integers.*\{str\(q\): \{int\(d\):"),
        (([1], ["10"], [1.0]), r"document ids in `qrels` are integers.*\{int\(q\): \{str\(d\):"),
        (({1: [10, 20]},), "as a dict"),
    ],
)
def test_bad_batches(batch, message):
    metrics = evaluated(QRELS, [1, 2], DOCS, SCORES)
    before = bits(metrics.compute())
    with pytest.raises(em.InputError, match=message):
        metrics.update(*batch)
    assert bits(metrics.compute()) == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"names": ["recall@10"]}, "ambiguous"),
        ({"names": ["mean_rank"]}, "whole corpus"),
        ({"names": ["hit_rate@1%"]}, "whole corpus"),
        ({"names": []}, "at least one name"),
        ({"qrels": "qrels.txt"}, "read_qrels"),
        ({"qrels": {b"q": {b"d": 1}}}, "strings, or integers"),
        ({"relevance_level": 0}, "above 0"),
        ({"ties": "average"}, "must be one of"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(em.InputError, match=message):
        em.RunMetrics(**{"names": ["map"], "qrels": QRELS, **options})


def test_nan_is_refused_later_without_validation_and_ignored_at_weight_zero():
    with pytest.raises(em.InputError, match="NaN"):
        values(QRELS, [1], [10], [float("nan")], validate_args=False)
    weights = {"sample_weight": [0, 1]}
    assert values(QRELS, [1, 2], [10, 20], [float("nan"), 1.0], names=["map"], keywords=weights) == {"map": 1.0}


# Splits and copies.


def on_rank(qrels, run, way, rank, ranks, noise=0.0, **options):
    metrics, size = em.RunMetrics(NAMES, qrels, complete=False, **options), len(run[0])
    if way == "uneven":
        loader = DataLoader(range(size), 64, sampler=[[], range(7), range(size)][min(rank, 2)])
    else:
        loader = DataLoader(range(size), 64, sampler=DistributedSampler(range(size), ranks, rank, seed=1))
    seen = 0
    for rows in loader if way in ("padded", "uneven") else em.track(loader, metrics, trim=way == "trimmed"):
        queries, documents, scores = ([column[row] for row in rows.tolist()] for column in run)
        is_padding = (seen + torch.arange(len(rows))) * ranks + rank >= size
        scores, seen = torch.tensor(scores, dtype=torch.float64) + noise * is_padding, seen + len(rows)
        step = 50 if way == "in pieces" else 64
        for start in range(0, len(rows), step):
            metrics.update(*(column[start : start + step] for column in (queries, documents, scores)))
    return bits(metrics.compute()), bits(metrics.per_query()), metrics.coverage().samples


@pytest.mark.parametrize("spell", [some_long, int])
@pytest.mark.parametrize("way", ["padded", "uneven", "tracked", "trimmed", "in pieces"])
def test_any_split_gives_the_same_bits_without_a_warning(way, spell):
    qrels, run = drawn(1, spell=spell)
    assert len(run[0]) % 5
    expected = on_rank(qrels, run, "padded", 0, 1)
    assert em.testing.simulate(5, lambda rank: on_rank(qrels, run, way, rank, 5)) == [expected] * 5


@pytest.mark.parametrize("way", ["tracked", "in pieces"])
def test_tracked_padding_may_have_any_score(way):
    qrels, run = drawn(1)
    expected = on_rank(qrels, run, "padded", 0, 1)
    assert em.testing.simulate(5, lambda rank: on_rank(qrels, run, way, rank, 5, noise=50.0)) == [expected] * 5


def test_untracked_padding_may_differ_by_rounding_only():
    qrels, run = drawn(1)
    expected = on_rank(qrels, run, "padded", 0, 1)
    assert em.testing.simulate(5, lambda rank: on_rank(qrels, run, "padded", rank, 5, noise=-1e-5)) == [expected] * 5
    with pytest.raises(em.InputError, match="has two scores"):
        em.testing.simulate(5, lambda rank: on_rank(qrels, run, "padded", rank, 5, noise=-0.01))


@pytest.mark.parametrize("scores", [(0.9, 0.1), (2e-8, 1e-8), (float("inf"), 1.0), (10_001, 10_000)])
def test_two_scores_for_a_pair_are_named_or_the_higher_counts(scores):
    qrels, (high, low) = {"q": {"a": 1}}, scores
    between = (high + low) / 2 if isinstance(high, float) and high < 1 else low + (high > 1e9)
    for own in ([high, low], [low, high]):
        run = "q", ["a", "a", "b"], [*own, between]
        with pytest.raises(em.InputError, match=r"document 'a' has two scores for the query 'q'.*duplicates=.first"):
            values(qrels, *run)
        assert values(qrels, *run, names=["mrr"], duplicates="first") == {"mrr": 1.0}


def test_copies_count_once_in_forward_coverage_and_num_samples():
    metrics = em.RunMetrics(["P@2"], QRELS, num_samples=2)
    assert metrics([1, 1, 2], [10, 10, 10], [1.0, 1.0, 2.0])["P@2"] == metrics.compute()["P@2"] == 0.25
    assert metrics.coverage() == (2, 1, 2, 0)


def test_index_cannot_drop_a_querys_rows():
    run = FRAME.q, FRAME.d, FRAME.s
    assert values(QRELS, *run, keywords={"index": FRAME.q}) == values(QRELS, *run)


def test_ranks_share_the_queries(monkeypatch):
    received, gather, route = [], Peers.gather, Peers.route
    monkeypatch.setattr(Peers, "gather", lambda *a: received.append(len(pickle.dumps(got := gather(*a)))) or got)
    monkeypatch.setattr(Peers, "route", lambda *a: received.append((got := route(*a))[0].nbytes) or got)
    queries, documents, scores = torch.arange(200), torch.arange(1000).expand(200, -1), torch.rand(200, 1000)
    qrels = {query: {query: 1} for query in range(200)}

    def evaluate(rank):
        own = (queries, documents[:, rank::4], scores[:, rank::4])
        metrics = evaluated(qrels, *own, names=["map"], keywords={"slices": {"odd": queries % 2}})
        return metrics.compute(), em.by_slice(metrics, "odd"), em.interval(metrics, replicates=50)

    em.testing.simulate(4, evaluate)
    assert sum(received) < 200_000 * 37  # less than each row of 37 bytes once, for all ranks together


# What must be loud.


def twenty(query="{}", document="{}"):
    """Only the first query is spelt as in the qrels."""
    qrels = {f"q{n}": {f"d{n}": 1} for n in range(20)}
    queries = ["q0", *(query.format(f"q{n}") for n in range(1, 20))]
    return qrels, queries, ["d0", *(document.format(f"d{n}") for n in range(1, 20))], [1.0] * 20


@pytest.mark.parametrize("side", ["query", "document"])
@pytest.mark.parametrize("spelling", ["{}\n", "\ufeff{}", " {}", "{}\r"])
@pytest.mark.parametrize("complete", [None, False, True])
def test_ids_with_stray_characters_warn(side, spelling, complete):
    qrels, *run = twenty(**{side: spelling})
    stray_qrels = {query: {document: 1} for query, document in zip(*run[:2], strict=True)}
    for inputs in ((qrels, *run), (stray_qrels, *twenty()[1:])):
        with pytest.warns(UserWarning) as caught:
            values(*inputs, complete=complete)
        assert "nearly matches" in str(caught[0].message)


def test_judged_queries_that_never_arrive_warn_unless_complete_is_given():
    qrels, *run = twenty(query="topic-{}")
    with pytest.warns(UserWarning, match="19 of the 20 judged queries, such as 'q1'"):
        assert values(qrels, *run, names=["ndcg"], complete=None) == {"ndcg": 1.0}
    assert values(qrels, *run, names=["ndcg"], complete=False) == {"ndcg": 1.0}
    assert values(qrels, *run, names=["ndcg"], complete=True) == {"ndcg": 0.05}
    assert values({"q0": {"d0": 1}, "q1": {}}, *twenty()[1:], names=["ndcg"], complete=None) == {"ndcg": 1.0}


def test_a_run_that_matches_nothing():
    qrels, queries, documents, scores = twenty()
    with pytest.raises(em.InputError, match="No query of the run"):
        values(qrels, [query.upper() for query in queries], documents, scores, complete=True)
    with pytest.warns(UserWarning, match="none of the documents that 20 queries retrieved is judged"):
        values(qrels, queries, [document.upper() for document in documents], scores)
    with pytest.warns(UserWarning, match="No grade in `qrels` reaches relevance_level=2"):
        em.RunMetrics(["map"], qrels, relevance_level=2)
    metrics = em.RunMetrics(["map"], qrels, complete=True)
    assert metrics(["other"], ["d0"], [1.0])["map"].isnan() and metrics(["q0"], ["d0"], [1.0])["map"] == 1


@pytest.mark.parametrize("spell", [str, int])
def test_a_query_may_retrieve_nothing(spell):
    qrels = {spell(query): {spell(0): 1} for query in range(3)}
    metrics = em.RunMetrics(["mrr", "judged@5"], qrels)
    metrics.update(spell(0), [], [])
    metrics.update([spell(1), spell(2)], [[], [spell(0)]], [[], [-1.0]])
    assert [*map(float, metrics.compute().values())] == [1 / 3, 1 / 3]
    metrics.update(spell(0), [spell(0)], [-1.0])
    assert [*map(float, metrics.compute().values())] == [2 / 3, 2 / 3]


def test_a_collapsed_scorer_warns_and_the_ties_of_bm25_do_not():
    rng = np.random.default_rng(0)
    qrels, run = {query: {999: 1} for query in range(20)}, (range(20), np.tile(np.arange(1000), (20, 1)))
    for scores in (np.ones((20, 1000)), (rng.random((20, 1000)) < 0.02) * 1.0, 1 - 1e-9 * rng.random((20, 1000))):
        with pytest.warns(UserWarning, match="same score as nearly all other documents"):
            assert values(qrels, *run, scores, names=["hit_rate@50"]) == {"hit_rate@50": 1.0}
        values(qrels, *run, scores, ties="trec")
    sparse = rng.integers(1, 4, (20, 1000)) * (rng.random((20, 1000)) < 0.02)  # most documents match no term
    sparse[:16, 999] = 3
    assert values(qrels, *run, sparse, names=["mrr"]) == {"mrr": trec_mrr(qrels, sparse)}


def trec_mrr(qrels, scores):
    queries, documents = np.indices(scores.shape).reshape(2, -1)
    return pytest.approx(trec.means(["recip_rank"], qrels, queries, documents, scores.ravel())["recip_rank"])


# Queries as units.


def annotated(qrels, run, rank=0, ranks=1, **options):
    queries, *rest = (column[rank::ranks] for column in run)
    keywords = {
        "sample_weight": [query % 4 / 2 for query in queries],
        "slices": {"kind": ["long" if query % 3 else "short" for query in queries]},
        "cluster": [query // 2 for query in queries],
    }
    return evaluated(qrels, queries, *rest, names=["map", "success_5"], keywords=keywords, **options)


def test_weights_slices_and_intervals_are_those_of_a_mean_over_queries():
    qrels, run = drawn(2, queries=160, spell=int)
    metrics, table = annotated(qrels, run), trec.per_query(["map"], qrels, *run)
    ids = torch.tensor(sorted(map(int, table)))
    mean, kinds = em.MeanMetric(), ["long" if query % 3 else "short" for query in ids]
    each = torch.tensor([table[str(query)]["map"] for query in ids.tolist()], dtype=torch.float64)
    mean.update(each, index=ids, sample_weight=ids % 4 / 2, slices={"kind": kinds}, cluster=ids // 2)
    assert metrics.compute()["map"].item() == pytest.approx(mean.compute().item(), abs=1e-12)
    ours, theirs = (em.by_slice(m, "kind", interval=True, replicates=50) for m in (metrics["map"], mean))
    for kind in ("long", "short"):
        assert [*map(float, (ours[kind].value, ours[kind].low))] == pytest.approx(
            [*map(float, (theirs[kind].value, theirs[kind].low))]
        )
        assert (ours[kind].samples, ours[kind].clusters) == (theirs[kind].samples, theirs[kind].clusters)
    ours, theirs = em.per_sample(metrics), em.per_sample(mean)
    assert ours["map"].tolist() == pytest.approx(theirs["value"].tolist(), abs=1e-12)
    assert all(bits(ours[name]) == bits(theirs[name]) for name in ("index", "kind", "cluster", "sample_weight"))

    def analysed(*split):
        own = annotated(qrels, run, *split)
        return bits(em.per_sample(own)), em.interval(own, replicates=50)["map"].to_dict()

    assert em.testing.simulate(3, lambda rank: analysed(rank, 3)) == [analysed()] * 3


def test_a_table_takes_one_slice_for_each_query_and_a_query_only_one():
    metrics = evaluated(QRELS, [1, 2], DOCS, SCORES, names=["mrr"], keywords={"slices": {"kind": ["a", "b"]}})
    assert em.by_slice(metrics["mrr"], "kind") == {"a": 0.5, "b": 0.5}
    metrics.update([2, 2], [40, 50], [0.0, 0.1], slices={"kind": ["a", "b"]})
    with pytest.raises(em.InputError, match="The rows of 2 differ in `slices"):
        em.by_slice(metrics, "kind")


def test_a_query_that_never_came_has_no_slice_or_weight():
    keywords = {"slices": {"kind": "a"}}
    metrics = evaluated(QRELS, 2, DOCS[1], SCORES[1], names=["mrr"], complete=True, keywords=keywords)
    with pytest.raises(em.InputError, match="1 of the 2 samples"):
        em.by_slice(metrics, "kind")
    with pytest.raises(em.InputError, match=r"query 1 counts.*update\(query_id, \[\], \[\]"):
        values(QRELS, 2, DOCS[1], SCORES[1], complete=True, keywords={"sample_weight": 2})
    metrics.update(1, [], [], sample_weight=3, **keywords)
    assert em.by_slice(metrics["mrr"], "kind") == {"a": 0.125}


def test_comparing_runs_that_miss_different_queries():
    qrels, run = drawn(3, queries=80)

    def without(query, sign, **options):
        rows = [(q, d, sign * s) for q, d, s in zip(*run, strict=True) if q != query]
        return evaluated(qrels, *zip(*rows, strict=True), names=["map", "success_1"], **options)

    with pytest.raises(em.InputError, match="complete=True"):
        em.compare(without("0", 1), without("1", -1))
    assert em.compare(without("4", 1), without("14", 1))["map"].p_value == 1  # neither is judged
    a, b = without("0", 1, complete=True), without("1", -1, complete=True)
    found = em.compare(a, b, replicates=50)
    assert found["map"].difference == b.compute()["map"] - a.compute()["map"] and found["map"].samples == len(qrels)
    assert found["success_1"].method == "wilson"
    with pytest.raises(em.InputError, match="same arguments"):
        em.compare(a, evaluated({**qrels, "0": {"1": 1}}, *run, names=["map", "success_1"], complete=True))


def test_a_snapshot_restores_under_other_names_and_qrels():
    (qrels, run), corrected = drawn(4), drawn(5)[0]
    halves = em.testing.simulate(2, lambda rank: evaluated(qrels, *(each[rank::2] for each in run)).snapshot())

    def resumed(rank):
        metrics = em.RunMetrics(["P@3", "bpref"], corrected, relevance_level=2, complete=True, prefix="dev/")
        metrics.restore(halves[0])
        metrics.update(*(column[rank:40] for column in run))
        return {name.removeprefix("dev/"): value.item() for name, value in metrics.compute().items()}

    expected = values(corrected, *run, names=["P@3", "bpref"], relevance_level=2, complete=True)
    assert em.testing.simulate(3, resumed) == [expected] * 3
    numbered = em.RunMetrics(["map"], QRELS)
    numbered.restore(halves[0])
    with pytest.raises(em.InputError, match="none can match"):
        numbered.compute()


def test_under_lightning_the_sanity_check_and_the_padding_leave_no_trace(pool):
    qrels, run = drawn(6, queries=14, spell=int)
    expected = values(qrels, *run, names=["map", "P.5"], complete=True)

    def fit(rank):
        def validation_step(self, batch, batch_idx):
            self.metrics.update(*(torch.from_numpy(np.array(column))[batch] for column in run))
            self.log_dict(self.metrics)

        model = module(Trainable, validation_step=validation_step)
        model.metrics = em.RunMetrics(["map", "P.5"], qrels, complete=True)
        fitter = trainer(max_epochs=2, num_sanity_val_steps=1)
        fitter.fit(model, numbers(4), DataLoader(range(len(run[0])), 32))
        return {name: fitter.callback_metrics[name].item() for name in expected}

    assert len(run[0]) % 2
    assert agreed(pool, fit) == expected


def test_the_neighbours_of_embeddings_are_a_run_with_the_same_values(tmp_path):
    qrels = {str(query): {str(query + 20 + step): step for step in range(4)} for query in range(20)}
    embeddings = torch.from_numpy(np.random.default_rng(0).integers(4, size=(60, 5))).float()
    searched = em.RetrievalMetrics(NAMES, qrels=qrels, ties="trec")
    searched.update(embeddings, index=[*map(str, range(60))], is_query=torch.arange(60) < 20)
    em.write_run(tmp_path / "run", *searched.neighbors(40))
    assert bits(evaluated(qrels, *em.read_run(tmp_path / "run")).compute()) == bits(searched.compute())


@pytest.mark.parametrize("side", ["run", "qrels"])
def test_a_very_long_id_on_one_side_only(side):
    qrels = {"q": {"a": 1, "b" * (100 if side == "qrels" else 9): 1}}
    assert values(qrels, "q", ["c" * (100 if side == "run" else 1), "a"], [2, 1], names=["map"]) == {"map": 0.25}


def test_a_saturated_scorer_warns_and_an_oracle_does_not():
    qrels, run = {query: {99: 1} for query in range(20)}, (range(20), torch.arange(100).expand(20, 100))
    logits = torch.linspace(-20, 20, 100).repeat(20, 1)
    logits[2:] /= 10
    with pytest.warns(UserWarning, match="in 2 of the 20 queries.*shares the top score"):
        values(qrels, *run, logits.half().sigmoid())
    values(qrels, *run, logits.half().sigmoid(), ties="trec")
    values(qrels, *run, logits)
    values({query: range(60, 100) for query in range(20)}, *run, (run[1] >= 60).float())


@pytest.mark.parametrize("spell", [str, int, some_long])
def test_queries_that_retrieve_themselves_warn(spell):
    ids = [*map(spell, range(30))]
    qrels, run = {ids[query]: {ids[query - 1]: 1} for query in range(30)}, (ids, [ids] * 30)
    scores = torch.rand(30, 30, generator=torch.Generator().manual_seed(0))
    with pytest.warns(UserWarning, match="30 of the 30 queries retrieved their own id first"):
        values(qrels, *run, scores + torch.eye(30))
    values(qrels, *run, scores)
    values(qrels, *run, torch.ones(30, 30), ties="trec")
    values({each: {each: 1} for each in ids}, *run, scores + torch.eye(30))


def test_queries_of_weight_zero_are_no_sign_of_a_collapse():
    run = range(20), torch.arange(30).expand(20, 30), torch.arange(30.0).expand(20, 30)
    weights = {"sample_weight": [1] + [0] * 19}
    assert values({query: [29] for query in range(20)}, *run, names=["mrr"], keywords=weights) == {"mrr": 1.0}


# Tracked loops that lose samples.

PAIRS = [(row % 3, row, float(row)) for row in range(46)]


def pairs_of(rank, **options):
    return DataLoader(PAIRS, 5, sampler=DistributedSampler(PAIRS, 2, rank, shuffle=False), **options)


def after_loops(rank, *loops, **options):
    metrics = em.MetricCollection([em.RunMetrics(["map", "P.5"], {query: [39 + query] for query in range(3)})])
    for loop in loops:
        loop(rank, metrics, **options)
    return metrics.compute()


def loop_over(loader, feeds=lambda rank: True, leaves=lambda rank, step: False, resets=False):
    def loop(rank, metrics, **options):
        for step, batch in enumerate(em.track(loader(rank), metrics, **options)):
            if leaves(rank, step):
                break
            if resets and step == 0:
                metrics.reset()
            if feeds(rank):
                metrics.update(*batch)

    return loop


def sampled(rows):
    return lambda rank: DataLoader(PAIRS, 5, sampler=rows(rank))


def dropping(rank):
    return pairs_of(rank, drop_last=True)


def first_three(rank):
    return DataLoader(PAIRS[:3], 3)


LOSING = {
    "drop_last": ([loop_over(dropping)], "40 of the sampler's 46"),
    "reset in the first step": ([loop_over(dropping, resets=True)], "40 of the sampler's 46"),
    "a second loader": ([loop_over(first_three), loop_over(dropping)], "40 of the sampler's 46"),
    "left early": ([loop_over(pairs_of, leaves=lambda rank, step: rank and step == 2)], "Rank 1 left the loop"),
    "left at once": ([loop_over(pairs_of, leaves=lambda rank, step: rank)], "Rank 1 left the loop"),
    "short shards": ([loop_over(sampled(lambda rank: range(rank, 40, 2)))], "40 rows of a dataset of 46"),
    "overlap": ([loop_over(sampled(lambda rank: range(10 * rank, 10 * rank + 23)))], "miss other samples"),
}
WHOLE = {
    "replicas": [loop_over(sampled(lambda rank: range(46)))],
    "shards that overlap": [loop_over(sampled(lambda rank: range(16 * rank, 16 * rank + 30)))],
    "own datasets": [loop_over(lambda rank: DataLoader(PAIRS[20:] if rank else PAIRS[:20], 5))],
    "a retry": [loop_over(dropping), loop_over(pairs_of)],
    "a loader for other metrics": [loop_over(pairs_of), loop_over(dropping, feeds=lambda rank: False)],
    "one rank feeds": [loop_over(sampled(lambda rank: range(46)), feeds=lambda rank: rank == 0)],
}


@pytest.mark.parametrize(("loops", "message"), LOSING.values(), ids=LOSING)
def test_a_tracked_loop_that_loses_samples_warns(loops, message):
    with pytest.warns(em.InexactWarning, match=message):
        em.testing.simulate(2, lambda rank: after_loops(rank, *loops))


def test_presharded_loaders_warn_of_drop_last_only():
    def evaluate(drop_last):
        loop = loop_over(lambda rank: DataLoader(PAIRS[rank::2], 5, drop_last=drop_last))
        return em.testing.simulate(2, lambda rank: after_loops(rank, loop, presharded=True))[0]

    assert evaluate(False) == after_loops(0, *WHOLE["replicas"])
    with pytest.warns(em.InexactWarning, match="drop_last=True"):
        evaluate(True)


@pytest.mark.parametrize("loops", WHOLE.values(), ids=WHOLE)
def test_a_tracked_loop_with_all_pairs_is_silent(loops):
    expected = after_loops(0, *WHOLE["replicas"])
    assert em.testing.simulate(2, lambda rank: after_loops(rank, *loops)) == [expected] * 2
