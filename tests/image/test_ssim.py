import math

import numpy as np
import pytest
import skimage
import torch
import torchmetrics as tm
from skimage.metrics import structural_similarity

import exactmetrics as em
from exactmetrics._nested import map_leaves
from exactmetrics.image._shared import local_similarity
from exactmetrics.wrappers._shared import generated
from tests.helpers import alone, assert_close, bits, feed, take
from tests.image import naive

SSIM, MULTISCALE = em.StructuralSimilarityIndexMeasure, em.MultiScaleStructuralSimilarityIndexMeasure
STOCK = {
    SSIM: tm.functional.image.structural_similarity_index_measure,
    MULTISCALE: tm.functional.image.multiscale_structural_similarity_index_measure,
}
TWO_SCALES = {"betas": (0.25, 0.75)}  # TorchMetrics rounds its betas to float32, which leaves these as they are
both_classes = pytest.mark.parametrize(("cls", "scales"), [(SSIM, {}), (MULTISCALE, TWO_SCALES)], ids=["one", "two"])


def images(*shape):
    target, noise = torch.rand(2, *shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    target = target * torch.linspace(0.5, 1, shape[0]).view(-1, *[1] * (len(shape) - 1))
    return {"preds": 0.7 * target + 0.2 * noise, "target": target}


# Values.


@pytest.mark.parametrize("shape", [(3, 2, 19, 14), (2, 2, 12, 13, 14)], ids=["images", "volumes"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"data_range": 1.0, "reduction": "sum"},
        {"data_range": 0.5, "k1": 0.1, "k2": 0.0, "reduction": None},
        {"data_range": (0.2, 0.6), "return_full_image": True},
        {"return_contrast_sensitivity": True, "reduction": "none"},
        {"gaussian_kernel": False, "kernel_size": 7, "return_contrast_sensitivity": True},
        {"gaussian_kernel": False, "kernel_size": (1, 5, 3), "return_full_image": True},
        {"sigma": (0.1, 1.0, 0.6), "kernel_size": (3, 5, 9), "return_full_image": True},
        {"kernel_size": 7, "return_contrast_sensitivity": True},
    ],
    ids=str,
)
def test_ssim_equals_torchmetrics_in_float64(shape, options):
    inputs, options = images(*shape), dict(options)
    for name in "sigma", "kernel_size":
        if isinstance(options.get(name), tuple):
            options[name] = options[name][: len(shape) - 2]
    assert_close(alone(SSIM(**options), inputs), STOCK[SSIM](**inputs, **options))


@pytest.mark.parametrize("shape", [(3, 2, 27, 22), (2, 1, 13, 14, 15)], ids=["images", "volumes"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"data_range": (0.2, 0.6), "normalize": "simple", "reduction": "none"},
        {"data_range": 1.0, "gaussian_kernel": False, "normalize": None, "reduction": "sum"},
    ],
    ids=str,
)
def test_multiscale_equals_torchmetrics_in_float64(shape, options):
    inputs, options = images(*shape), {"betas": (0.25, 0.5, 0.125), "kernel_size": 3, "sigma": 0.4, **options}
    assert_close(alone(MULTISCALE(**options), inputs), STOCK[MULTISCALE](**inputs, **options))


@pytest.mark.parametrize("normalize", ["relu", "simple", None])
@pytest.mark.parametrize("betas", [(0.5, 0.5), (0.0, 0.0), (1.0, 2.0)])
def test_negative_factors(normalize, betas):
    target, options = images(2, 1, 12, 12)["target"], {"data_range": 1.0, "betas": betas, "normalize": normalize}
    assert_close(MULTISCALE(**options)(1 - target, target), STOCK[MULTISCALE](1 - target, target, **options))


def photograph():
    """Part of a real uint8 image (H, W, C) with odd sides, and a posterised copy."""
    target = skimage.data.astronaut()[30:211, 130:309]
    return target // 32 * 32 + 16, target


def as_batch(*arrays):
    return [torch.from_numpy(each).permute(2, 0, 1)[None] for each in arrays]


