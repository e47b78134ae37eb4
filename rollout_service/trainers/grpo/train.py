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
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
import transformers
from torch.distributed.checkpoint import state_dict
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save

import rollout_service
from rollout_service import Batch, Client, ConfigError, Evaluation, WeightsNeeded
from rollout_service.config.loading import load_config
from rollout_service.config.run_folder import new_run_name, runs_folder
from rollout_service.records import BatchStats
from rollout_service.trainers.grpo.policy import load_policy
from rollout_service.trainers.grpo.ranks import Ranks, joined_ranks
from rollout_service.weights.format.conversion import save_for_engines

T = TypeVar("T")
MAX_IMPORTANCE_WEIGHT = 2.0
MAX_GRADIENT_NORM = 1.0
FULL_LR = 1e-5
LORA_LR = 3e-4  # an adapter starts at zero, and has few directions to move in


def backward(model: torch.nn.Module, batch: Batch, options: argparse.Namespace, ranks: Ranks) -> float:
    """Adds the gradient of the whole batch's loss, a mean over its tokens, to the model's.

    Returns the mean gap between the trainer's log-probs and the sampled ones.
    """
    tokens = max(batch.loss_tokens, 1)
    gap = 0.0
    for tensors in batch.micro_batches(options.max_tokens, share_prefixes=True, device=ranks.device):
        with torch.autocast(ranks.device.type, torch.bfloat16, enabled=options.dtype == "bfloat16"):
            logprobs = rollout_service.token_logprobs(model, tensors)[tensors["loss_mask"]]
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
        self._checkpoints = folder / "checkpoints"
        self._model = load_policy(options, ranks)
        trained = [weight for weight in self._model.parameters() if weight.requires_grad]
        self._optimizer = torch.optim.AdamW(trained, lr=options.lr, fused=True)
        self._saved = torch.nn.ModuleDict({"model": self._model})  # a checkpoint's names begin with this key
        status = rollouts.status()
        # An agent's group has much in common. Single responses have little, and balance the ranks better one by one.
        self._keep_groups = status.has_agent and status.batch_groups >= ranks.world_size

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
            gap = backward(self._model, batch, options, ranks)
            torch.nn.utils.clip_grad_norm_(self._model.parameters(), MAX_GRADIENT_NORM)
            self._optimizer.step()
            self._optimizer.zero_grad()
            version = step + 1
            if options.output and (version % options.save_every == 0 or version == options.steps):
                self._save_checkpoint(version)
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

    def _state(self) -> dict[str, Any]:
        """The trained weights and the optimizer's state. Loading a checkpoint fills these very tensors."""
        trained = {name: weight.detach() for name, weight in self._saved.named_parameters() if weight.requires_grad}
        return {"model": trained, "optimizer": state_dict.get_optimizer_state_dict(self._saved, self._optimizer)}

    def _save_checkpoint(self, step: int) -> None:
        """Has each rank write its own shards, and then removes older checkpoints."""
        folder = self._checkpoints / str(step)
        save(self._state(), checkpoint_id=folder, no_dist=self._ranks.world_size == 1)
        if self._ranks.is_first:
            for older in set(self._checkpoints.iterdir()) - {folder}:
                shutil.rmtree(older)

    def _save_model(self) -> None:
        output = self._options.output
        folder = output / "model" if output else runs_folder() / f"{new_run_name()}-model"
        save_pretrained(self._model, folder, self._ranks)
        if self._ranks.is_first:
            transformers.AutoTokenizer.from_pretrained(self._options.model).save_pretrained(folder)
        self._ranks.print(f"The trained model is in {folder}.")

    def _resume(self) -> int:
        """Brings the model and the service to the last checkpoint, and returns its step."""
        step = last_checkpoint(self._checkpoints)
        if step:  # the number of ranks may have changed since it was saved
            state = self._state()
            load(state, checkpoint_id=self._checkpoints / str(step), no_dist=self._ranks.world_size == 1)
            state_dict.set_optimizer_state_dict(self._saved, self._optimizer, state["optimizer"])
            self._optimizer.param_groups[0]["lr"] = self._options.lr  # the flag counts, not the checkpoint's
            self._ranks.print(f"Resuming from step {step}.")
        # The first rank's answer, since all must take the same branch.
        next_step = self._ranks.gather(self._rollouts.status().next_step)[0]
        if next_step > step and not self._options.output:
            raise ConfigError(f"The service is at step {next_step}. Give that run's --output, or use a new run_dir.")
        # Always, since the trainer may have died between saving and sending. Step 0 refuses another model.
        self._send(step, rewind=next_step > step)
        return step

    def _fetch(self, step: int) -> Batch:
        share: dict[str, Any] = {"rank": self._ranks.rank, "world_size": self._ranks.world_size}
        return self._retrying(lambda: self._rollouts.batch(step, **share, keep_groups=self._keep_groups), step)

    def _evaluate(self, version: int) -> None:
        result = self._retrying(lambda: self._rollouts.evaluate() if self._ranks.is_first else None, version)
        if result:
            line = f"version {version}: held-out reward {result.mean_reward:.2f}"
            if result.failed or result.skipped or result.episode_errors:
                line += f" ({result.failed} prompts failed, {result.skipped} skipped"
                line += f"; {result.episode_errors} samples with errors)"
            self._ranks.print(line)

    def _retrying(self, call: Callable[[], T], version: int) -> T:
        """Makes a call on every rank. If any hears that restarted engines lack the weights, all send them and retry."""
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
            send(self._model)
            return
        # A new name each time, since the current version's folder must stay as it is.
        folder = self._folder / "weights" / f"{version}-{uuid.uuid4().hex[:8]}"
        save_pretrained(self._model, folder, self._ranks)
        if self._ranks.is_first:
            send(folder)
            for other in folder.parent.iterdir():
                if not other.name.startswith(f"{version}-"):
                    shutil.rmtree(other)
        self._ranks.wait_for_all()


