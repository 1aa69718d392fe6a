"""A collection whose members share one network."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torchmetrics import Metric, wrappers
from torchmetrics.wrappers.feature_share import NetworkCache as NetworkCache

from .._mirror import mirror
from .._nested import leaves
from ..collections import MetricCollection
from ..distributed import codec


class FeatureShare(MetricCollection, wrappers.FeatureShare):
    """A collection of metrics with one feature network, which runs once on each input of an update.

    Args:
        metrics: each names the attribute that holds its network in `feature_network`. All get the first one's network.
        max_cache_size: has no effect. The features are kept for the length of one update.
    """

    def __init__(
        self, metrics: Metric | Sequence[Metric] | dict[str, Metric], max_cache_size: int | None = None
    ) -> None:
        super().__init__(metrics, max_cache_size)
        members: list[Any] = list(self.children())
        shared = _SharedNetwork(getattr(members[0], members[0].feature_network))
        for member in members:
            setattr(member, member.feature_network, shared)
        vars(self)["_shared"] = shared  # not as a submodule, which a collection would take for a member

    @contextmanager
    def _one_batch(self) -> Iterator[None]:
        shared: _SharedNetwork = vars(self)["_shared"]
        with super()._one_batch():
            shared.features = {}
            try:
                yield
            finally:
                shared.features = None


class _SharedNetwork(NetworkCache):
    """Recognises an input by its values. TorchMetrics' cache goes by identity, which slicing a batch loses."""

    features: dict[Any, Any] | None = None  # by input, during an update of the collection

    def __init__(self, stock: NetworkCache) -> None:
        Module.__init__(self)
        self.network, self.max_size = stock.network, stock.max_size
        own_forward = vars(self.network).pop("forward").__wrapped__  # takes TorchMetrics' cache off the network
        if own_forward != self.network.forward:
            vars(self.network)["forward"] = own_forward

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if (features := self.features) is None or torch.is_grad_enabled():
            return self.network(*args, **kwargs)
        key = self.network.training, *((path, _identity(leaf)) for path, leaf in leaves([args, kwargs]))
        if key not in features:
            features[key] = self.network(*args, **kwargs)
        return features[key]


def _identity(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    digest = hashlib.sha256(codec.as_bytes(value.cpu()).numpy().data).digest()
    return digest, value.dtype, value.shape, value.device


mirror(globals())
