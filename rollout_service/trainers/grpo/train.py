"""GRPO in plain torch, on the public client alone: python -m rollout_service.trainers.grpo demo --plot reward.png

Under torchrun it shards the model with FSDP2. Every rank runs the same code, on its own share of each batch.
"""

import argparse
import contextlib
import math
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import torch
import transformers

import rollout_service
from rollout_service import Batch, Client, ConfigError, WeightsNeeded
from rollout_service.config.run_folder import new_run_name, runs_folder
from rollout_service.records import BatchStats
from rollout_service.trainers.grpo import saving
from rollout_service.trainers.grpo.loading import load_policy
from rollout_service.trainers.grpo.options import parse_options
from rollout_service.trainers.grpo.plot import plot
from rollout_service.trainers.grpo.policy import TokenPolicy
from rollout_service.trainers.grpo.ranks import Ranks, joined_ranks

T = TypeVar("T")
MAX_IMPORTANCE_WEIGHT = 2.0
MAX_GRADIENT_NORM = 1.0


def backward(policy: TokenPolicy, batch: Batch, max_tokens: int, ranks: Ranks) -> float:
    """Adds the gradient of the whole batch's loss, a mean over its tokens, to the model's.

    Returns the mean gap between the trainer's log-probs and the sampled ones.
    """
    tokens = max(batch.loss_tokens, 1)
    gap = 0.0
    for tensors in batch.micro_batches(max_tokens, device=ranks.device):
        logprobs = policy(tensors)
        log_ratio = logprobs.detach() - tensors["logprobs"][tensors["loss_mask"]]
        # Stale tokens came from older weights. Weighing each by how much likelier it has become corrects for that.
        importance = log_ratio.exp().clamp(max=MAX_IMPORTANCE_WEIGHT)
        loss = -(importance * tensors["advantages"][tensors["loss_mask"]] * logprobs).sum() / tokens
        # FSDP averages the ranks' gradients, and it is their sum that is wanted.
        (loss * ranks.world_size).backward()
        gap += log_ratio.abs().sum().item() / tokens
    return sum(ranks.gather(gap))


class ReferenceTrainer:
    """One rank's side of the training loop."""

    def __init__(self, rollouts: Client, options: argparse.Namespace, ranks: Ranks, *, folder: Path) -> None:
        self._rollouts = rollouts
        self._options = options
        self._ranks = ranks
        self._folder = folder
        self._policy = load_policy(options, ranks)
        trained = [weight for weight in self._policy.parameters() if weight.requires_grad]
        self._optimizer = torch.optim.AdamW(trained, lr=options.lr, fused=True)

    def train(self) -> dict[int, BatchStats]:
        """Takes a batch, makes one optimizer step and sends the weights, for each step that is left."""
        options = self._options
        ranks = self._ranks
        start = self._resume()
        stats = {}
        for step in range(start, options.steps):
            if options.evaluate_every and step % options.evaluate_every == 0:
                self._evaluate(step)
            batch = self._fetch(step)
            gap = backward(self._policy, batch, options.max_tokens, ranks)
            torch.nn.utils.clip_grad_norm_(self._policy.parameters(), MAX_GRADIENT_NORM)
            self._optimizer.step()
            self._optimizer.zero_grad()
            version = step + 1
            if options.output and (version % options.save_every == 0 or version == options.steps):
                saving.save_checkpoint(self._policy, self._optimizer, self._folder / "checkpoints", version, ranks)
            began = time.monotonic()
            self._send(version)
            stats[step] = batch.stats
            ranks.print(
                f"step {step}: reward {batch.stats['reward_before_filter']:.2f} before filtering, "
                f"{batch.stats['acceptance_rate']:.0%} of groups accepted, log-prob gap {gap:.4f}, "
                f"update {time.monotonic() - began:.2f} s"
            )
        if options.evaluate_every:
            self._evaluate(max(start, options.steps))
        self._save_model()
        return stats

    def _save_model(self) -> None:
        output = self._options.output
        folder = output / "model" if output else runs_folder() / f"{new_run_name()}-model"
        saving.save_pretrained(self._policy, folder, self._ranks)
        if self._ranks.is_first:
            transformers.AutoTokenizer.from_pretrained(self._options.model).save_pretrained(folder)
        self._ranks.print(f"The trained model is in {folder}.")

    def _resume(self) -> int:
        """Brings the model and the service to the last checkpoint, and returns its step."""
        checkpoints = self._folder / "checkpoints"
        step = saving.last_checkpoint(checkpoints)
        if step:
            saving.load_checkpoint(self._policy, self._optimizer, checkpoints, step, self._ranks)
            self._optimizer.param_groups[0]["lr"] = self._options.lr  # the flag counts, not the checkpoint's
            self._ranks.print(f"Resuming from step {step}.")
        # The first rank's answer, since all must take the same branch.
        next_step = self._ranks.gather(self._rollouts.status().next_step)[0]
        if next_step > step and not self._options.output:
            raise ConfigError(f"The service is at step {next_step}. Give that run's --output, or use a new run_dir.")
        if next_step > step:
            self._send(step, rewind=True)
        else:  # the trainer may have died between saving and sending. At step 0, another model is refused
            self._send(step)
        return step

    def _fetch(self, step: int) -> Batch:
        ranks = self._ranks
        return self._mending(lambda: self._rollouts.batch(step, rank=ranks.rank, world_size=ranks.world_size), step)

    def _evaluate(self, version: int) -> None:
        result = self._mending(lambda: self._rollouts.evaluate() if self._ranks.is_first else None, version)
        if result:
            line = f"version {version}: held-out reward {result.mean_reward:.2f}"
            if result.failed or result.skipped or result.episode_errors:
                line += f" ({result.failed} prompts failed, {result.skipped} skipped"
                line += f"; {result.episode_errors} samples with errors)"
            self._ranks.print(line)

    def _mending(self, call: Callable[[], T], version: int) -> T:
        """Engines that restart have lost any tensors. If one rank hears of that, all must help to send them again."""
        while True:
            results = []
            with contextlib.suppress(WeightsNeeded):
                results.append(call())
            if all(self._ranks.gather(bool(results))):
                return results[0]
            self._ranks.print(f"The engines have lost version {version}, so it is sent again.")
            self._send(version)

    def _send(self, version: int, *, rewind: bool = False) -> None:
        def send(weights: torch.nn.Module | Path) -> None:
            if rewind:
                self._rollouts.rewind(version, weights)
            else:
                self._rollouts.update_weights(weights, version)

        if self._options.tensors:
            send(self._policy.model)
            return
        # A new name each time, since the current version's folder must stay as it is.
        folder = self._folder / "weights" / f"{version}-{uuid.uuid4().hex[:8]}"
        saving.save_pretrained(self._policy, folder, self._ranks)
        if self._ranks.is_first:
            send(folder)
            for other in folder.parent.iterdir():
                if not other.name.startswith(f"{version}-"):
                    shutil.rmtree(other)
        self._ranks.wait_for_all()


