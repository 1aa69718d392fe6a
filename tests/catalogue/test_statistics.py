"""Weights, slices, intervals, comparisons and per-sample values, for every metric."""

import io
import json
import pickle
import warnings

import numpy as np
import pytest
import torch

import exactmetrics as em
from exactmetrics.analysis import draws, labels
from tests.catalogue.table import TABLE
from tests.helpers import alone, assert_close, bits, count, feed, take

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*the targets hold no"),
    pytest.mark.filterwarnings("ignore:.*undefined in"),
    pytest.mark.filterwarnings("ignore:.*too few samples"),
    pytest.mark.filterwarnings("ignore:.*value is biased"),
]


def is_retrieval(row):
    return row.cls.__module__.startswith("exactmetrics.retrieval")


def is_generative(row):
    """These judge a set of images. tests/image/test_generative.py has their per-sample values."""
    return "feature" in row.kwargs


def is_samplewise(row):
    unreduced = row.kwargs.get("multidim_average") == "samplewise" or row.kwargs.get("reduction") == "none"
    return unreduced or row.cls is em.CatMetric


def has_no_interval(row):
    name = row.cls.__name__
    endings = ("ROC", "Curve", "MaxMetric", "MinMetric", "VerificationMetrics")
    return is_samplewise(row) or (name.endswith(endings) and "AUROC" not in name)


def rows_where(condition):
    return pytest.mark.parametrize("row", [r for r in TABLE if r.cls is not em.Collect and condition(r)], ids=str)


every_row = rows_where(lambda row: True)
# Retrieval weighs, slices and draws queries, and keeps the gallery: see tests/analysis/test_retrieval.py.
rows_of_samples = rows_where(lambda row: not is_retrieval(row))


def takes_real_weights(row):
    counts_samples = row.cls in (em.ConcordanceCorrCoef, em.CramersV) or row.kwargs.get("adjusted")
    repeats_rows = row.cls in (em.Exact, em.EpochMetric, em.VerificationMetrics) or is_generative(row)
    return not (is_samplewise(row) or repeats_rows or counts_samples)


def queries_of(inputs):
    return inputs.get("indexes", inputs.get("query_ids"))


def by_unit(inputs, values):
    """One of `values` for each row; the same for all rows of a query."""
    return values[: count(inputs)] if queries_of(inputs) is None else values[queries_of(inputs)]


def random_weights(inputs, whole=False):
    rng = np.random.default_rng(5)
    return by_unit(inputs, torch.from_numpy(rng.integers(4, size=999) if whole else rng.lognormal(0, 2, 999)))


@rows_of_samples
@pytest.mark.parametrize("dtype", [torch.int64, torch.float32])
def test_a_whole_weight_is_repetition(row, dtype):
    inputs = row.inputs()
    weights = random_weights(inputs, whole=True)
    repeated = take(inputs, torch.arange(len(weights)).repeat_interleave(weights))
    assert bits(alone(row.make(), {**inputs, "sample_weight": weights.to(dtype)})) == bits(alone(row.make(), repeated))


@rows_of_samples
@pytest.mark.filterwarnings("error:Encountered")
def test_a_weight_of_zero_removes_anything(row):
    inputs = row.inputs()
    weights = random_weights(inputs, whole=not takes_real_weights(row)) + 1
    weights[::4] = 0
    kept = take({**inputs, "sample_weight": weights}, weights.nonzero()[:, 0])
    for column in inputs.values():
        if torch.is_tensor(column) and column.is_floating_point():
            column[::4], column[::8] = torch.nan, torch.inf
    assert bits(alone(row.make(), {**inputs, "sample_weight": weights})) == bits(alone(row.make(), kept))


@rows_where(takes_real_weights)
@pytest.mark.parametrize("scale", [0.1, 1e-200, 3e40])
def test_scaling_the_weights_changes_no_rate(row, scale):
    inputs = row.inputs()
    weights = random_weights(inputs, whole=True).double() + 1
    plain, scaled = (alone(row.make(), {**inputs, "sample_weight": each}) for each in (weights, weights * scale))
    counts = (
        "StatScores" in str(row) or row.cls is em.SumMetric or ("Matrix" in str(row) and "normalize" not in str(row))
    )
    if row.cls is em.MinkowskiDistance:
        scaled = scaled / scale ** (1 / row.kwargs["p"])
    assert_close(scaled / scale if counts else scaled, plain)


