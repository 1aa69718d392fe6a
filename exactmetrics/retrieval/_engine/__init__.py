"""From stored rows to a result for each query."""