def test_a_valid_border_equals_scikit_image():
    preds, target = photograph()
    as_published = {"gaussian_weights": True, "use_sample_covariance": False}
    score, full = structural_similarity(preds, target, channel_axis=2, full=True, **as_published)
    ours = SSIM(data_range=255, border="valid", return_full_image=True)(*as_batch(preds, target))
    assert_close(ours, [score, *as_batch(full[5:-5, 5:-5])], 1e-11)
    uniform = SSIM(False, kernel_size=7, data_range=255, k2=0.03 * math.sqrt(48 / 49), border="valid")
    assert_close(uniform(*as_batch(preds, target)), structural_similarity(preds, target, channel_axis=2))
    volumes = images(1, 1, 12, 13, 14)
    expected = structural_similarity(*(each[0, 0].numpy() for each in volumes.values()), data_range=1, **as_published)
    assert_close(SSIM(data_range=1, border="valid")(**volumes), expected)


def test_figures_published_for_the_noisy_cameraman():
    """Those in scikit-image's tests: of IPOL's imdiff, and of scikit-image 0.17 with its defaults."""
    target = skimage.data.camera()
    preds = (target + 20 * np.random.RandomState(5).randn(*target.shape)).clip(0, 255).astype(np.uint8)
    assert_close(SSIM(data_range=255, border="valid")([[preds]], [[target]]), 0.357959091663361, 1e-5)
    uniform = SSIM(False, kernel_size=7, data_range=255, k2=0.03 * math.sqrt(48 / 49), border="valid")
    assert_close(uniform([[preds]], [[target]]), 0.3674518327910367)


def test_five_scales_of_a_photograph():
    preds, target = (each[:, :1] for each in as_batch(*photograph()))
    expected = STOCK[MULTISCALE](preds.double(), target.double(), data_range=255)
    assert_close(MULTISCALE(data_range=255)(preds, target), expected, 1e-8)  # its betas are float32
    expected = naive.multiscale(preds[0].numpy(), target[0].numpy(), naive.gaussian(), 255, MULTISCALE().betas)
    assert_close(MULTISCALE(data_range=255, border="valid")(preds, target), expected)


@both_classes
def test_equal_images_give_exactly_1(cls, scales):
    target = images(2, 3, 23, 29)["target"]
    assert cls(**scales, data_range=1.0)(target, target) == 1


@both_classes
@pytest.mark.parametrize("data_range", [None, 255, (30.3, 200.7)])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int64, torch.float16, torch.bfloat16])
def test_any_dtype_has_the_bits_of_its_values_in_float64(cls, scales, data_range, dtype):
    preds, target = (255 * each for each in images(2, 1, 12, 12).values())
    metric, preds = cls(**scales, data_range=data_range), preds.to(dtype)
    assert metric(preds, target.to(dtype)) == metric(preds.double(), target.to(dtype).double())
    assert metric(preds, target) == metric(preds.double(), target)


@both_classes
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_bad_pixel_makes_nan_of_its_own_image_only(cls, scales, bad):
    inputs, metric = images(3, 1, 12, 12), cls(**scales, data_range=1.0, reduction="none")
    expected = metric(**inputs).index_fill(0, torch.tensor(1), math.nan)
    inputs["preds"][1, 0, [0, -1], [0, -1]] = bad
    assert bits(metric(**inputs)) == bits(expected)
    assert cls(**scales)(**inputs).isnan()


# The same bits.


@both_classes
@pytest.mark.parametrize("shape", [(5, 3, 37, 41), (2, 2, 12, 13, 14)], ids=["images", "volumes"])
def test_bits_do_not_depend_on_the_batch_the_layout_or_the_pieces(cls, scales, shape, monkeypatch):
    def value(inputs):
        return bits(alone(cls(**scales, data_range=1.0, reduction="none"), inputs))

    inputs = images(*shape)
    expected = value(inputs)
    one_by_one = feed(cls(**scales, data_range=1.0, reduction="none"), inputs, batch_size=1)
    assert bits(one_by_one.compute()) == expected
    for axis in 1, -2:
        assert (
            value({name: x.movedim(axis, -1).contiguous().movedim(-1, axis) for name, x in inputs.items()}) == expected
        )
    for piece, tile in (1, 1001), (2**22, 2**23):
        monkeypatch.setattr(local_similarity, "_HOST_PIECE", piece)
        monkeypatch.setattr(local_similarity, "_HOST_TILE", tile)
        assert value(inputs) == expected


