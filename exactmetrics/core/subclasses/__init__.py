"""Checks on a subclass of a built-in metric that was written for TorchMetrics' class of the same name.

`code.py` finds out which attributes the methods of a class use. With that, `stock_parts.py` refuses the private methods
and states that only the stock class has, and `name_clashes.py` keeps a subclass's attributes apart from our keywords.
`watching.py` wraps the `update` and `compute` of a subclass that accumulates on its own, in plain attributes or in the
metrics of `inner_metrics.py`.
"""
