"""Refuses batches that a trainer cannot take whole, if it has one row of text tokens a sample and one temperature."""

from rollout_service import Batch, ConfigError
from rollout_service.records import TEMPERATURES


def refuse_unfit(batch: Batch, trainer: str) -> None:
    """Raises `ConfigError` for what the trainer would silently drop or get wrong: turns, pixels or temperatures."""
    for group in batch.groups:
        if (most := max(len(sample.sequences) for sample in group.samples)) > 1:
            raise ConfigError(
                f"A sample of the prompt {group.prompt_id} has {most} sequences, and {trainer} takes one for each "
                "sample. Have the agent only add to its history, or train on batch.micro_batches()."
            )
        if any(sample.images for sample in group.samples):
            raise ConfigError(
                f"A sample of the prompt {group.prompt_id} has images, which {trainer} is not given. "
                "Train on batch.micro_batches()."
            )
        if any(sample.turn_advantages for sample in group.samples):
            raise ConfigError(
                f"advantage: your function gave a sample of the prompt {group.prompt_id} a value for each turn, and "
                f"{trainer} computes one for each sample itself. Remove `advantage`, or train on batch.micro_batches()."
            )
    if TEMPERATURES in batch.samples[0].sequences[0].per_token:
        raise ConfigError(
            f"The prompt sets differ in their temperature, and {trainer} has one for all. Give them the same, "
            "or train on batch.micro_batches(), which has each token's."
        )
