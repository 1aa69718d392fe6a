"""How a metric finds the other ranks, and how it identifies itself to them."""

from torchmetrics import Metric

from ..distributed import ALONE, Peers, Transport, connect
from ..distributed.transport import alone, is_alone
from .compat.adapter import TorchMetricsAdapter
from .identity.marks import Mark
from .merged_rows import holds_merged_rows
from .state import config
from .subclasses.name_clashes import names_taken_by, option


class Syncing(TorchMetricsAdapter):
    """A base of `ExactMetric`."""

    _was_named = False  # by `name=`; an attribute of that name that a user sets may differ between ranks

    def _transport(self) -> Transport:
        if is_sync_switched_off(self) or holds_merged_rows(self):
            return ALONE
        if is_alone() and any(Mark.DISTRIBUTED in stream.marks for stream in self._state.streams):
            with alone(False):  # these rows came before, and are only this rank's share
                return connect(self.process_group, option(self, "timeout"), self._working_device())
        return connect(self.process_group, option(self, "timeout"), self._working_device())

    def _peers(self, call: str, arguments: str = "") -> Peers:
        transport = self._transport() if self.sync_on_compute or call == "snapshot" else ALONE
        if transport.size == 1:
            return Peers(transport)
        named = self._was_named or _takes_own_name(type(self))
        without = {"timeout", *names_taken_by(type(self)), *(() if named else ["name"])}
        topic = config.call(type(self).__name__, config.arguments(self, without))
        transport.roll_call()
        return Peers(transport, f"{topic}.{call}({arguments})")

    def _owner(self) -> tuple[str, dict[str, str]]:
        """The class and configuration that a state belongs to."""
        without = {"num_samples", "duplicates", "timeout", *(() if _takes_own_name(type(self)) else ["name"])}
        return type(self).__name__, config.arguments(self, without)


def is_sync_switched_off(metric: Metric) -> bool:
    """Whether the metric has a `distributed_available_fn` of the user's, and that returns False."""
    available = metric.distributed_available_fn
    return getattr(available, "__module__", "") != "torchmetrics.metric" and not available()


def _takes_own_name(cls: type) -> bool:
    """Whether a subclass has a `name` argument of its own, which may then affect its value."""
    others = (base for base in cls.__mro__ if base.__module__ != "exactmetrics.core.metric")
    return any("name" in config.own_parameters(base) for base in others)
