"""Cuts attention over a tree of tokens into blocks, each a run of queries with the keys that they may see."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rollout_service.records import Array


class TokenRun(NamedTuple):
    """Consecutive tokens, and the ancestors of the first. Any other ancestor of theirs is in the run itself."""

    start: int
    stop: int
    ancestors: Array


class TokenTree:
    """A row of tokens in depth-first order. A token's parent is the last before it whose depth is one less."""

    def __init__(self, depths: Tensor) -> None:
        self.depths: Array = depths.cpu().numpy()
        # A branch is a chain of tokens, each the child of the one before.
        self.branch_starts: list[int] = [0, *(np.flatnonzero(np.diff(self.depths) != 1) + 1).tolist()]

    def runs(self, starts: list[int], window: int | None) -> Iterator[TokenRun]:
        """Cuts the row at these tokens. Ancestors that a sliding window hides from a whole run are left out."""
        depths = self.depths
        path = np.zeros(depths.max() + 1, np.int64)  # the latest token at each depth
        for start, stop in zip(starts, [*starts[1:], len(depths)], strict=True):
            nearest = int(depths[start:stop].min())
            first = max(nearest - window + 1, 0) if window else 0
            yield TokenRun(start, stop, path[first : depths[start]].copy())
            np.maximum.at(path, depths[start:stop], np.arange(start, stop))

    def hidden_from(self, run: TokenRun, window: int | None) -> Array:
        """Returns which keys each token of a run may not see. Leading keys that all of them see are left out."""
        tokens = np.arange(run.start, run.stop)[:, None]
        depths = self.depths[tokens]
        keys = np.concatenate([run.ancestors, tokens[:, 0]])
        if not window:
            keys = keys[self.depths[keys] >= depths.min()]
        key_depths = self.depths[keys]
        # A key's descendants end at the first later token that is no deeper than it is.
        hidden: Array = (tokens < keys) | np.logical_or.accumulate((tokens > keys) & (depths <= key_depths))
        return hidden | (key_depths <= depths - window) if window else hidden


def keys_of(runs: list[TokenRun], device: torch.device) -> Tensor | slice:
    """Returns the keys of these runs, one run after another. They are a slice if none needs to be copied."""
    keys = np.concatenate([part for run in runs for part in (run.ancestors, np.arange(run.start, run.stop))])
    if (np.diff(keys) == 1).all():
        return slice(int(keys[0]), int(keys[-1]) + 1)
    return torch.from_numpy(keys).to(device)