@contextlib.contextmanager
def rollouts_for(options: argparse.Namespace, ranks: Ranks) -> Iterator[Client]:
    """The first rank launches the service, unless one is running. The others connect to it."""
    with contextlib.ExitStack() as stack:
        launched = None
        if ranks.is_first and not options.connect:
            launched = stack.enter_context(rollout_service.launch(*options.config, *_settings(options)))
        url = ranks.gather(launched.url if launched else options.connect)[0]
        rollouts = launched or stack.enter_context(rollout_service.connect(url))
        temperature = rollouts.status().temperature or 1  # greedy tokens have the log-probs of 1
        if options.connect and options.temperature and not math.isclose(temperature, options.temperature):
            raise ConfigError(f"Give --temperature {temperature:g}, as the service samples, or log-probs would differ.")
        options.temperature = temperature  # the prompt sets may have their own
        yield rollouts
        ranks.wait_for_all()  # before the first stops the service


def _settings(options: argparse.Namespace) -> list[str]:
    """The service must sample from the model, and at the temperature, that the loss assumes."""
    settings = [f"model={options.model}"]
    if options.temperature:
        settings.append(f"sampling.temperature={options.temperature}")
    if options.lora_rank:
        settings.append(f"engine.lora.max_rank={options.lora_rank}")
    if options.output and not any(word.startswith("run_dir=") for word in options.config):
        settings.append(f"run_dir={options.output.absolute() / 'rollouts'}")
    return settings


def main() -> None:
    options = parse_options(__doc__)
    transformers.logging.disable_progress_bar()
    if options.device == "cpu":
        torch.set_num_threads(max(torch.get_num_threads() // 2, 1))  # the engine has the other half
    with (
        tempfile.TemporaryDirectory() as scratch,
        joined_ranks(options.device) as ranks,
        rollouts_for(options, ranks) as rollouts,
    ):
        trainer = ReferenceTrainer(rollouts, options, ranks, folder=options.output or Path(scratch))
        stats = trainer.train()
        if options.plot and ranks.is_first:
            plot(stats, rollouts.status().evaluations, options.plot)
