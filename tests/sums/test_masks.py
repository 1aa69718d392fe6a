"""`mask=` on the regression metrics. The reference is the same metric given only the valid elements."""

import math
import zipfile
from io import BytesIO

import numpy as np
import pytest
import torch
import torchmetrics
from sklearn import metrics

import exactmetrics as em
from exactmetrics.testing import simulate
from tests.fixtures.catalogue import ROWS
from tests.fixtures.make import FOLDER, STORED
from tests.helpers import assert_close, bits, feed
from tests.sums.classes import REGRESSION as ALL

PER_OUTPUT = [(cls, {"num_outputs": 3}) for cls in ALL if cls.__name__.endswith(("Coef", "SquaredError", "luteError"))]
PER_OUTPUT += [(cls, {"multioutput": "raw_values"}) for cls in (em.R2Score, em.ExplainedVariance)]
PER_OUTPUT += [(em.R2Score, {"multioutput": "raw_values", "adjusted": 2})]


def with_holes(*shape, seed=0):
    """Predictions, targets and a mask. What lies under the mask is not finite."""
    generator = torch.Generator().manual_seed(seed)
    target = torch.rand(shape, generator=generator) + 1
    preds = (target + torch.randn(shape, generator=generator)).round(decimals=1)
    mask = torch.rand(shape, generator=generator) < 0.7
    return preds.masked_fill(~mask, math.inf), target.masked_fill(~mask, math.nan), mask


def of_valid(cls, preds, target, mask, **options):
    return bits(cls(**options)(preds[mask], target[mask]))


@pytest.mark.parametrize("cls", ALL)
@pytest.mark.parametrize("shape", [(23,), (23, 1), (11, 3, 4), (5, 1, 30, 40), (3, 110, 120)])
@pytest.mark.parametrize("way", ["tracked", "indexed"])
def test_any_split_has_the_bits_of_the_valid_elements(cls, shape, way):
    preds, target, mask = with_holes(*shape)
    inputs = {"preds": preds, "target": target, "mask": mask}
    values = simulate(2, lambda rank: bits(feed(cls(), inputs, rank, 2, way, batch_size=3).compute()))
    assert values == [of_valid(cls, preds, target, mask)] * 2 == [bits(cls()(**inputs))] * 2


@pytest.mark.parametrize(("cls", "options"), PER_OUTPUT)
def test_each_output_has_its_own_count(cls, options):
    preds, target, mask = with_holes(30, 3)
    mask[:, 2] = False
    metric = cls(**options)
    metric.update(preds, target, mask=mask, index=range(30))
    single = {"adjusted": options["adjusted"]} if "adjusted" in options else {}
    expected = [of_valid(cls, preds[:, n], target[:, n], mask[:, n], **single) for n in range(2)]
    assert bits(list(metric.compute()[:2])) == expected
    assert metric.compute()[2].isnan()


@pytest.mark.parametrize(
    ("cls", "reference"), [(em.R2Score, metrics.r2_score), (em.ExplainedVariance, metrics.explained_variance_score)]
)
def test_averages_over_outputs_of_different_counts(cls, reference):
    preds, target, mask = with_holes(30, 3)
    mask[:15, 0] = False
    pairs = [(target[mask[:, n], n].double().numpy(), preds[mask[:, n], n].double().numpy()) for n in range(3)]
    scores = [reference(*pair) for pair in pairs]
    assert_close(cls()(preds, target, mask=mask), np.mean(scores))
    weighted = np.average(scores, weights=[column.var() for column, _ in pairs])
    assert_close(cls(multioutput="variance_weighted")(preds, target, mask=mask), weighted)


@pytest.mark.parametrize("cls", ALL)
@pytest.mark.parametrize("indexed", [False, True])
def test_masked_and_unmasked_updates_mix_on_and_across_ranks(cls, indexed):
    preds, target, mask = with_holes(150)

    def run(rank):
        metric = cls(num_samples=150 if not indexed else None)
        for row in range(rank, 150, 2):  # rank 0 has both kinds, and enough updates to be packed
            masked = not mask[row] or rank or row % 3 == 0
            metric.update(preds[row], target[row], mask=mask[row] if masked else None, index=row if indexed else None)
        restored = cls()
        restored.restore(metric.snapshot())
        return bits([metric.compute(), restored.compute()] if indexed else [metric.compute()] * 2)

    assert simulate(2, run) == [[of_valid(cls, preds, target, mask)] * 2] * 2


@pytest.mark.parametrize("cls", ALL)
def test_copies_are_compared_by_their_valid_targets_alone(cls):
    preds, target, mask = with_holes(2, 3, 4)
    padded = [torch.nn.functional.pad(each[:1], (0, 2, 0, 1)) for each in (preds, target.nan_to_num(7), mask)]

    def run(rank, shift=0):
        metric = cls()
        if rank == 0:
            metric.update(preds, target, mask=mask, index=[0, 1])
        else:
            metric.update(padded[0], padded[1] + shift, mask=padded[2], index=[0])
        return bits(metric.compute())

    assert simulate(2, run) == [of_valid(cls, preds, target, mask)] * 2
    with pytest.raises(em.CoverageError, match="id 0 arrived with different targets"):
        simulate(2, lambda rank: run(rank, shift=1))


