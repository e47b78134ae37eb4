"""The adapter for slime and Miles: --rollout-function-path rollout_service.trainers.slime.generate_rollout"""

import argparse
from typing import Any

from rollout_service.records import vision_among
from rollout_service.trainers.slime.framework import trainer_module
from rollout_service.trainers.slime.images import ImageInputs
from rollout_service.trainers.slime.rows import ADVANTAGE_KEY, rows_of
from rollout_service.trainers.slime.session import TrainerSession

__all__ = ["generate_rollout", "sample_advantages"]
_sessions: dict[int, TrainerSession] = {}  # by the id of their `args`, which they keep alive


def generate_rollout(args: argparse.Namespace, rollout_id: int, data_source: object, evaluation: bool = False) -> Any:
    """Returns the batch of step `rollout_id`, or the evaluations' rewards, in the trainer's own types.

    Prompts, rewards and filters come from the service's config, so `data_source` is not used.
    """
    if id(args) not in _sessions:
        _sessions[id(args)] = TrainerSession(args, rollout_id)
    session = _sessions[id(args)]
    outputs = trainer_module("rollout.base_types")
    if evaluation:
        data, counts = session.evaluate()
        return outputs.RolloutFnEvalOutput(data=data, metrics=counts)
    batch = session.batch(rollout_id)
    images = ImageInputs(args, vision_among(batch.groups))
    reward_key = getattr(args, "reward_key", None)
    rows = rows_of(batch, session.layout, images, reward_key=reward_key, teacher_column=session.teacher_column)
    metrics = {f"rollout/service/{name}": value for name, value in batch.metrics.items()}
    return outputs.RolloutFnTrainOutput(samples=rows, metrics=metrics)


def sample_advantages(args: argparse.Namespace, samples: list[Any]) -> tuple[list[float], list[float]]:
    """Returns the rewards and the service's advantages of the trainer's samples, for --custom-reward-post-process-path.

    The service counts each of its samples once in its group, however many sequences it has.
    """
    return [row.get_reward_value(args) for row in samples], [row.metadata[ADVANTAGE_KEY] for row in samples]
