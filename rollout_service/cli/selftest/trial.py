"""The service that `selftest` tries: its config, its tiny model, and how it is driven."""

import contextlib
import itertools
import json
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from rollout_service.cli.selftest.machine import list_gpus
from rollout_service.client.launch import launch
from rollout_service.client.link import Link
from rollout_service.client.sync import WeightSource
from rollout_service.config.engines.base import EngineConfig
from rollout_service.config.loading import load_config
from rollout_service.config.schema import Config
from rollout_service.engines.server_process import QUOTED_CHARACTERS, QUOTED_LINES
from rollout_service.errors import ConfigError, EngineFailed, shorten
from rollout_service.records import Sample
from rollout_service.server.overview import Overview

MAX_NEW_TOKENS = 24  # enough for a steady mean, and few enough for a large model on a CPU
MIN_GROUPS = 4
# They can go on in many ways. A token that is certain has a log-prob of 0 at any temperature.
_OPENINGS = (
    "Once upon a time, in a small",
    "The most surprising thing about the sea is",
    "Dear Maria, I am writing to tell you",
    "Here are some ideas for the weekend:",
)
_REWARDS = [{"function": "regex", "args": {"pattern": "."}}]
_END = "</s>"
_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 512}
_POLL_SECONDS = 0.1
_RECONNECT_SECONDS = 10
_STDERR = 2


def trial_config(source: str | None, overrides: Sequence[str], scratch: Path) -> Config:
    """Returns a config with the user's model, engine and sampling, and our prompts and reward. Raises `ConfigError`.

    It writes the prompts into `scratch`, and a tiny model if no other is named.
    """
    tiny = scratch / "tiny-model"
    prompts = scratch / "prompts.jsonl"
    defaults = {
        "model": str(tiny),
        "prompts": [str(prompts)],
        "rewards": _REWARDS,
        # Not the defaults, under which log-probs from before the temperature or after top-k would look right.
        "sampling": {"temperature": 0.7, "top_p": 0.95, "top_k": 50},
    }
    given = load_config(source or defaults, overrides)
    _refuse_untestable(given.engine)
    if given.model == str(tiny):
        save_tiny_model(tiny, with_experts=given.routed_experts)
    groups = max(MIN_GROUPS, 2 * given.engine.replicas)  # so that every engine makes some
    _write_prompts(prompts, groups)
    return load_config(
        {
            "model": given.model,
            "engine": _engine_section(given.engine, enable_release=not source),
            "sampling": given.sampling.model_dump(exclude_unset=True)
            | {"max_new_tokens": MAX_NEW_TOKENS, "routed_experts": given.routed_experts},
            "budget": {"stall_seconds": given.budget.stall_seconds},
            "prompts": [{"path": str(prompts), "chat": False}],
            "rewards": _REWARDS,
            # A batch is begun only when the one before it is acknowledged.
            "batch": {"groups": groups, "group_size": 2, "max_staleness": None, "max_queued": 1},
        }
    )


def _refuse_untestable(engine: EngineConfig) -> None:
    if not engine.makes_tokens:
        raise ConfigError(
            "engine.kind: selftest compares the log-probs of tokens, and this kind of engine makes none. "
            "Try it with `run --batches 1`, and a class of your own with rollout_service.testing.check_engine."
        )
    if engine.urls:
        raise ConfigError(
            "engine.urls: selftest would overwrite the weights of these servers. To try a server that it starts "
            "itself, add 'engine.urls=[]' engine.observe_only=false. `verify` checks a running service's log-probs."
        )


def _engine_section(engine: EngineConfig, *, enable_release: bool) -> dict[str, Any]:
    section = engine.model_dump(exclude_unset=True)
    section["max_restarts"] = 0  # a restart would hide a crash
    section["kv_cache_on_update"] = "recompute"  # or log-probs would rightly differ from the new weights'
    flag = engine.release_flag
    if enable_release and flag and flag not in engine.flags and engine.gpus_wanted and list_gpus():
        section["args"] = engine.args | {flag: True}
    return section


def _write_prompts(path: Path, count: int) -> None:
    """Writes one batch of prompts, so that every batch would hit a prefix cache that an update failed to flush."""
    openings = itertools.islice(itertools.cycle(_OPENINGS), count)
    rows = [{"prompt": f"{number}. {opening}"} for number, opening in enumerate(openings, 1)]
    path.write_text("\n".join(map(json.dumps, rows)))


