"""A set's own `rewards` join the run's, so that all other code knows only one list, and `sets`."""

from collections.abc import Sequence

from rollout_service.config.functions import RewardConfig
from rollout_service.config.prompts import PromptsConfig


def merged_rewards(shared: list[RewardConfig], sources: Sequence[PromptsConfig]) -> list[RewardConfig]:
    """A shared reward that names no sets is left to those that have none of their own. Raises `ValueError`."""
    own: dict[str, list[RewardConfig]] = {}
    for source in sources:
        if own.setdefault(source.label, source.rewards) != source.rewards:
            raise ValueError(f"Two sets are called {source.label!r}, but have other rewards: give each a `name`")
    others = [label for label, rewards in own.items() if not rewards]
    merged = [entry.model_copy(update={"sets": entry.sets or others}) for entry in shared if entry.sets or others]
    for label, rewards in own.items():
        merged += [entry.model_copy(update={"sets": [label]}) for entry in rewards]
    return merged
