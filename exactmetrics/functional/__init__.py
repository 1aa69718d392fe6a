"""The functions of `torchmetrics.functional`: ours where the metric's class is native, else TorchMetrics' own."""

from .._mirror import mirror

mirror(globals())