def save_tiny_model(folder: Path, *, with_experts: bool = False) -> None:
    """Saves a random Llama of 7M parameters, or a Qwen3 MoE, with a vocabulary of bytes."""
    tokenizer = _tokenizer()
    # GPU attention kernels take only some head sizes, and 128 is the usual one. All sizes divide among 8 GPUs.
    config = AutoConfig.for_model(
        "qwen3_moe" if with_experts else "llama",
        vocab_size=512,
        hidden_size=512,
        intermediate_size=1024,
        num_hidden_layers=2,
        num_attention_heads=8,
        num_key_value_heads=8,
        head_dim=128,
        max_position_embeddings=2048,
        initializer_range=0.04,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
        **(_EXPERTS if with_experts else {}),
    )
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config)
    model.lm_head.weight.data *= 3  # log-probs about as spread as a trained model's, so that a wrong one stands out
    model.to(torch.bfloat16).save_pretrained(folder)  # those kernels take no float32
    tokenizer.save_pretrained(folder)


def _tokenizer() -> PreTrainedTokenizerFast:
    symbols = [*sorted(pre_tokenizers.ByteLevel.alphabet()), _END]
    backend = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, merges=[]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=_END)


class TrialRun:
    """A service with its run and logs in `folder`, driven as by a trainer. The constructor waits for an engine."""

    def __init__(self, config: Config, folder: Path) -> None:
        folder.mkdir(parents=True)
        with _stderr_to(folder / "service.log"):  # the service inherits it, and would repeat each error there
            kept = {"run_dir": str(folder), "temporary": False}
            self.client = launch(config.model_dump(mode="json", exclude_unset=True) | kept)
        self._link = Link(self.client.url, None, _RECONNECT_SECONDS)
        self._step = 0
        self.version = 0

    def update(self, weights: WeightSource) -> None:
        """Sends the next version."""
        self.client.batch(self._step)  # a version counts the batches trained on
        self.client.update_weights(weights, version=self.version + 1)
        self.version += 1

    def fresh_samples(self) -> list[Sample]:
        """Returns the samples of a batch that is begun now, with every engine on the current version."""
        self.client.batch(self._step)
        self._wait_for_engines()
        self.client.ack(self._step)
        self._step += 1
        samples = self.client.batch(self._step).samples
        self._wait_for_engines()  # the others make up for an engine that dies
        versions = {int(version) for sample in samples for version in sample.versions}
        if versions != {self.version}:
            raise EngineFailed(f"The tokens have the versions {sorted(versions)}, where {self.version} is due.")
        return samples

    def _wait_for_engines(self) -> None:
        """Waits until all engines serve the current version, or raises. The client itself waits for only one."""
        self.client.status()  # which brings the overview up to date
        while True:
            overview = self._link.get("/page/overview", Overview)
            if overview.label == "failed":
                raise EngineFailed(overview.cause)
            assert overview.figures
            engines = overview.figures.engines
            for engine in engines:
                if engine.state in ("dead", "needs_weights"):
                    raise EngineFailed(f"Engine {engine.number} does not serve version {self.version}: {engine.cause}")
            serving = all(engine.state in ("serving", "slow") for engine in engines)
            if serving and overview.figures.version == self.version:
                return
            time.sleep(_POLL_SECONDS)


def end_of_log(folder: Path) -> str:
    """Returns the last lines of the first log with a traceback. The service may know only of a lost connection."""
    for log in sorted(folder.rglob("*.log")):
        text = log.read_text(errors="replace")
        if "Traceback (most recent call last)" in text:
            last_lines = [shorten(line, QUOTED_CHARACTERS) for line in text.splitlines()[-QUOTED_LINES:]]
            return "\n".join([f"{log.name} ends:", *last_lines])
    return ""


@contextlib.contextmanager
def _stderr_to(path: Path) -> Iterator[None]:
    original = os.dup(_STDERR)
    with path.open("w") as file:
        os.dup2(file.fileno(), _STDERR)
    try:
        yield
    finally:
        os.dup2(original, _STDERR)
        os.close(original)
