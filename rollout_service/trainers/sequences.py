"""For trainers that have one row of tokens for each sample."""

from rollout_service import Batch, ConfigError


def refuse_several_sequences(batch: Batch, trainer: str) -> None:
    """Training on only the last would drop the other turns without a word."""
    for group in batch.groups:
        if (most := max(len(sample.sequences) for sample in group.samples)) > 1:
            raise ConfigError(
                f"A sample of the prompt {group.prompt_id} has {most} sequences, and {trainer} takes one for each "
                "sample. Have the agent only add to its history, or train on batch.micro_batches()."
            )
