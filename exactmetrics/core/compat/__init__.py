"""Adapts exact metrics to TorchMetrics, partly through its private API."""