@contextlib.contextmanager
def rollouts_for(options: argparse.Namespace, ranks: Ranks) -> Iterator[Client]:
    """Yields this rank's client. The first rank launches the service, unless one is running, and the others connect."""
    with contextlib.ExitStack() as stack:
        launched = None
        if ranks.is_first and not options.connect:
            launched = stack.enter_context(rollout_service.launch(*options.config, *_settings(options)))
        url = ranks.gather(launched.url if launched else options.connect)[0]
        rollouts = launched or stack.enter_context(rollout_service.connect(url))
        temperature = rollouts.status().temperature or 1  # greedy tokens have the log-probs of 1
        if options.connect and options.temperature and not math.isclose(temperature, options.temperature):
            raise ConfigError(f"Give --temperature {temperature:g}, as the service samples, or leave it out.")
        yield rollouts
        ranks.wait_for_all()  # before the first stops the service


def _settings(options: argparse.Namespace) -> list[str]:
    """The overrides that make the service sample from the trainer's model, as its flags say."""
    settings = [f"model={options.model}"]
    if options.temperature:
        settings.append(f"sampling.temperature={options.temperature}")
    if options.lora_rank:
        settings.append(f"engine.lora.max_rank={options.lora_rank}")
    if options.output and not any(word.startswith("run_dir=") for word in options.config):
        settings.append(f"run_dir={options.output.absolute() / 'rollouts'}")
    return settings


def last_checkpoint(folder: Path) -> int:
    """Returns the step that the newest whole checkpoint starts from, or 0. torch writes `.metadata` last."""
    return max((int(file.parent.name) for file in folder.glob("*/.metadata")), default=0)


