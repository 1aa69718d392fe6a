"""How FID, KID and the Inception score run a network. Inception's weights are not at hand, so it is a small one."""

import gc
import weakref

import pytest
import torch
import torchmetrics.image.fid
import torchmetrics.image.inception
import torchmetrics.image.kid
from torch import nn

import exactmetrics as em
from exactmetrics.image._shared import networks
from exactmetrics.wrappers._shared.generated import exact_class
from tests.helpers import assert_close, bits

pytestmark = pytest.mark.filterwarnings("ignore:Metric `")
FID, KID, SCORE = em.FrechetInceptionDistance, em.KernelInceptionDistance, em.InceptionScore
REAL, FAKE = torch.rand(2, 19, 3, 8, 8, generator=torch.Generator().manual_seed(0)) ** torch.tensor([1, 2]).view(
    2, 1, 1, 1, 1
)


def convolutional():
    """In training mode, which must not reach its batch norm and its dropout."""
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Dropout()
        return nn.Sequential(*layers, nn.Linear(32, 5))


class Unruly(nn.Module):
    """Looks at its batch, draws random numbers, writes to its input and returns one buffer."""

    def __init__(self):
        super().__init__()
        self.register_buffer("output", torch.zeros(1, 3))

    def forward(self, images):
        return self.output.copy_(images.div_(images.max()).mean((2, 3)) + torch.rand(3))


class SmallInception(nn.Module):
    """Stands for torch-fidelity's network."""

    _dtype, images = torch.float32, 0

    def __init__(self, name, features_list, **options):
        super().__init__()
        self.features_list, self.network = features_list, convolutional().eval()

    def forward(self, images):
        assert images.dtype == torch.uint8
        type(self).images += len(images)
        return self.network(images.to(self._dtype)).repeat(1, 202)[
            :, : networks.INCEPTION_WIDTHS[self.features_list[0]]
        ]


@pytest.fixture
def inception(monkeypatch):
    monkeypatch.setattr(torchmetrics.image.fid, "NoTrainInceptionV3", SmallInception)
    monkeypatch.setattr(SmallInception, "images", 0)


def fed(metric, real=REAL, fake=FAKE, batch_size=19, **rows):
    for start in range(0, len(fake), batch_size):
        if "Score" in type(metric).__name__:
            metric.update(fake[start : start + batch_size], **rows)
        else:
            metric.update(real[start : start + batch_size], real=True, **rows)
            metric.update(fake[start : start + batch_size], real=False, **rows)
    return metric


CLASSES = {
    "fid": (FID, {"input_img_size": (3, 8, 8), "normalize": True}),
    "kid": (KID, {"subsets": 3, "subset_size": 7}),
    "inception": (SCORE, {"splits": 4}),
}


@pytest.mark.parametrize("module", CLASSES)
def test_it_equals_torchmetrics_after_manual_seed_0(module):
    cls, options = CLASSES[module]
    stock = getattr(getattr(torchmetrics.image, module), cls.__name__)(convolutional().eval(), **options)
    fed(stock.set_dtype(torch.float64), REAL.double(), FAKE.double())
    torch.manual_seed(0)
    expected = torch.utils._pytree.tree_map(torch.detach, stock.compute())
    ours = cls(convolutional(), **options).set_dtype(torch.float64)
    assert_close(fed(ours, REAL.double(), FAKE.double()).compute(), expected)
    assert all(each.training for each in ours.inception.modules())


@pytest.mark.parametrize("module", CLASSES)
@pytest.mark.parametrize("rows", [{}, {"sample_weight": 2, "slices": {"all": 0}}], ids=["plain", "annotated"])
def test_a_state_of_the_generated_class_goes_on(module, rows):
    cls, options = CLASSES[module]
    generated = exact_class(getattr(getattr(torchmetrics.image, module), cls.__name__))
    former, ours = (
        fed(generated(convolutional().eval(), **options), REAL[:9], FAKE[:9], 4, **rows),
        cls(convolutional(), **options),
    )
    former.persistent(True)
    ours.load_state_dict(former.state_dict())
    expected = fed(cls(convolutional(), **options), **rows).compute()
    assert bits(fed(ours, REAL[9:], FAKE[9:], **rows).compute()) == bits(expected)
    assert_close(fed(former, REAL[9:], FAKE[9:], **rows).compute(), expected, 1e-5)


def test_a_checkpoint_with_torchmetrics_states_loads_strictly():
    stock = torchmetrics.image.fid.FrechetInceptionDistance(convolutional().eval(), False, True, (3, 8, 8))
    stock.persistent(True)
    ours = FID(convolutional(), reset_real_features=False)
    ours.load_state_dict(stock.state_dict())
    fed(ours).compute()
    with pytest.warns(em.InexactWarning, match="real_features_sum"):
        ours.load_state_dict(fed(stock).state_dict())


