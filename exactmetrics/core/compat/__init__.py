"""The glue to TorchMetrics, and the only use of its private parts."""