def save_pretrained(model: transformers.PreTrainedModel, folder: Path, ranks: Ranks) -> None:
    """Writes the model or its adapter as a Hugging Face folder. Every rank calls this, and the first gathers it."""
    is_lora = hasattr(model, "peft_config")
    options = state_dict.StateDictOptions(full_state_dict=True, cpu_offload=True, ignore_frozen_params=is_lora)
    weights = state_dict.get_model_state_dict(model, options=options)
    if ranks.is_first:
        # Gathering has made copies of tied weights, which transformers would no longer know for one.
        tied = dict(model.named_parameters(remove_duplicate=False)).keys() - dict(model.named_parameters()).keys()
        weights = {name: weight for name, weight in weights.items() if name not in tied}
        if is_lora:
            model.save_pretrained(folder, state_dict=weights, save_embedding_layers=False)  # or PEFT asks the hub
        else:
            save_for_engines(model, weights, folder)
    ranks.wait_for_all()


def plot(stats: dict[int, BatchStats], evaluations: list[Evaluation], path: Path) -> None:
    """Saves a chart of held-out reward, and of training reward before and after filtering. It needs `[plot]`."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    steps = list(stats)
    versions = [evaluation.version for evaluation in evaluations]
    axes.plot(versions, [evaluation.mean_reward for evaluation in evaluations], "o-", label="held-out")
    for each in evaluations:
        if each.failed or each.skipped or each.episode_errors:
            unscored = f"{each.failed} failed\n{each.skipped} skipped\n{each.episode_errors} with errors"
            axes.annotate(unscored, (each.version, each.mean_reward), (0, 6), textcoords="offset points", size=7)
    axes.plot(steps, [stats[step]["reward_before_filter"] for step in steps], label="before filtering")
    axes.plot(steps, [stats[step]["reward_after_filter"] for step in steps], "--", label="after filtering")
    axes.set(xlabel="step", ylabel="mean reward", ylim=(0, 1))
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)
    print(f"The plot is in {path}")


def parse_options(words: Sequence[str] | None = None) -> argparse.Namespace:
    """Parses the command line, and fills in the defaults that depend on other flags."""
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("config", nargs="*", help="a config with one evaluation, then any key=value overrides")
    add("--connect", metavar="URL", help="train on a running service, in place of a config")
    add("--model", help="default: the config's, or with --connect the demo's")
    add("--temperature", type=float, help="default: the service's")
    add("--steps", type=int, default=20)
    add("--evaluate-every", type=int, default=5, help="steps; 0 for never")
    add("--lr", type=float, help=f"default: {FULL_LR:g}, or {LORA_LR:g} with LoRA")
    add("--lora-rank", type=int, default=0, help="train a LoRA adapter of this rank")
    add("--images", action="store_true", help="load the model's vision tower too, which is not trained")
    add("--device", default="cpu", help="with cuda:N, a node's ranks take the GPUs from N on")
    add("--dtype", choices=["float32", "bfloat16"], help="to compute in; default: bfloat16 on CUDA")
    add("--max-tokens", type=int, default=8192, help="in a micro-batch, with each shared prefix once")
    add("--attention", help="transformers' attn_implementation, for a model that shares no prefixes")
    add("--gradient-checkpointing", action="store_true")
    add("--tensors", action="store_true", help="send weights by torch.distributed, not as folders")
    add("--output", type=Path, help="for checkpoints, the model and the service's run_dir; running again resumes")
    add("--save-every", type=int, default=5, help="steps between checkpoints")
    add("--plot", type=Path)
    options = parser.parse_intermixed_args(words)
    if bool(options.config) == bool(options.connect):
        parser.error("give either a config or --connect")
    for name in ("temperature", "max_tokens", "save_every"):
        value = getattr(options, name)
        if value is not None and value <= 0:
            parser.error(f"--{name.replace('_', '-')} must be above 0")
    if options.model is None:
        source, *overrides = options.config or ["demo"]
        options.model = load_config(source, overrides).model
    if options.lr is None:
        options.lr = LORA_LR if options.lora_rank else FULL_LR
    if options.dtype is None:
        options.dtype = "bfloat16" if options.device.startswith("cuda") else "float32"
    return options


def main() -> None:
    options = parse_options()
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
