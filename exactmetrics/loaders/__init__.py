"""Finds out which sample each row of a loader is: by tracking the loader, or by having the dataset yield ids.

| File | Job |
|---|---|
| `tracking`, `indexed` | the public `track` and `Indexed` |
| `paths`, `overlap` | which metrics follow a loop, and what happens if two loops have the same one |
| `watch`, `recording`, `stand_in` | note the indices that a loader takes from its sampler |
| `stack`, `samplers`, `layout` | which of those are padding, for the samplers whose rules we know |
| `listing`, `listed_layout` | the same for any other sampler |
| `plan`, `blocks`, `presharded` | the samples of each batch, as a `Cursor` needs them |
| `collating`, `fields`, `randomness` | test whether a collate function keeps the order of the rows |
| `datasets`, `internals` | read any dataset; reach into the private parts of other libraries |
"""

from .indexed import Indexed
from .tracking import track

__all__ = ["Indexed", "track"]
