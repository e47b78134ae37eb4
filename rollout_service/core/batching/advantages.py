"""Computes a group's advantages from its rewards."""

import math
from collections.abc import Sequence

TOLERANCE = 1e-6  # above float32 rounding, below any difference that a reward means
_EPSILON = 1e-6  # added to the standard deviation that advantages are divided by


def passes(score: float) -> bool:
    """Whether a score counts as a pass, for pass@k and the history's pass rates."""
    return score >= 1 - TOLERANCE


def varies(values: Sequence[float], tolerance: float = TOLERANCE) -> bool:
    """Whether the values differ by more than rounding. The tolerance is relative for values beyond 1."""
    low = float(min(values))
    high = float(max(values))
    return high - low > tolerance * max(1.0, abs(low), abs(high))


def advantages(rewards: Sequence[float], kind: str) -> list[float]:
    """Returns each sample's advantage under the rule `kind`. A lone sample has no baseline, so it keeps its reward."""
    size = len(rewards)
    if kind == "none" or size == 1:
        return list(rewards)
    if not varies(rewards):
        return [0.0] * size
    mean = math.fsum(rewards) / size
    centred = [reward - mean for reward in rewards]
    deviation = math.hypot(*centred) / math.sqrt(size - 1)
    scale = {"mean": 1.0, "leave_one_out": size / (size - 1), "normalized": 1 / (deviation + _EPSILON)}[kind]
    return [value * scale for value in centred]
