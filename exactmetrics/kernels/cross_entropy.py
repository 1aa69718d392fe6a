"""The cross-entropy of each token in float64, a few tokens at a time."""

import numpy as np
import torch
from torch import Tensor

from . import extension
from .arrays import HALVES, has_array
from .dispatch import can_read, kernel, tuned
from .row_sums import row_sums
from .threads import available_threads, each_on_one_thread

_IN_CACHE = 2**16  # logits that a thread holds in float64
_WORTH_A_THREAD = 2**19  # logits


def _compiled(logits: Tensor, target: Tensor, counted: Tensor) -> Tensor:
    if (
        not has_array(logits)
        or not logits.is_floating_point()
        or logits.stride(2) != 1
        or logits.data_ptr() % logits.itemsize
    ):
        return NotImplemented
    values, is_bfloat = (
        (logits.view(torch.int16) if logits.dtype in HALVES else logits).numpy(),
        logits.dtype is torch.bfloat16,
    )
    vocabulary, tokens = logits.shape[2], np.flatnonzero(counted.numpy())
    tops, sums = np.empty((2, len(tokens)))
    step = max(1, _IN_CACHE // vocabulary)

    def sum_powers(starts: range) -> None:
        memory = torch.empty(min(step, len(tokens)), vocabulary, dtype=torch.float64, device="cpu")
        powers = memory.numpy()
        for start in starts:
            block = slice(start, start + step)
            if (count := len(tokens) - start) < len(powers):
                memory, powers = memory[:count], powers[:count]
            extension.functions.shift_logits(powers, tops[block], values, tokens[block], is_bfloat)
            memory.exp_()
            extension.functions.fold_rows(powers)
            sums[block] = powers[:, 0]

    starts = range(0, len(tokens), step)
    if (threads := min(available_threads(), len(tokens) * vocabulary // _WORTH_A_THREAD)) > 1:
        share = -(-len(starts) // threads)
        each_on_one_thread(sum_powers, [starts[first : first + share] for first in range(0, len(starts), share)])
    else:
        sum_powers(starts)
    chosen = logits.gather(2, (target * counted)[..., None]).double().numpy().take(tokens)
    loss = np.zeros(target.shape)
    loss.put(tokens, (torch.from_numpy(sums).log() - (torch.from_numpy(chosen) - torch.from_numpy(tops))).numpy())
    return torch.from_numpy(loss)


@kernel(compiled=_compiled)
def token_losses(logits: Tensor, target: Tensor, counted: Tensor) -> Tensor:
    """-log softmax at the target, for the counted tokens at least. A token's loss depends only on its own logits.

    The logits have shape (B, T, V), and the other two (B, T).
    """
    length, vocabulary = logits.shape[1:]
    loss = torch.zeros(target.numel(), dtype=torch.float64, device=logits.device)
    labels = (target * counted).reshape(-1, 1)
    tokens = counted.reshape(-1).nonzero()[:, 0] if can_read(counted) else torch.arange(len(loss), device=logits.device)
    at_once = tuned(logits.device, host=2**18, accelerator=2**24)  # logits that are held in float64
    for block in tokens.split(max(1, at_once // vocabulary)):
        rows = logits[block // length, block % length]  # a reshape would copy all of logits[:, :-1]
        top = rows.amax(1, keepdim=True)
        shifted = rows.double().sub_(top.double())
        chosen = shifted.gather(1, labels[block])[:, 0]
        loss.index_copy_(0, block, row_sums(shifted.exp_()).contiguous().log() - chosen)
    return loss.view(target.shape)