@pytest.mark.parametrize("cls", ALL)
def test_a_masked_copy_agrees_with_an_unmasked_one(cls):
    preds, target = [1.0, 2.0, 5.0], [1.5, 2.0, 3.0]

    def run(rank):
        metric = cls()
        metric.update(
            preds[rank : rank + 2], target[rank : rank + 2], mask=[None, [1, 1]][rank], index=[rank, rank + 1]
        )
        return bits(metric.compute())

    assert simulate(2, run) == [bits(cls()(preds, target))] * 2


@pytest.mark.parametrize("cls", ALL)
@pytest.mark.parametrize("way", ["tracked", "indexed"])
def test_maps_of_different_sizes_in_lists_or_padded(cls, way):
    samples = [with_holes(2 + n % 3, 5 - n % 2, seed=n) for n in range(7)]
    sides = list(zip(*samples, strict=True))
    inputs = dict(zip(["preds", "target", "mask"], map(list, sides), strict=True))
    expected = of_valid(cls, *(torch.cat([each.flatten() for each in side]) for side in sides))

    class Padding(cls):
        def update(self, preds, target, mask, **rows):
            height, width = (max(each.shape[axis] for each in preds) for axis in (0, 1))
            padded = [
                [torch.nn.functional.pad(each, (0, width - each.shape[1], 0, height - len(each))) for each in side]
                for side in (preds, target, mask)
            ]
            super().update(*padded[:2], mask=padded[2], **rows)

    for make in cls, Padding:
        values = simulate(2, lambda rank, make=make: bits(feed(make(), inputs, rank, 2, way, batch_size=3).compute()))
        assert values == [expected] * 2
    assert bits(cls()(**inputs)) == expected


@pytest.mark.parametrize("name", [name for name, row in ROWS.items() if row.cls in ALL and "Normalized" not in name])
def test_a_state_of_the_first_release_goes_on_with_masks(name):
    with zipfile.ZipFile(FOLDER / "catalogue1.zip") as archive:
        inputs, snapshot = (
            torch.load(BytesIO(archive.read(f"{name}/{file}"))) for file in ("inputs.pt", "indexed/snapshot.pt")
        )
    masked, plain = ROWS[name].make(), ROWS[name].make()
    masked.restore(snapshot)
    plain.restore(snapshot)
    preds, target, index = inputs["preds"][STORED:], inputs["target"][STORED:], torch.arange(100, 200)
    mask = torch.arange(len(preds)) % 2 == 0
    masked.update(preds, target, mask=mask, index=index[: len(preds)])
    plain.update(preds[mask], target[mask], index=index[: len(preds)][mask])
    assert bits(masked.compute()) == bits(plain.compute())


def test_a_collection_passes_the_mask_on():
    preds, target, mask = with_holes(9, 4, 5)
    collection = torchmetrics.MetricCollection([cls() for cls in ALL])
    for rows in torch.arange(9).split(2):
        collection.update(preds[rows], target[rows], mask=mask[rows], index=rows)
    assert bits(collection.compute()) == {cls.__name__: of_valid(cls, preds, target, mask) for cls in ALL}


@pytest.mark.parametrize("cls", ALL)
@pytest.mark.filterwarnings("error")
def test_nothing_valid_gives_nan(cls):
    preds, target, mask = with_holes(4, 2, 3)
    metric = cls()
    assert metric(preds, target, mask=False).isnan() and metric.compute().isnan()
    metric.update(preds[:0], target[:0], mask=mask[:0])
    metric.update(preds, target, mask=mask)
    assert bits(metric.compute()) == of_valid(cls, preds, target, mask)


@pytest.mark.parametrize("cls", ALL)
def test_nan_outside_the_mask_still_gives_nan(cls):
    assert cls()([1.0, math.nan, 2.0, 0.0], [1.0, 2.0, 4.0, 0.0], mask=[1, 1, 1, 0]).isnan()


@pytest.mark.parametrize("cls", ALL)
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int64, torch.float16, torch.bfloat16])
def test_other_dtypes(cls, dtype):
    preds, target = torch.tensor([3, 0, 100, 7, 5]).to(dtype), torch.tensor([1, 2, 0, 9, 4]).to(dtype)
    mask = torch.tensor([1, 1, 0, 1, 1])
    metric = cls()
    metric.update(preds, target, mask=mask.to(dtype), index=range(5))
    assert bits(metric.compute()) == of_valid(cls, preds, target, mask.bool())


def test_spearman_still_tells_large_integers_apart():
    assert em.SpearmanCorrCoef()([2**60, 2**60 + 1, 2**60 + 2, 0], [3, 2, 1, 0], mask=[1, 1, 1, 0]) == -1


