"""A collection whose members share one network."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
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
from .exact import Exact


class FeatureShare(MetricCollection, wrappers.FeatureShare):
    """A collection of metrics with one feature network, which runs once on each input of an update.

    Args:
        metrics: each names the attribute that holds its network in `feature_network`. All get the first one's network,
            except one that reads another layer of Inception, as `InceptionScore` does beside FID.
        max_cache_size: has no effect. The features are kept for the length of one update.
    """

    def __init__(
        self, metrics: Metric | Sequence[Metric] | dict[str, Metric], max_cache_size: int | None = None
    ) -> None:
        own = {id(each): _network_of(each) for _, each in leaves(metrics)}
        super().__init__(metrics, max_cache_size)
        members: list[Any] = list(self.children())
        shared = _SharedNetwork(_network_of(members[0]))
        shared.takes_batches = not any(isinstance(member, Exact) for member in members)
        for member in members:
            network = own.get(id(member))
            is_other = len({_layers(network), _layers(shared.network)} - {()}) > 1
            setattr(member, member.feature_network, network if is_other else shared)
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
    takes_batches = False  # whether no member feeds it one sample at a time, as those under `Exact` do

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


def shared_run(network: Module, inputs: list[Any], setting: Any, run: Callable[[Module], Tensor]) -> Tensor:
    """`run(network)`. The members of a `FeatureShare` that pass the very same objects and setting share one run."""
    if not (isinstance(network, _SharedNetwork) and network.takes_batches):
        return run(network)
    known, key = {} if network.features is None else network.features, (setting, tuple(map(id, inputs)))
    if key not in known:
        known[key] = run(network.network), inputs  # while the inputs live, no other object gets their ids
    return known[key][0]


def unshared(network: Module) -> Module:
    """The network itself, without the cache that a `FeatureShare` has put around it."""
    return network.network if isinstance(network, NetworkCache) else network


def _network_of(metric: Any) -> Any:
    """None for a metric without one, which TorchMetrics then refuses."""
    return getattr(metric, str(getattr(metric, "feature_network", "")), None)


def _layers(network: Any) -> tuple[str, ...]:
    """Those that torch-fidelity's Inception returns; none for any other network."""
    return tuple(getattr(network, "features_list", ()))


def _identity(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    digest = hashlib.sha256(codec.as_bytes(value.cpu()).numpy().data).digest()
    return digest, value.dtype, value.shape, value.device


mirror(globals())
