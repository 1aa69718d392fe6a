"""A plain DDP loop as it is written for stock TorchMetrics. test_plain_loop.py changes only its imports."""

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from torchmetrics import MeanAbsoluteError, MeanMetric
from torchmetrics.classification import BinaryJaccardIndex
from torchmetrics.functional import mean_absolute_error, mean_squared_error
from torchmetrics.functional.image import peak_signal_noise_ratio
from torchmetrics.image import PeakSignalNoiseRatio, StructuralSimilarityIndexMeasure


def loader(size, seed, batch_size):
    generator = torch.Generator().manual_seed(seed)
    clean = torch.rand(size, 1, 12, 12, generator=generator)
    noise = torch.rand(size, 1, 1, 1, generator=generator) * torch.randn(clean.shape, generator=generator)
    dataset = TensorDataset(0.5 * clean + 0.1 * noise, clean)
    return DataLoader(dataset, batch_size, sampler=DistributedSampler(dataset))


class Denoiser(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.tensor(1.0))
        self.offset = torch.nn.Parameter(torch.tensor(0.4375))

    def forward(self, noisy):
        return (self.gain * noisy + self.offset).clamp(0, 1)


def train(model, batches, optimizer, ssim):
    """Returns this rank's loss, gradient and ratio of each step."""
    steps = []
    for noisy, y in batches:
        x = model(noisy)
        l1 = mean_absolute_error(x, y)
        loss = l1 + 0.8 * (1 - ssim(x, y))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        psnr = peak_signal_noise_ratio(x, y, data_range=1.0)
        steps.append([loss.item(), *(each.grad.item() for each in model.parameters()), psnr.item()])
    ssim.reset()
    return steps


@torch.no_grad()
def evaluate(model, batches, metrics):
    for noisy, y in batches:
        x = model(noisy)
        for name in ("mae", "psnr", "ssim"):
            metrics[name].update(x, y)
        metrics["bright"].update(x, y > 0.5)
        metrics["rmse"].update(
            torch.stack([mean_squared_error(*pair, squared=False) for pair in zip(x, y, strict=True)])
        )
    scores = {name: metric.compute().item() for name, metric in metrics.items()}
    for metric in metrics.values():
        metric.reset()
    return scores


def main():
    """Trains in the default process group. Returns the steps of this rank, and each epoch's validation scores."""
    model = DistributedDataParallel(Denoiser())
    # Rprop reads only the gradient's sign, so any number of ranks trains the same model.
    optimizer = torch.optim.Rprop(model.parameters(), lr=0.125)
    ssim = StructuralSimilarityIndexMeasure(data_range=1.0)
    metrics = torch.nn.ModuleDict(
        {
            "mae": MeanAbsoluteError(),
            "psnr": PeakSignalNoiseRatio(data_range=1.0),
            "ssim": StructuralSimilarityIndexMeasure(data_range=1.0),
            "bright": BinaryJaccardIndex(),
            "rmse": MeanMetric(),
        }
    )
    training = loader(24, seed=0, batch_size=12 // dist.get_world_size())
    validation = loader(23, seed=1, batch_size=5)
    steps, scores = [], []
    for epoch in range(3):
        training.sampler.set_epoch(epoch)
        steps += train(model, training, optimizer, ssim)
        scores.append(evaluate(model, validation, metrics))
    return steps, scores
