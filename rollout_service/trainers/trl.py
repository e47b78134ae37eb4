"""TRL's `GRPOTrainer`, training on a service's batches and sending its weights back. It needs the extra `[trl]`."""

import math
import os
import shutil
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import datasets
import numpy as np
import torch
import transformers
import trl
from accelerate.utils import broadcast_object_list, is_peft_model  # type: ignore[import-untyped]

from rollout_service import Batch, Client, ConfigError, PromptsExhausted, RolloutError, Sample, Status, WeightsRefused
from rollout_service.core.batching.advantages import advantages
from rollout_service.trainers.sequences import refuse_unfit

__all__ = ["GRPOTrainer"]
T = TypeVar("T")
_LOGGED_STATS = ("reward_before_filter", "acceptance_rate", "max_staleness")
_REFUSED_OPTIONS = {"reward_funcs", "train_dataset"}


class GRPOTrainer(trl.GRPOTrainer):  # type: ignore[misc]
    """TRL's trainer on the service's prompts, sampling and rewards. It takes no `train_dataset` or `reward_funcs`."""

    def __init__(
        self, model: "str | transformers.PreTrainedModel", rollouts: Client, args: trl.GRPOConfig, **options: object
    ) -> None:
        status = rollouts.status()
        _check_fit(args, status, options)
        self._rollouts = rollouts
        self._may_be_stale = status.max_staleness != 0
        self._weights_folder = Path(args.output_dir, "rollout-weights").absolute()
        self._next_batch: int | None = None  # None until `train` has fetched one
        self._samples: list[Sample] = []  # of the last batch

        # TRL logs a reward function under its name.
        def service(**_: object) -> list[float]:
            return [sample.reward for sample in self._share()]

        os.environ.setdefault("TRL_EXPERIMENTAL_SILENCE", "1")
        # TRL draws a batch of prompts before each rollout, and `_fetch` ignores them.
        placeholders = datasets.Dataset.from_dict({"prompt": [""] * status.batch_groups})
        super().__init__(
            model=model,
            reward_funcs=service,
            args=args,
            train_dataset=placeholders,
            rollout_func=lambda *_: self._fetch(),
            **options,
        )
        # TRL would take every sample for truncated that ends without EOS, as at a stop string. We mask them instead.
        self.mask_truncated_completions = False

    def train(self, *args: object, **options: object) -> Any:
        """Trains as TRL does, and then sends the last weights too."""
        self._next_batch = None
        result = super().train(*args, **options)
        if self._next_batch is not None:
            self._send_weights(self._next_batch, first=False)
        return result

    def _fetch(self) -> dict[str, object]:
        """Sends the weights, and returns this process's share of the next batch."""
        args = self.args
        first = self._next_batch is None
        if self._next_batch is None:  # a resumed run goes on from the generation batch that it was in
            passes = self.state.global_step * args.gradient_accumulation_steps
            self._next_batch = passes // (args.steps_per_generation * args.num_iterations)
        step = self._next_batch
        self._next_batch += 1
        self._send_weights(step, first=first)
        batch = self._rollouts.batch(step)
        refuse_unfit(batch, "TRL")
        _refuse_two_advantages(batch, args)
        if len(batch.samples) < args.generation_batch_size:
            raise PromptsExhausted(f"Batch {step} is the run's last, and too short for TRL. Raise `epochs`.")
        self._samples = batch.samples
        samples = self._share()
        for name in _LOGGED_STATS:
            self._metrics["train"][f"service/{name}"].append(dict(batch.stats)[name])
        return {
            "prompt_ids": [sample.prompt_ids.tolist() for sample in samples],
            "completion_ids": [sample.response_ids.tolist() for sample in samples],
            "logprobs": [sample.logprobs.tolist() for sample in samples],
            "env_mask": [sample.loss_mask.astype(int).tolist() for sample in samples],
        }

    def _share(self) -> list[Sample]:
        """Returns this process's samples. They are consecutive, since TRL finds a group by position."""
        size = self.args.generation_batch_size // self.args.world_size
        return self._samples[self.args.process_index * size :][:size]

    def _send_weights(self, version: int, *, first: bool) -> None:
        """Sends the model as `version`. Every process calls this.

        `first` marks the start of `train`, where the service is rewound if it has other weights.
        """
        rewind = False
        if first:
            status = self._on_main_process(self._rollouts.status)
            # A checkpoint may be from the middle of a generation batch, and so differ from its version's weights.
            rewind = status.next_step > version or status.version >= max(version, 1)
        # A new name each time, since the current version's folder must stay as it is.
        folder = self._weights_folder / f"{version}-{uuid.uuid4().hex[:8]}"
        weights: Path | torch.nn.Module = folder
        if is_peft_model(self.model) and not self.is_fsdp_enabled and not self.is_deepspeed_enabled:
            weights = self.model  # whose frozen base the service can compare with the engines'
        elif self.is_fsdp_enabled:  # where `save_model` writes nothing, unless checkpoints are whole too
            self._save(str(folder), state_dict=self.accelerator.get_state_dict(self.model))
        else:
            self.save_model(str(folder), _internal_call=True)

        def send() -> bool:
            rewound = rewind or not self._try_update(weights, version, may_differ=first and version == 0)
            if rewound:
                self._rollouts.rewind(version, weights)
            for other in self._weights_folder.glob("*"):
                if not other.name.startswith(f"{version}-"):
                    shutil.rmtree(other)
            return rewound

        if self._on_main_process(send) and not self.accelerator.is_main_process:
            self._rollouts._lineage = None  # noqa: SLF001 - or an earlier `train` would leave it superseded

    def _try_update(self, weights: Path | torch.nn.Module, version: int, *, may_differ: bool) -> bool:
        """Sends the weights. With `may_differ` a refusal gives False, as when the engines started on another model."""
        try:
            self._rollouts.update_weights(weights, version)
        except WeightsRefused:
            if may_differ:
                return False
            raise
        return True

    def _on_main_process(self, call: Callable[[], T]) -> T:
        """Runs `call` on the main process, and gives every process its result or its error."""
        outcome: list[T | RolloutError | None] = [None]
        if self.accelerator.is_main_process:
            try:
                outcome = [call()]
            except RolloutError as error:
                outcome = [error]
        [result] = broadcast_object_list(outcome)
        if isinstance(result, RolloutError):
            raise result
        return cast(T, result)

    def _generate_and_score_completions(self, inputs: list[dict[str, object]]) -> dict[str, object]:
        output: dict[str, Any] = super()._generate_and_score_completions(inputs)
        if not _has_its_own_advantage(self.args):
            output["advantages"] = output["advantages"].new_tensor([sample.advantage for sample in self._share()])
            self._logs["advantages"].extend(sample.advantage for sample in self._samples)  # which pushes TRL's out
        if self.args.mask_truncated_completions:
            output["tool_mask"][[sample.finish_reason == "length" for sample in self._share()]] = 0
            trained = (output["completion_mask"] * output["tool_mask"]).sum()
            output["num_items_in_batch"] = self.accelerator.gather(trained).sum()
        truncated = [sample.finish_reason == "length" for sample in self._samples]
        self._metrics["train"]["completions/clipped_ratio"][-1] = sum(truncated) / len(truncated)
        if self._may_be_stale:
            # TRL would take stale tokens for on-policy ones. With this, its clipped ratio corrects for them.
            output["old_per_token_logps"] = output["sampling_per_token_logps"]
        return output