@pytest.mark.parametrize("large_channel", [2**20, 1], ids=["a piece for each thread", "a tile for each"])
def test_bits_do_not_depend_on_the_threads(large_channel, monkeypatch):
    monkeypatch.setattr(local_similarity, "_LARGE_CHANNEL", large_channel)
    monkeypatch.setattr(local_similarity, "_WORTH_THREADS", large_channel)
    inputs, before, values = images(1, 3, 151, 157), torch.get_num_threads(), []
    try:
        for threads in 1, 3:
            torch.set_num_threads(threads)
            values.append(SSIM(data_range=1.0, return_full_image=True)(**inputs))
    finally:
        torch.set_num_threads(before)
    assert all(map(torch.equal, *values))


# Without a data range, and attributes.


@both_classes
def test_the_range_is_that_of_the_whole_dataset_without_rows_of_weight_0(cls, scales):
    inputs, weights = images(5, 1, 12, 12), torch.tensor([0.5, 1, 2, 0.25, 0], dtype=torch.float64)
    each = STOCK[cls](**take(inputs, range(4)), **scales, reduction="none")
    inputs["target"][4] = math.nan

    def evaluate(rank, ranks):
        return feed(cls(**scales), {**inputs, "sample_weight": weights}, rank, ranks, batch_size=2).compute()

    assert_close(evaluate(0, 1), each @ weights[:4] / weights.sum())
    assert em.testing.simulate(6, lambda rank: evaluate(rank, 6)) == [evaluate(0, 1)] * 6


def test_images_are_kept_once_and_in_their_own_dtype():
    preds, target = (torch.randint(256, (8, 3, 64, 64), dtype=torch.uint8) for _ in range(2))
    metric = SSIM()
    metric.update(preds, target)
    assert metric.snapshot()["state"].nbytes < 1.05 * (preds.nbytes + target.nbytes)


def test_flat_images_have_no_range():
    with pytest.warns(UserWarning, match="no range to go by"):
        assert alone(SSIM(), dict.fromkeys(["preds", "target"], torch.full((1, 1, 12, 12), 0.3))).isnan()


def test_a_range_cannot_be_given_once_images_are_kept():
    metric, inputs = SSIM(), images(2, 1, 12, 12)
    metric.update(**inputs)
    with pytest.raises(em.InputError, match="before the first update"):
        metric.data_range = 1.0
    metric.reset()
    metric.data_range, metric.k2 = 1.0, 0.5
    assert alone(metric, inputs) == SSIM(data_range=1.0, k2=0.5)(**inputs)


@pytest.mark.parametrize("data_range", [None, 1.0])
def test_the_stock_states_can_be_read(data_range):
    inputs, metric = images(3, 1, 12, 12), SSIM(data_range=data_range, return_contrast_sensitivity=True)
    assert (metric.total, metric.similarity, metric.image_return) == (0, 0, [])
    mean, contrast = alone(metric, inputs)
    assert_close([metric.total, metric.similarity, torch.cat(metric.image_return)], [3, 3 * mean, contrast])
    with pytest.raises(em.InputError, match="`total` is a state"):
        metric.total = 0


# Gradients.


@both_classes
@pytest.mark.parametrize("data_range", [None, 1.0])
def test_forward_and_the_function_carry_the_stock_gradient(cls, scales, data_range):
    preds, target = images(2, 1, 12, 12).values()
    options, function = {**scales, "data_range": data_range}, getattr(em.functional.image, STOCK[cls].__name__)
    expected = torch.autograd.grad(STOCK[cls](preds.requires_grad_(), target, **options), preds)
    for value in cls(**options)(preds, target), function(preds, target, **options):
        assert value == cls(**options)(preds.detach(), target)
        assert_close(torch.autograd.grad(value, preds), expected, 1e-8)


@both_classes
def test_a_valid_border_has_its_own_gradient(cls, scales):
    preds, target = images(2, 1, 7, 6).values()
    metric = cls(**scales, data_range=1.0, sigma=0.4, border="valid")

    def value(preds):
        return metric(preds, target)

    assert torch.autograd.gradcheck(value, preds.requires_grad_(), fast_mode=True)
    value = cls(**scales, sigma=0.4, border="valid", reduction="none")(preds, target)
    assert torch.autograd.grad(value.sum(), preds)[0].abs().min() > 0


