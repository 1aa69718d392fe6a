"""`Collect`, which gathers a model's outputs from all ranks, in dataset order."""

from typing import Any

import torch
from torch import Tensor

from ..core import Data, ExactMetric, RowKeywords
from ..core.inputs import as_owner, as_sample_ids, as_tensor
from ..core.rows import pop_row_keywords
from ..core.state.annotations import ANNOTATIONS
from ..core.state.columns import Column, moved
from ..errors import InputError
from ._shared.arguments import Arguments, as_facts, key, kinds_in, nested, path_of, plain_copy, spelt


class Collect(ExactMetric):
    """Every rank's outputs, in id order and without the padding, on every rank.

    `update(name=column, ...)` takes tensors, arrays, lists and dicts of them, with a row per sample. `compute`
    returns a dict with the same names, sorted, and is empty if no sample came. Tensors keep their dtype; where
    their rows differ in shape they come back as a list of rows. A list of numbers becomes a tensor, and any other
    list stays a list. Copies of a sample must agree in a column named `target` or `labels`. On MPS, which has no
    float64, such columns stay on the CPU.

    Args:
        **kwargs: the keywords of every `ExactMetric`.

    Examples:
        >>> outputs = Collect()
        >>> outputs.update(index=[1, 0], file=["b.png", "a.png"], digit=torch.tensor([7, 3]))
        >>> outputs.compute()
        {'digit': tensor([3, 7]), 'file': ['a.png', 'b.png']}
    """

    def update(self, *args: Any, **columns: Any) -> None:
        """Adds a batch of named columns. It also takes `index=`, `part=` and `owner=`; any other name is a column."""
        if args:
            raise InputError("Collect takes its columns by name, as in update(scores=..., file=..., index=...).")
        rows = pop_row_keywords(columns, but=ANNOTATIONS)
        if rows.get("owner") is not None and not self._names_samples(rows):
            columns["owner"] = rows.pop("owner")
        call = Arguments.of(columns)
        for path, value in call.settings.items():
            raise InputError(f"`{spelt(path)}` must have a row per sample, got {value!r}. Repeat it for each row.")
        chunk = call.chunk()
        facts = as_facts(dict.fromkeys(chunk, "present"))
        self.accumulate(chunk, target=call.target(), facts=facts, **rows)

    def _names_samples(self, rows: RowKeywords) -> bool:
        """Whether `owner=` is the row keyword, and not a column that happens to have its name."""
        index, owner = rows.get("index"), rows["owner"]
        try:
            samples = self._tracked_samples() if index is None else len(as_sample_ids(index, owner, None))
            positions = as_owner(owner, samples)
        except InputError:
            return False
        if samples is None or len(positions) != samples:
            return samples is not None
        # With one entry for each sample it could be either. Earlier updates decide; else only a reordering is taken.
        if self._state.mode is not None:
            return key(("owner",)) not in kinds_in(self._state.facts)
        return len(set(positions.tolist())) == samples

    def finish(self, data: Data) -> dict[str, Any]:
        device = "cpu" if self.compute_on_cpu else self.device
        whole = data.ordered(*kinds_in(data.facts))
        return nested({path_of(name): _handed_over(column, name, device) for name, column in whole.items()})

    def plot(self, val: Any = None, ax: Any = None) -> Any:
        """Always raises, since the outputs are not a value to draw."""
        raise InputError("Collect returns outputs, not a value to draw. Plot the columns that compute() gives.")

    def _deliver(self, value: Any) -> Any:
        return value

    def undefined_value(self) -> dict[str, Any]:
        return {}

    def lists_samples(self) -> bool:
        return True


def _handed_over(column: Column, name: str, device: torch.device | str) -> Column:
    """Only the whole column can tell whether it is a list of numbers: a later row may be None."""
    if isinstance(column, list) and not all(map(_is_number, column)):
        return moved(plain_copy(column, name), device)  # its items are still the state's own
    return moved(column if isinstance(column, Tensor) else as_tensor(column, name), device)


def _is_number(item: Any) -> bool:
    if isinstance(item, int):
        return -(2**63) <= item < 2**63
    return isinstance(item, float) or (isinstance(item, Tensor) and not item.ndim)