def _has_its_own_advantage(args: trl.GRPOConfig) -> bool:
    """Whether the `GRPOConfig` asks for other advantages than TRL's default, which is the service's too."""
    return (args.scale_rewards, args.multi_objective_aggregation) != ("group", "sum_then_normalize")


def _refuse_two_advantages(batch: Batch, args: trl.GRPOConfig) -> None:
    """Refuses a batch whose `advantage` TRL would replace with another rule that the user has also asked for."""
    if not _has_its_own_advantage(args):
        return
    only_centres = (args.scale_rewards, args.multi_objective_aggregation) == ("none", "sum_then_normalize")
    rewards = [[sample.reward for sample in group.samples] for group in batch.groups]
    given = [[sample.advantage for sample in group.samples] for group in batch.groups]
    rules = ["normalized", "mean"] if only_centres else ["normalized"]
    if not any(np.allclose(given, [advantages(each, rule) for each in rewards], atol=1e-4) for rule in rules):
        raise ConfigError(
            "The service's `advantage` and TRL's scale_rewards or multi_objective_aggregation both choose the "
            "advantages, and they differ. Leave one of them at its default."
        )


def _check_fit(args: trl.GRPOConfig, status: Status, options: dict[str, object]) -> None:
    """Raises one `ConfigError` that names every setting to change."""
    groups = status.batch_groups
    size = status.group_size
    problems = []
    if args.num_generations != size:
        problems.append(f"Set num_generations={size}, or the service's batch.group_size={args.num_generations}.")
    if args.generation_batch_size != groups * size:
        fits = _fitting_sizes(args, groups * size)
        problems.append(
            f"TRL generates {args.generation_batch_size} samples at a time, and the service {groups} groups of {size}. "
            f"Use {fits}, or the service's batch.groups={args.generation_batch_size // args.num_generations}."
        )
    if not math.isclose(args.temperature, status.temperature):
        problems.append(f"Set temperature={status.temperature:g}, as the service samples, or log-probs would differ.")
    length = status.max_new_tokens
    if args.loss_type == "dr_grpo" and args.max_completion_length != length:
        problems.append(
            f"Set max_completion_length={length}, the service's sampling.max_new_tokens: dr_grpo divides by it."
        )
    if args.max_steps < 1:
        problems.append("Set max_steps, since TRL has no dataset to count.")
    if args.use_vllm or args.eval_strategy != "no" or options.keys() & _REFUSED_OPTIONS:
        problems.append("Leave out use_vllm, eval_strategy, reward_funcs and train_dataset.")
    if problems:
        raise ConfigError("\n".join(["This GRPOConfig does not fit the service.", *problems]))


def _fitting_sizes(args: trl.GRPOConfig, samples: int) -> str:
    """Names the settings under which TRL would generate this many samples at a time."""
    if samples % args.world_size:
        return f"a number of processes that divides {samples}"
    share = samples // args.world_size
    per_device = math.gcd(share, args.per_device_train_batch_size)
    return f"per_device_train_batch_size={per_device}, gradient_accumulation_steps={share // per_device}"
