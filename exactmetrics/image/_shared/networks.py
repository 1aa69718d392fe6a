"""Runs a feature network so that an image's features do not depend on the other images of its batch.

Libraries choose their algorithms, and so the last bits, by the size of the batch and the number of threads. Therefore
each image runs alone, on one thread and in eval mode. A *plain* network, made only of well-known layers, has two
quicker ways: on the host several images run at once, and on an accelerator they run in batches of one fixed size.
"""

import itertools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torchmetrics.image import fid as stock

from ...core.inputs import brief
from ...core.state.columns import Column
from ...errors import InputError
from ...kernels.dispatch import is_host, send
from ...kernels.threads import THREAD_SETTINGS, each_on_one_thread
from ...wrappers._shared.isolation import in_eval_mode, repeatable

INCEPTION_WIDTHS = {"64": 64, "192": 192, "768": 768, "2048": 2048, "logits_unbiased": 1008}  # by layer

_PLAIN_MODULES = ("torch.nn.modules.", "torchvision.models.", "torchvision.ops.", "torch_fidelity.", stock.__name__)
_BATCH = 16
_MOST_PIXELS = 2**20  # of an image that runs in a batch


def inception(layer: int | str, **options: Any) -> Module:
    """The Inception v3 of the original FID, which torch-fidelity downloads."""
    try:
        return stock.NoTrainInceptionV3(name="inception-v3-compat", features_list=[str(layer)], **options)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"feature={layer!r} is a layer of Inception, which needs torch-fidelity. Install the `inception` extra. Or "
            "pass a network of your own as `feature`, or feature=None to update with features in place of images."
        ) from error


def device_of(network: Module) -> torch.device | None:
    """None for a network without weights."""
    return next((each.device for each in itertools.chain(network.parameters(), network.buffers())), None)


def outputs(network: Module, images: Column, device: torch.device, verdicts: dict[Any, bool]) -> Tensor:
    """A row for each of the images, which are on `device`. `verdicts` remembers which shapes may run in batches."""
    plain = is_plain(network)

    def alone(row: int) -> Tensor:
        image = images[row : row + 1]
        output = network(image.clone(memory_format=torch.contiguous_format) if isinstance(image, Tensor) else image)
        if not isinstance(output, Tensor):
            raise InputError(
                f"The network must return a tensor of shape (images, features), got {brief(output)}. Wrap it in a "
                "Module whose forward picks out the features."
            )
        return output.squeeze().clone()  # the network may write to its output again

    def seeded(row: int) -> Tensor:
        with repeatable(device):
            return alone(row)

    with THREAD_SETTINGS, repeatable(device), in_eval_mode(network), _without_autotuning():
        if plain and not is_host(device) and isinstance(images, Tensor) and _suits_batches(images):
            if (form := (images.shape[1:], images.dtype, device)) not in verdicts:
                verdicts[form] = _treats_rows_alike(network, images)
            if verdicts[form]:
                return torch.cat([network(_filled(batch))[: len(batch)] for batch in images.split(_BATCH)])
        parallel = plain and is_host(device)
        return torch.stack(each_on_one_thread(alone if plain else seeded, range(len(images)), parallel))


def is_plain(network: Module) -> bool:
    """Any other code, such as a hook that stores an activation, may be unsafe from threads or look at the batch."""
    return all(
        type(each).__module__.startswith(_PLAIN_MODULES)
        and not (each._forward_hooks or each._forward_pre_hooks or "forward" in vars(each) or each._compiled_call_impl)
        for each in network.modules()
    )


def _suits_batches(images: Tensor) -> bool:
    """Images that are not square mostly come in many sizes, and so one at a time. A batch for each would be a waste."""
    return images.ndim == 4 and images.shape[2] == images.shape[3] and images.shape[2:].numel() <= _MOST_PIXELS


def _filled(images: Tensor) -> Tensor:
    """A new batch of the fixed size, with zeros after these images."""
    batch = images.new_zeros(_BATCH, *images.shape[1:])
    batch[: len(images)] = images
    return batch


def _treats_rows_alike(network: Module, images: Tensor) -> bool:
    """Whether, for images of this form, neither the place in a batch nor the neighbours change a bit of any layer.

    It tries seeded noise, not the images, so that all ranks come to one verdict.
    """
    shape, generator = (_BATCH, *images.shape[1:]), torch.Generator().manual_seed(0)
    noise = torch.rand(shape, generator=generator, device="cpu") * (1 if images.is_floating_point() else 255)
    noise = send(noise.to(images.dtype), images.device)
    checks: list[Tensor] = []

    def check(module: Module, inputs: Any, output: Any) -> None:
        if isinstance(output, Tensor) and output.shape[:1] == (_BATCH,):
            checks.append((output == output[0]).all())

    with ExitStack() as hooks:
        for module in network.modules():
            hooks.enter_context(module.register_forward_hook(check))
        among_copies = network(_filled(noise[:1].expand(shape)))
    if not isinstance(among_copies, Tensor) or among_copies.shape[:1] != (_BATCH,):
        return False
    checks.append((network(noise)[0] == among_copies[0]).all())
    return bool(torch.stack(checks).all())


@contextmanager
def _without_autotuning() -> Iterator[None]:
    """With `cudnn.benchmark`, each rank would take whichever algorithm happened to be the fastest there."""
    before, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, False
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = before
