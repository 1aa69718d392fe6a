from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np


@dataclass
class Row:
    """One configuration of one public metric.

    data(rng, n): update's keyword arguments for n samples, each a tensor or list of n rows, for any n >= 1.
    reference(**inputs): the right value by an independent route, in float64. It gets tensors as NumPy arrays.
    stock: whether TorchMetrics' class of this name, with these arguments, gives the same value on this data.
    spoil(inputs): arguments that update must refuse; by default, the last one loses a row.
    """

    cls: type
    kwargs: dict = field(default_factory=dict)
    data: Callable = None
    reference: Callable = None
    stock: bool = True
    spoil: Callable = None

    def make(self, **more):
        return self.cls(**self.kwargs, **more)

    def inputs(self, n=53, seed=0):
        return self.data(np.random.default_rng(seed), n)

    def __str__(self):
        shown = (f"{k}={v if isinstance(v, (str, int, float, type(None))) else '..'}" for k, v in self.kwargs.items())
        return f"{self.cls.__name__}({','.join(shown)})"