@rows_where(lambda row: not takes_real_weights(row))
def test_real_weights_are_refused_where_they_cannot_be_honoured(row):
    inputs = row.inputs()
    with pytest.raises(em.InputError, match="whole numbers"):
        alone(row.make(), {**inputs, "sample_weight": random_weights(inputs)})


@every_row
def test_weights_in_forward_in_stored_states_and_beside_plain_rows(row):
    inputs = row.inputs()
    weights = random_weights(inputs, whole=not takes_real_weights(row))
    plain = torch.arange(len(weights)) >= 30 if queries_of(inputs) is None else queries_of(inputs) < 9
    weights[plain] = 1
    first = take({**inputs, "sample_weight": weights}, (~plain).nonzero()[:, 0])
    metric = row.make()
    assert bits(metric(**first)) == bits(alone(row.make(), first))
    metric = pickle.loads(pickle.dumps(metric))
    metric.update(**take(inputs, plain.nonzero()[:, 0]))
    assert bits(metric.compute()) == bits(alone(row.make(), {**inputs, "sample_weight": weights}))


@rows_of_samples
def test_a_slice_is_the_metric_on_its_rows(row):
    inputs = row.inputs(n=70)
    sites = ["abc"[number] for number in np.random.default_rng(2).integers(3, size=70)]
    inputs["sample_weight"] = random_weights(inputs, whole=not takes_real_weights(row))
    metric = row.make()
    metric.update(**inputs, slices={"site": sites})
    found = em.by_slice(metric, "site")
    if type(whole := metric.compute()) is dict:  # each key has its own dict of slices
        found = {site: {key: found[key][site] for key in whole} for site in found[next(iter(whole))]}
    assert list(found) == ["a", "b", "c"]
    for site, value in found.items():
        assert bits(value) == bits(alone(row.make(), take(inputs, [n for n in range(70) if sites[n] == site])))


@rows_where(lambda row: not is_retrieval(row) and not has_no_interval(row))
@pytest.mark.parametrize("weighted", [False, True])
def test_a_replicate_is_the_metric_on_repeated_rows(row, weighted):
    inputs = row.inputs(n=90)
    if weighted:
        inputs["sample_weight"] = random_weights(inputs, whole=not takes_real_weights(row))
    metric = row.make(keep_samples=True)
    metric.update(**inputs)
    estimate = em.interval(metric, method="bootstrap", replicates=1, seed=3)  # both bounds are that replicate
    counts = draws.counts(labels.hashed(torch.arange(90)), 3, range(1))[:, 0]
    expected = alone(row.make(), take(inputs, np.repeat(np.arange(90), counts)))
    if type(expected) is dict:
        estimate, expected = tuple(estimate[key] for key in expected), expected.values()
    for each, value in zip(
        *((estimate, expected) if type(estimate) is tuple else ([estimate], [expected])), strict=True
    ):
        defined = ~each.low.isnan()
        assert defined.double().mean() > 0.5
        assert each.low[defined].tolist() == each.high[defined].tolist() == value[defined].tolist()


@rows_where(has_no_interval)
def test_curves_extremes_and_lists_have_no_interval(row):
    metric = row.make(keep_samples=True)
    metric.update(**row.inputs())
    for analyse in (em.interval, lambda each: em.compare(each, each)):
        with pytest.raises(em.InputError, match=r"no interval .*(curve|maximum|each sample)"):
            analyse(metric)


def plain(result):
    """A result as text that holds every bit."""
    if hasattr(result, "to_dict"):
        return json.dumps(result.to_dict(), allow_nan=False)
    if isinstance(result, (dict, tuple)):
        return {key: plain(each) for key, each in (result.items() if isinstance(result, dict) else enumerate(result))}
    return repr(bits(result))