@pytest.mark.parametrize(
    ("inputs", "given", "meant"),
    [
        ((4, 4), (4,), (4, 1)),
        ((4, 3), (1, 3), (1, 3)),
        ((4,), (4, 1), (4,)),
        ((2, 3, 4), (2,), (2, 1, 1)),
        ((2, 3, 4), (2, 3), (2, 3, 1)),
        ((2, 3, 4), (3, 4), (1, 3, 4)),
        ((2, 3, 4, 5), (2, 4, 5), (2, 1, 4, 5)),
        ((2, 1, 2, 2), (2, 2, 2), (2, 1, 2, 2)),
        ((2, 3, 4), (2, 1, 3, 4), (2, 3, 4)),
    ],
)
def test_masks_that_broadcast(inputs, given, meant):
    preds, target = torch.rand(2, *inputs)
    mask = torch.arange(math.prod(given)).reshape(given) % 3 != 1
    expected = of_valid(em.MeanSquaredError, preds, target, mask.reshape(meant).expand(inputs))
    assert bits(em.MeanSquaredError()(preds, target, mask=mask.numpy())) == expected


@pytest.mark.parametrize(("inputs", "given", "message"), [((4, 3), (3,), "does not fit"), ((3, 3, 3), (3, 3), "ways")])
def test_masks_that_do_not_fit_in_one_way(inputs, given, message):
    errors, mask = torch.rand(inputs), torch.arange(math.prod(given)).reshape(given) > 0
    metric = em.MeanAbsoluteError()
    with pytest.raises(em.InputError, match=rf"{message}.*mask\[None\]"):
        metric.update(errors, 0 * errors, mask=mask)
    metric.update(errors, 0 * errors, mask=mask[None])
    assert_close(metric.compute(), errors[:, mask].double().mean())


def test_a_mask_is_not_a_weight():
    with pytest.raises(em.InputError, match=r"0 and 1, but row 1 of this batch holds 255.*> 0"):
        em.MeanAbsoluteError().update([1, 2], [0, 0], mask=[0, 255])
    assert em.MeanAbsoluteError()([1, 2], [0, 0], mask=torch.tensor([0, 255]) > 0) == 2


@pytest.mark.parametrize("cls", [em.R2Score, em.ExplainedVariance, em.PearsonCorrCoef, em.SpearmanCorrCoef])
def test_maps_without_holes_are_pooled_by_mask_true(cls):
    preds, target = torch.rand(2, 6, 2, 3)
    metric = cls()
    metric.update(preds[:3], target[:3], mask=True)
    with pytest.raises(em.InputError, match="mask=True"):
        metric.update(preds[3:], target[3:])
    metric.update(preds[3:], target[3:], mask=True)
    assert bits(metric.compute()) == bits(cls()(preds.flatten(), target.flatten()))


def test_masked_maps_cannot_be_several_outputs():
    preds, target = torch.rand(2, 5, 2, 3)
    with pytest.raises(em.InputError, match=r"Reshape.*\(N, 6\)"):
        em.PearsonCorrCoef(6).update(preds, target, mask=True)
    flat = em.PearsonCorrCoef(6)(preds.flatten(1), target.flatten(1), mask=True)
    assert bits(flat) == bits(em.PearsonCorrCoef(6)(preds, target))


class LogError(em.MeanSquaredError):
    def contribute(self, preds, target):
        near = em.Count(((preds - target).abs() < 1).long(), 2)
        return {**super().contribute(preds.abs().log1p(), target.log1p()), "near": near}

    def finish(self, data):
        return super().finish(data), data["near"]


def test_a_subclass_needs_to_know_nothing_of_masks():
    preds, target, mask = with_holes(6, 3, 4)
    preds, target = preds.double(), target.double()
    assert_close(LogError()(preds, target, mask=mask), LogError()(preds[mask], target[mask]))


def test_a_subclass_that_mixes_elements_gets_no_wrong_number():
    class Centred(em.MeanAbsoluteError):
        def contribute(self, preds, target):
            return super().contribute(preds - preds.mean(1, keepdim=True), target)

    class Reduced(em.MeanAbsoluteError):
        def contribute(self, preds, target):
            return {"error": em.Sum((preds - target).amax(1))}

    inputs = torch.ones(2, 3), torch.ones(2, 3)
    assert Centred()(*inputs, mask=[[1, 1, 0]]).isnan()
    with pytest.raises(em.InputError, match="Reduced cannot apply a mask"):
        Reduced()(*inputs, mask=[[1, 1, 0]])


@pytest.mark.parametrize("cls", ALL)
def test_a_masked_update_does_not_wait_for_the_device(cls):
    metric = cls()
    for shape in (5, 2, 2), (4, 100, 100):
        values = torch.empty(shape, device="meta")
        metric.update(values, values, mask=torch.empty(shape, dtype=torch.bool, device="meta"))
    assert metric.update_count == 2
