"""The subclass of TRL's trainer: it fetches batches, gives TRL's loss their log-probs, and sends the weights."""

import os
import shutil
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import datasets
import torch
import transformers
import trl
from accelerate.utils import broadcast_object_list, is_peft_model  # type: ignore[import-untyped]

from rollout_service import Batch, Client, ConfigError, RolloutError, WeightsRefused
from rollout_service.records import vision_among
from rollout_service.trainers.trl.fit import check_fit, has_its_own_advantage
from rollout_service.trainers.trl.forward import ForwardPass, TokenScores
from rollout_service.trainers.trl.rows import Row, rollout_of, rows_of, samples_in

T = TypeVar("T")
_LOGGED_STATS = ("reward_before_filter", "acceptance_rate", "max_staleness")
_ROWS = "service_rows"  # our key among TRL's inputs, which TRL shuffles and splits along with its own


class GRPOTrainer(trl.GRPOTrainer):  # type: ignore[misc]
    """TRL's trainer on the service's prompts, sampling and rewards. It takes no `train_dataset` or `reward_funcs`."""

    def __init__(
        self, model: "str | transformers.PreTrainedModel", rollouts: Client, args: trl.GRPOConfig, **options: object
    ) -> None:
        status = rollouts.status()
        check_fit(args, status, options)
        self._rollouts = rollouts
        self._may_be_stale = status.max_staleness != 0
        self._weights_folder = Path(args.output_dir, "rollout-weights").absolute()
        self._next_batch: int | None = None  # None until `train` has fetched one
        self._batch: Batch  # the last one
        self._rows: list[Row] = []  # this process's share of it
        self._scores: TokenScores | None = None  # of the micro-batch whose loss TRL is computing

        # TRL logs a reward function under its name.
        def service(**_: object) -> list[float]:
            return [sample.reward for sample in samples_in(self._rows)]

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
        if status.images:
            self._require_a_vision_tower()
        if self.accelerator.num_processes > 1 and not self.is_fsdp_enabled and not self.is_deepspeed_enabled:
            self._let_ddp_skip_the_vision_tower()

    def train(self, *args: object, **options: object) -> Any:
        """Trains as TRL does, and then sends the last weights too."""
        self._next_batch = None
        result = super().train(*args, **options)
        if self._next_batch is not None:
            self._send_weights(self._next_batch, first=False)
        return result

    def _vision_tower(self) -> list[torch.nn.Parameter]:
        return [weight for name, weight in self.model.named_parameters() if "visual" in name.split(".")]

    def _require_a_vision_tower(self) -> None:
        if not self._vision_tower():  # such a model may ignore the pixels silently
            raise ConfigError("Batches may have images, and the model has no vision tower. Give TRL the model's name.")

    def _let_ddp_skip_the_vision_tower(self) -> None:
        """Has DDP allow for a batch without images, which leaves the tower without gradients."""
        if not any(weight.requires_grad for weight in self._vision_tower()):
            return
        is_reentrant = (self.args.gradient_checkpointing_kwargs or {}).get("use_reentrant")
        if self.args.ddp_find_unused_parameters is False or is_reentrant:
            raise ConfigError(
                "Leave out ddp_find_unused_parameters=False and use_reentrant=True, or freeze the vision tower. "
                "DDP would fail at the first batch that has no image."
            )
        self.accelerator.ddp_handler.find_unused_parameters = True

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
        self._batch = batch = self._rollouts.batch(step)
        if vision_among(batch.groups):  # rows that were added to the live run may be the first with images
            self._require_a_vision_tower()
        # A process's samples are consecutive, since TRL finds a group by position.
        size = args.generation_batch_size // args.world_size
        self._rows = rows_of(batch, args.generation_batch_size)[args.process_index * size :][:size]
        for name in _LOGGED_STATS:
            self._metrics["train"][f"service/{name}"].append(dict(batch.stats)[name])
        return rollout_of(samples_in(self._rows))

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
        output[_ROWS] = self._rows
        samples = samples_in(self._rows)
        if not has_its_own_advantage(self.args):
            output["advantages"] = output["advantages"].new_tensor([sample.advantage for sample in samples])
            # These push TRL's own out of the log.
            self._logs["advantages"].extend(self.accelerator.gather(output["advantages"]).tolist())
        if self.args.mask_truncated_completions:
            output["tool_mask"][[sample.finish_reason == "length" for sample in samples]] = 0
            output["num_items_in_batch"] = self.accelerator.gather(_loss_mask(output).sum()).sum()
        truncated = [sample.finish_reason == "length" for sample in self._batch.samples]
        self._metrics["train"]["completions/clipped_ratio"][-1] = sum(truncated) / len(truncated)
        if self._may_be_stale:
            # TRL would take stale tokens for on-policy ones. With this, its clipped ratio corrects for them.
            output["old_per_token_logps"] = output["sampling_per_token_logps"]
        return output

    def _compute_loss(self, model: torch.nn.Module, inputs: dict[str, Any]) -> torch.Tensor:
        forward = self._forward_pass(inputs[_ROWS], inputs["completion_ids"].shape[1])
        with self.accelerator.autocast():
            self._scores = forward.run(model, entropies=True, aux_loss=self.aux_loss_enabled)
        level = self.args.importance_sampling_level
        if any(sample.turn_advantages for sample in self._batch.samples):
            inputs = inputs | {"advantages": forward.advantages}
            if level == "sequence":
                # TRL's one ratio for a row would spread the gradient evenly, and so average the turns' advantages.
                inputs["old_per_token_logps"] = _with_the_rows_ratio(self._scores.logprobs.detach(), inputs)
                self.importance_sampling_level = "token"
        try:
            return cast(torch.Tensor, super()._compute_loss(model, inputs))
        finally:
            self.importance_sampling_level = level
            self._scores = None

    def _get_per_token_logps_and_entropies(
        self, model: torch.nn.Module, _ids: torch.Tensor, _mask: torch.Tensor, width: int, **_: object
    ) -> TokenScores:
        """Scores the sequences behind the rows. Outside the loss, TRL asks for the old or the reference log-probs."""
        if self._scores is not None:
            return self._scores
        size = self.args.per_device_train_batch_size
        parts = (self._rows[start : start + size] for start in range(0, len(self._rows), size))
        with self.accelerator.autocast():
            return TokenScores(torch.cat([self._forward_pass(part, width).run(model).logprobs for part in parts]))

    def _forward_pass(self, rows: list[Row], width: int) -> ForwardPass:
        return ForwardPass(
            batch=self._batch,
            rows=rows,
            width=width,
            distributed=self.accelerator.num_processes > 1,
            device=self.accelerator.device,
            multiple=self.pad_to_multiple_of or 1,
        )


def _loss_mask(inputs: dict[str, torch.Tensor]) -> torch.Tensor:
    return inputs["completion_mask"] * inputs["tool_mask"]


def _with_the_rows_ratio(logprobs: torch.Tensor, inputs: dict[str, torch.Tensor]) -> torch.Tensor:
    """Returns old log-probs under which each token has its row's ratio and its own gradient, as in GSPO-token."""
    mask = _loss_mask(inputs)
    log_ratios = (logprobs - inputs.get("old_per_token_logps", logprobs)) * mask
    return logprobs - log_ratios.sum(1, keepdim=True) / mask.sum(1, keepdim=True).clamp(min=1)
