"""All communication between ranks. No other package touches `torch.distributed`."""

from .gather import all_gather
from .peers import Peers
from .transport import ALONE, Transport, connect

__all__ = ["ALONE", "Peers", "Transport", "all_gather", "connect"]
