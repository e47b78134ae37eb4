"""TRL's `GRPOTrainer`, training on a service's batches and sending its weights back. It needs the extra `[trl]`."""

import math
import os
import shutil
from pathlib import Path
from typing import Any

import datasets
import trl

from rollout_service import Client, ConfigError, PromptsExhausted, Status

__all__ = ["GRPOTrainer"]


class GRPOTrainer(trl.GRPOTrainer):  # type: ignore[misc]
    """Prompts, sampling and rewards are the service's, so it takes no `train_dataset` and no `reward_funcs`."""

    def __init__(self, model: Any, rollouts: Client, args: trl.GRPOConfig, **options: Any) -> None:
        status = rollouts.status()
        _check_fit(args, status, options)
        self._rollouts = rollouts
        self._corrects = status.max_staleness != 0
        self._weights = Path(args.output_dir, "rollout-weights").absolute()
        self._next_batch: int | None = None
        self._rewards: list[float] = []

        def service(**_: object) -> list[float]:
            return self._rewards

        os.environ.setdefault("TRL_EXPERIMENTAL_SILENCE", "1")
        placeholders = datasets.Dataset.from_dict({"prompt": [""] * status.batch_groups})
        super().__init__(model, service, args, placeholders, rollout_func=lambda *_: self._fetch(), **options)

    def train(self, *args: Any, **options: Any) -> Any:
        self._next_batch = None
        result = super().train(*args, **options)
        if self._next_batch is not None:
            self._send_weights(self._next_batch, first=False)
        return result

    def _fetch(self) -> dict[str, Any]:
        """TRL finds a group by position, so each process takes a run of consecutive samples."""
        args = self.args
        first = self._next_batch is None
        if self._next_batch is None:  # a resumed run goes on from the generation batch that it was in
            passes = self.state.global_step * args.gradient_accumulation_steps
            self._next_batch = passes // (args.steps_per_generation * args.num_iterations)
        step = self._next_batch
        self._next_batch = self._next_batch + 1
        self._send_weights(step, first)
        batch = self._rollouts.batch(step)
        share = args.generation_batch_size // args.world_size
        if len(batch.samples) < args.generation_batch_size:
            raise PromptsExhausted(f"Batch {step} is the run's last, and too short for TRL. Raise `epochs`.")
        samples = batch.samples[args.process_index * share :][:share]
        self._rewards = [sample.reward for sample in samples]
        for name in ("reward_before_filter", "acceptance_rate", "max_staleness"):
            self._metrics["train"][f"service/{name}"].append(dict(batch.stats)[name])
        return {
            "prompt_ids": [sample.prompt_ids.tolist() for sample in samples],
            "completion_ids": [sample.response_ids.tolist() for sample in samples],
            "logprobs": [sample.logprobs.tolist() for sample in samples],
            "env_mask": [sample.loss_mask.astype(int).tolist() for sample in samples],
        }

    def _send_weights(self, version: int, first: bool) -> None:
        ahead = first and self._rollouts.status().next_step > version
        self.accelerator.wait_for_everyone()
        if not version and not ahead:
            return
        folder = self._weights / f"{version}{'-resumed' * first}"
        self.save_model(str(folder), _internal_call=True)
        if self.accelerator.is_main_process:
            if ahead:
                self._rollouts.rewind(version, folder)
            else:
                self._rollouts.update_weights(folder, version)
            for older in set(self._weights.iterdir()) - {folder}:
                shutil.rmtree(older)
        self.accelerator.wait_for_everyone()

    def _generate_and_score_completions(self, inputs: Any) -> Any:
        output = super()._generate_and_score_completions(inputs)
        if self._corrects:  # TRL would take stale tokens for on-policy ones. Its clipped ratio now corrects for them.
            output["old_per_token_logps"] = output["sampling_per_token_logps"]
        return output


def _check_fit(args: trl.GRPOConfig, status: Status, options: dict[str, Any]) -> None:
    groups = status.batch_groups
    size = status.group_size
    problems = []
    if args.num_generations != size:
        problems.append(f"Set num_generations={size}, or the service's batch.group_size={args.num_generations}.")
    if args.generation_batch_size != groups * size:
        each = math.gcd(share := groups * size // args.world_size, args.per_device_train_batch_size)
        fits = f"per_device_train_batch_size={each}, gradient_accumulation_steps={share // each}"
        fits = f"a number of processes that divides {groups * size}" if groups * size % args.world_size else fits
        problems.append(
            f"TRL generates {args.generation_batch_size} samples at a time, and the service {groups} groups of {size}. "
            f"Use {fits}, or the service's batch.groups={args.generation_batch_size // args.num_generations}."
        )
    if not math.isclose(args.temperature, status.temperature):
        problems.append(f"Set temperature={status.temperature:g}, as the service samples, or log-probs would differ.")
    if args.max_steps < 1:
        problems.append("Set max_steps, since TRL has no dataset to count.")
    if args.use_vllm or args.eval_strategy != "no" or options.keys() & {"peft_config", "reward_funcs", "train_dataset"}:
        problems.append("Leave out use_vllm, eval_strategy, peft_config, reward_funcs and train_dataset.")
    if problems:
        raise ConfigError("\n".join(["This GRPOConfig does not fit the service.", *problems]))