# Refusals.


@pytest.mark.parametrize(
    ("cls", "options", "least"),
    [
        (SSIM, {}, 6),
        (SSIM, {"border": "valid"}, 11),
        (SSIM, {"return_contrast_sensitivity": True}, 11),
        (MULTISCALE, {}, 176),
        (MULTISCALE, {"border": "valid"}, 161),
        (MULTISCALE, TWO_SCALES, 12),
        (MULTISCALE, {"kernel_size": 3}, 96),
    ],
)
def test_the_smallest_image(cls, options, least):
    metric, inputs = cls(data_range=1.0, **options), images(1, 1, least, least)
    expected = alone(metric, inputs)
    assert torch.tensor(expected if isinstance(expected, tuple) else [expected]).isfinite().all()
    if "border" not in options:
        stock = STOCK[cls](**inputs, data_range=1.0, **options)
        assert_close(expected, map_leaves(torch.squeeze, stock), 1e-7)
    for axis in 2, 3:
        with pytest.raises(em.InputError, match=f"at least {least} x {least} pixels"):
            metric.update(*(each.narrow(axis, 1, least - 1) for each in inputs.values()))
    assert bits(metric.compute()) == bits(expected)


@pytest.mark.parametrize(
    ("options", "shape", "message"),
    [
        ({}, (3, 16, 16), r"image\[None\]"),
        ({}, (2, 0, 16, 16), r"\(N, C, H, W\)"),
        ({}, (2, 16, 16, 3), "channels must be its second axis"),
        ({"sigma": (1, 1, 1)}, (2, 1, 16, 16), "images have 2 axes"),
        ({"sigma": 1e9}, (2, 1, 16, 16), "smaller `sigma`"),
    ],
)
def test_shapes_that_are_refused(options, shape, message):
    with pytest.raises(em.InputError, match=message):
        SSIM(**options).update(torch.zeros(shape), torch.zeros(shape))


@pytest.mark.parametrize(
    ("cls", "options"),
    [
        (SSIM, {"kernel_size": 4}),
        (SSIM, {"kernel_size": (3,)}),
        (SSIM, {"sigma": (1, 0)}),
        (SSIM, {"data_range": -1}),
        (SSIM, {"data_range": torch.ones(2)}),
        (SSIM, {"border": "same"}),
        (SSIM, {"k1": math.nan}),
        (SSIM, {"return_full_image": True, "return_contrast_sensitivity": True}),
        (MULTISCALE, {"betas": ()}),
        (MULTISCALE, {"betas": (0.5, -0.5)}),
        (MULTISCALE, {"normalize": "abs"}),
    ],
    ids=str,
)
def test_arguments_that_are_refused(cls, options):
    with pytest.raises(em.InputError, match=next(iter(options))):
        cls(**options)


# States of the classes that were generated around TorchMetrics' own.


@pytest.mark.parametrize("way", ["anonymous", "tracked", "indexed"])
@pytest.mark.parametrize(
    ("cls", "options"),
    [
        (SSIM, {"data_range": 1.0, "reduction": "sum"}),
        (SSIM, {"data_range": 1.0, "return_contrast_sensitivity": True}),
        (SSIM, {"data_range": 1.0, "return_full_image": True, "reduction": None}),
        (SSIM, {"return_full_image": True, "sigma": [1.0, 0.5]}),
        (MULTISCALE, {**TWO_SCALES, "data_range": (0.1, 0.9), "reduction": "none"}),
        (MULTISCALE, TWO_SCALES),
    ],
    ids=lambda each: getattr(each, "__name__", str(each)),
)
def test_a_state_of_the_generated_class_goes_on(cls, options, way):
    inputs = {**images(5, 1, 12, 12), "sample_weight": torch.tensor([2, 0, 1, 1, 3])}
    old, metric = generated.exact_class(getattr(tm.image, cls.__name__))(**options), cls(**options)
    metric.restore(feed(old, inputs, way=way, shard=[0, 1, 2]).snapshot())
    assert_close(metric.compute(), old.compute(), 1e-6)  # a replay adds up in float32
    if way != "tracked":
        assert_close(feed(metric, inputs, way=way, shard=[3, 4]).compute(), alone(cls(**options), inputs))
