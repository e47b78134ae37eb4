"""TRL's `GRPOTrainer`, training on a service's batches and sending its weights back. It needs the extra `[trl]`."""

from rollout_service.trainers.trl.trainer import GRPOTrainer

__all__ = ["GRPOTrainer"]
