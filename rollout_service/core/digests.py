"""Comparing digests of weights. `weights/format/digests.py` makes them.

A digest is empty if it is unknown. Otherwise it has one part, and after a colon a finer one if the weights allow it.
"""

NO_CHANGE = "no change"  # that of a LoRA adapter that adds nothing, as a new one does


def differ(one: str, other: str) -> bool:
    """Whether these are known to be of different weights."""
    if not one or not other:
        return False
    return any(mine != theirs for mine, theirs in zip(one.split(":"), other.split(":"), strict=False))
