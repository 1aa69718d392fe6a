"""TorchMetrics' `BootStrapper`, on the bootstrap of `interval`."""

import copy
from typing import Any

import torch
from torch import Tensor
from torch.nn import ModuleList
from torchmetrics import Metric, wrappers

from .._mirror import mirror
from ..core.containers import FOR_STOCK, Wrapper, exact_within, followers_within, innermost_metrics
from ..core.options import whole_number
from ..core.state.state import State
from ..errors import InputError
from ..kernels.dispatch import widest_float
from .exact import Exact


class BootStrapper(Wrapper, wrappers.BootStrapper):
    """The mean, standard deviation and quantiles of a metric over bootstrap replicates, the same on any split.

    One copy of an exact metric keeps what each sample adds, and `compute` resamples that as `interval` does with
    `seed=0`: whole clusters if `cluster=` was given. A replicate on which the metric is undefined is NaN in `"raw"`,
    and is left out of the other results. A subclass of `exactmetrics.Metric` is put in `Exact` first, which keeps its
    inputs. Around a stock metric this is TorchMetrics' wrapper, with random draws.

    Args:
        base_metric: the metric to copy. The copy of an exact one is in `base_metric`.
        num_bootstraps: how many replicates to take.
        mean: return their mean, as `"mean"`.
        std: return their standard deviation, as `"std"`.
        quantile: return this quantile, or a tensor of them, as `"quantile"`; of all numbers together, as TorchMetrics.
        raw: return the replicates, as `"raw"`.
        sampling_strategy: `"poisson"` or `"multinomial"`. Both draw Poisson counts, which need no shared generator.
        **kwargs: those of `torchmetrics.Metric`.

    Examples:
        >>> import exactmetrics as em
        >>> accuracy = BootStrapper(em.BinaryAccuracy(), num_bootstraps=1000)
        >>> accuracy.update([1] * 80 + [0] * 20, [1] * 100)
        >>> {name: round(value.item(), 2) for name, value in accuracy.compute().items()}
        {'mean': 0.8, 'std': 0.04}
    """

    def __init__(
        self,
        base_metric: Metric,
        num_bootstraps: int = 10,
        mean: bool = True,
        std: bool = True,
        quantile: float | Tensor | None = None,
        raw: bool = False,
        sampling_strategy: str = "poisson",
        **kwargs: Any,
    ) -> None:
        if isinstance(base_metric, Metric) and followers_within(base_metric) and not exact_within(base_metric):
            base_metric = Exact(base_metric)
        exact = isinstance(base_metric, Metric) and bool(exact_within(base_metric))
        super().__init__(
            base_metric, 0 if exact else num_bootstraps, mean, std, quantile, raw, sampling_strategy, **kwargs
        )
        if not exact:
            return
        _check_resampled(base_metric)
        if quantile is not None and not ((shares := torch.as_tensor(quantile)).ndim < 2 and _within_0_and_1(shares)):
            raise InputError(f"`quantile` must be a number from 0 to 1, or a 1-D tensor of them, got {quantile!r}.")
        if isinstance(quantile, Tensor):  # torch.quantile needs the dtype of the copies' values
            self.quantile = quantile.to(widest_float(quantile.device))
        del self.metrics
        self.base_metric = copy.deepcopy(base_metric)
        self.num_bootstraps = whole_number(num_bootstraps, "num_bootstraps")
        for metric in exact_within(self):
            metric._set(_keep_samples=True, _handle_name=None)

    def __getattr__(self, name: str) -> Any:
        """Makes TorchMetrics' `metrics`, a copy for each replicate, for a subclass that draws and feeds them itself."""
        if name == "metrics" and name not in self._modules and "base_metric" in self._modules:
            empty = copy.deepcopy(self.base_metric)
            empty.reset()
            self._modules[name] = ModuleList(copy.deepcopy(empty) for _ in range(self.num_bootstraps))
        return super().__getattr__(name)

    def update(self, *args: Any, **kwargs: Any) -> None:
        """Adds a batch, given as to the metric's own `update`."""
        if "base_metric" not in self._modules:
            return super().update(*args, **kwargs)
        return self.base_metric.update(*args, **kwargs)

    @torch.jit.unused
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Accumulates like `update`, and returns the results for this batch alone."""
        if "base_metric" not in self._modules:
            return super().forward(*args, **kwargs)
        with self._one_batch():
            self.update(*args, **kwargs)
            if self._feeds_copies():
                return self._step_value(self.compute())
            held = [(each, {name: getattr(each, name) for name in _SET_ASIDE}) for each in exact_within(self)]
            try:
                for metric, _ in held:
                    metric._set(_state=State(), _cursor=None)
                self.update(*args, **kwargs)
                return self._step_value(self._results(is_batch=True))
            finally:
                for metric, attributes in held:
                    metric._set(**attributes)

    def compute(self) -> dict[str, Tensor]:
        """The results that were asked for, by name. Collective."""
        return super().compute() if self._feeds_copies() else self._results(is_batch=False)

    def reset(self) -> None:
        """Forgets all rows."""
        for metric in innermost_metrics(self):
            metric.reset()
        for metric in self._modules.get("metrics") or ():  # type: ignore[union-attr]
            metric.reset()
        Metric.reset(self)

    def _feeds_copies(self) -> bool:
        if "base_metric" not in self._modules:
            return True
        return "metrics" in self._modules and any(each.update_called for each in exact_within(self.metrics))

    def _results(self, is_batch: bool) -> dict[str, Tensor]:
        from ..analysis.replicates import replicates_of  # `analysis` imports this package

        replicates = replicates_of(self.base_metric, self.num_bootstraps, is_batch)
        results = {name: getattr(replicates, name)() for name in ("mean", "std") if getattr(self, name)}
        if self.quantile is not None:
            results["quantile"] = replicates.quantile(self.quantile)
        return {**results, "raw": replicates.raw()} if self.raw else results

    def _analysed(self) -> Metric | None:
        return None if self._feeds_copies() else self.base_metric


_SET_ASIDE = ("_state", "_cursor", "_update_count")  # while `forward` resamples one batch


def _within_0_and_1(shares: Tensor) -> bool:
    return bool(((shares >= 0) & (shares <= 1)).all())


def _check_resampled(metric: Metric) -> None:
    if len(exact_within(metric)) < len(innermost_metrics(metric)):
        raise InputError(
            f"BootStrapper holds exact metrics or TorchMetrics' own, not both, but it got a mixture. {FOR_STOCK}"
        )
    for each in metric.modules():
        if isinstance(each, (wrappers.MinMaxMetric, wrappers.Running, wrappers.BootStrapper)):
            raise InputError(
                f"BootStrapper cannot resample a {type(each).__name__}, whose value depends on more than the samples. "
                "Give it the metric within."
            )


mirror(globals())