@pytest.mark.parametrize("make", [convolutional, Unruly])
def test_batches_layouts_threads_and_autocast_change_no_bit(make, request):
    expected = bits(fed(FID(make()), batch_size=1).compute())
    request.getfixturevalue("several_threads")
    with torch.autocast("cpu"), torch.inference_mode():
        metric = fed(FID(make()), REAL.contiguous(memory_format=torch.channels_last), batch_size=7)
    assert bits(metric.compute()) == expected
    assert REAL.amax((1, 2, 3)).max() < 1


def test_only_known_layers_without_hooks_are_trusted_with_threads_and_batches():
    network = convolutional()
    assert networks.is_plain(network) and not networks.is_plain(Unruly())
    network[2].register_forward_hook(lambda *args: None)
    assert not networks.is_plain(network)


def test_images_of_different_sizes():
    images = [image[:, : 4 + number % 5] for number, image in enumerate(FAKE)]
    expected = fed(FID(convolutional()), fake=images, batch_size=1).compute()
    assert bits(fed(FID(convolutional()), fake=images).compute()) == bits(expected)


def test_no_image_is_kept():
    images, metric = FAKE.clone(), FID(convolutional())
    alive = weakref.ref(images.untyped_storage())
    fed(metric, images, images)
    del images
    gc.collect()
    assert alive() is None
    assert metric.snapshot()["state"].numel() < FAKE.nbytes / 4


def test_the_ways_to_pass_features(inception):
    as_bytes = [(each * 255).byte() for each in (REAL, FAKE)]
    expected = bits(fed(FID(64, normalize=True)).compute())
    assert bits(fed(FID(64), *as_bytes).compute()) == expected
    with torch.no_grad():
        features = [torch.cat([FID(64).inception(image[None]) for image in each]) for each in as_bytes]
    for metric in FID(64), FID(64, normalize=True), FID(None), FID(nn.Identity()):
        assert bits(fed(metric, *features).compute()) == expected
    assert bits(fed(FID(None), *(each[:, :, None, None].numpy() for each in features)).compute()) == expected
    assert_close(
        fed(FID(64, normalize=True).set_dtype(torch.float64)).compute(), fed(FID(None), *features).compute(), 1e-4
    )


@pytest.mark.parametrize(
    ("normalize", "images", "message"),
    [
        (True, REAL * 2 - 1, "must lie in 0 to 1, but these run from -0.99"),
        (True, (REAL * 255).byte(), "must lie in 0 to 1"),
        (True, REAL * torch.nan, "must lie in 0 to 1"),
        (False, REAL, "normalize=True"),
        (True, REAL.permute(0, 2, 3, 1), "channels come last"),
        (True, REAL[0, 0], r"features of shape \(N, 64\)"),
    ],
)
def test_images_that_inception_would_misread_are_refused(normalize, images, message, inception):
    with pytest.raises(em.InputError, match=message):
        FID(64, normalize=normalize).update(images, real=True)


def test_pixels_that_overshoot_are_clamped(inception):
    resized = nn.functional.interpolate(FAKE.round(), scale_factor=2, mode="bicubic") * 0.8 + 0.1
    resized[0, 0, 0, 0] = 3
    assert resized.min() < -0.05
    values = [fed(FID(64, normalize=True), fake=each).compute() for each in (resized, resized.clamp(0, 1))]
    assert bits(values[0]) == bits(values[1])


def test_bad_networks_are_refused():
    with pytest.raises(ModuleNotFoundError, match=r"torch-fidelity.*feature=None"):
        KID()
    for feature, error in (100, ValueError), ([2048], TypeError):
        with pytest.raises(error, match="a layer of Inception"):
            FID(feature)
    with pytest.raises(em.InputError, match="must return a tensor"):
        SCORE(nn.AdaptiveMaxPool2d(1, return_indices=True)).update(FAKE)
    with pytest.raises(em.InputError, match="one vector of features"):
        SCORE(nn.Conv2d(3, 2, 1)).update(FAKE)


@pytest.mark.parametrize("as_list", [False, True])
def test_feature_share_runs_each_layer_of_inception_once(as_list, inception):
    def members():
        return [FID(64, normalize=True), KID(64, 2, 5, normalize=True), SCORE(splits=2, normalize=True)]

    fake = [image[:, : 4 + number % 2] for number, image in enumerate(FAKE)] if as_list else FAKE
    expected = bits({type(each).__name__: fed(each, fake=fake).compute() for each in members()})
    shared, SmallInception.images = em.wrappers.FeatureShare(members()), 0
    for name in "FrechetInceptionDistance", "KernelInceptionDistance":
        shared[name].update(REAL, real=True)
    shared.update(imgs=fake, real=False)
    assert bits(shared.compute()) == expected
    assert SmallInception.images == 2 * len(REAL) + 2 * len(FAKE)


def test_feature_share_with_a_generated_class():
    network, seen = convolutional().eval(), []
    network.register_forward_hook(lambda module, inputs, output: seen.append(len(output)))
    shared = fed(em.wrappers.FeatureShare([FID(network), em.MemorizationInformedFrechetInceptionDistance(network)]))
    assert sum(seen) <= len(REAL) + len(FAKE) + 1  # its constructor tries one image
    assert bits(shared.compute()["FrechetInceptionDistance"]) == bits(fed(FID(convolutional())).compute())