def analysed(row, way="anonymous", rank=0, ranks=1, annotated=True):
    """All that the four functions say of two models."""
    inputs, rng = row.inputs(n=61), np.random.default_rng(7)
    inputs["site"] = by_unit(inputs, torch.from_numpy(rng.integers(2, size=99)))
    if annotated:
        inputs["sample_weight"] = random_weights(inputs, whole=not takes_real_weights(row))
        inputs["cluster"] = [
            f"patient {n}" for n in by_unit(inputs, torch.from_numpy(rng.integers(40, size=99))).tolist()
        ]
    changed = next(iter(inputs))
    models = []
    for batch_size, data in (7, inputs), (11, {**inputs, changed: row.inputs(n=61, seed=1)[changed]}):
        metric = row.make()
        update = metric.update
        metric.__dict__["update"] = lambda site, update=update, **rest: update(**rest, slices={"site": site})
        models.append(feed(metric, data, rank, ranks, way, batch_size, shuffle=way != "anonymous"))
    found = [models[0].compute(), em.by_slice(models[0], "site")]
    if not has_no_interval(row):
        found += [em.interval(models[0], replicates=5), em.compare(*models, replicates=5)]
        found += [em.by_slice(models[1], interval=True, replicates=3)]
    try:
        found.append(em.per_sample(models[0]))
    except em.InputError as refusal:
        found.append(str(refusal))
    return [plain(each) for each in found]


@every_row
@pytest.mark.filterwarnings("ignore:.*clusters")
def test_every_field_has_the_same_bits_on_any_split(row):
    number = TABLE.index(row)
    (way, ranks), annotated = ("tracked", 3) if number % 2 else ("indexed", 2), number % 3 > 0
    expected = analysed(row, annotated=annotated)
    assert em.testing.simulate(ranks, lambda rank: analysed(row, way, rank, ranks, annotated)) == [expected] * ranks


def analysed_quietly(rank, ranks, rows):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(clusters|undefined in|hold no)")
        return [analysed(TABLE[row], "tracked", rank, ranks) for row in rows]


def test_same_bits_in_real_processes(pool):
    rows = [number for number, row in enumerate(TABLE) if row.cls is not em.Collect][::-14]
    assert pool.run(3, analysed_quietly, 3, rows, timeout=300) == [analysed_quietly(0, 1, rows)] * 3


@rows_where(lambda row: not has_no_interval(row))
def test_a_model_does_not_differ_from_its_snapshot(row):
    metric, restored, file = feed(row.make(keep_samples=True), row.inputs()), row.make(), io.BytesIO()
    torch.save(metric.snapshot(), file)
    restored.restore(torch.load(io.BytesIO(file.getvalue())))
    found = em.compare(metric, restored, replicates=20)
    for each in found.values() if isinstance(found, dict) else found if isinstance(found, tuple) else [found]:
        defined = ~each.p_value.isnan()
        assert defined.any() and (each.p_value[defined] == 1).all() and not each.difference[defined].any()


@rows_where(lambda row: not (is_retrieval(row) or is_samplewise(row) or is_generative(row)))
def test_a_samples_value_is_the_metric_on_it_alone(row):
    inputs, metric = row.inputs(n=12), row.make(keep_samples=True)
    metric.update(**inputs)
    whole = (
        row.cls.__name__.endswith(
            ("ROC", "Curve", "Precision", "Specificity", "CorrCoef", "Kappa", "R2Score", "Variance")
        )
        or row.cls is em.RelativeSquaredError
    )
    whole |= (
        row.cls.__name__.endswith(("Sensitivity", "FixedRecall", "EER", "LogAUC")) or "nominal" in row.cls.__module__
    )
    try:
        table = em.per_sample(metric)
    except em.InputError as refusal:
        assert whole and any(reason in str(refusal) for reason in ("a curve", "against each other", "every single"))
        return
    assert table["index"].tolist() == list(range(12))
    if row.cls is em.BinaryAveragePrecision:
        assert_close(table["value"].nanmean(), metric.compute())
        return
    compared, decided = (
        0,
        {"from_logits": True} if hasattr(metric, "from_logits") and inputs["preds"].min() < -0.5 else {},
    )
    for number in range(12):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            expected = alone(row.make(**decided), take(inputs, [number]))
        if type(expected) is not dict:
            expected = {"value": expected} if torch.is_tensor(expected) else {"value_0": expected[0]}
        for key, value in expected.items():
            ours = torch.as_tensor(table[key][number], dtype=torch.float64)
            compared += int((~ours.isnan()).sum())
            assert ours[~ours.isnan()].tolist() == value[~ours.isnan()].tolist()
    assert compared
