"""`rollout-service check`: what a run would be given, without starting an engine."""

import asyncio
import itertools
import tempfile
from pathlib import Path

import numpy as np

from rollout_service.config.schema import Config
from rollout_service.errors import ConfigError, printable, shorten
from rollout_service.model.tokenizer import load_tokenizer
from rollout_service.preflight import Inputs, preflight
from rollout_service.prompts.prompt_set import PromptSet
from rollout_service.rewards.calls import RewardCall, RewardSample
from rollout_service.rewards.scorer import RewardSum, Scorer
from rollout_service.usercode.process import CallFailed
from rollout_service.wire import decode_row

MEASURED_PROMPTS = 50_000
NAMED_PROMPTS = 5


def check(config: Config) -> int:
    with tempfile.TemporaryDirectory() as scratch:
        _report(config, preflight(config, Path(scratch)))
    return 0


def _report(config: Config, inputs: Inputs) -> None:
    sets = {name: PromptSet(table, inputs.model, config.sampling) for name, table in inputs.tables.items()}
    for name, prompts in sets.items():
        prompts.first_usable()
        _describe(f"Evaluation {name}" if name else "Prompts", prompts)
    prompts = sets[None]
    for rows in itertools.starmap(range, itertools.pairwise([*prompts.starts, len(prompts)])):
        row = prompts.first_usable(rows)
        print(printable(f"Prompt {prompts.name(row)}, as the model sees it:\n{shorten(prompts.text(row), 4000)}"))
        if not inputs.model.folder:
            print("The rewards were imported, and not tried: they need an engine's tensors.")
        elif any(entry.applies_to(prompts.table.source_of(row).label) for entry in config.rewards):
            asyncio.run(_try_rewards(config, prompts, row, inputs.model.folder))
    print("OK")


def _describe(title: str, prompts: PromptSet) -> None:
    rows = range(0, len(prompts), -(-len(prompts) // MEASURED_PROMPTS))
    faults = {}
    lengths = []
    for row in rows:
        if fault := prompts.fault_of(row):
            faults[row] = fault
        else:
            lengths.append(len(prompts.ids(row)))
    too_long = sum(fault.startswith("too long") for fault in faults.values())
    among = f" among the {len(rows)} that were tokenized" if len(rows) < len(prompts) else ""
    unusable = f", {len(faults) - too_long} unusable" if len(faults) > too_long else ""
    print(f"{title}: {len(prompts)} rows, {prompts.table.duplicates} duplicates, {too_long} over-long{unusable}{among}")
    if any(lengths):
        print(f"  tokens: median {int(np.median(lengths))}, longest {max(lengths)}")
    for row in list(faults)[:NAMED_PROMPTS]:
        print(printable(f"  will be skipped: {prompts.name(row)}: {faults[row]}"))


async def _try_rewards(config: Config, prompts: PromptSet, row: int, model_folder: str) -> None:
    encoded = prompts.table.row(row)
    source = prompts.table.source_of(row).label
    scorer = Scorer(config)
    answer = decode_row(encoded).answer
    right = answer[0] if isinstance(answer, list) and answer else answer
    trials = {"a non-answer": "I do not know."}
    if right is not None:
        boxed = any(entry.function == "math" and entry.applies_to(source) for entry in config.rewards)
        boxed = boxed and not {"#", "$"} & set(str(right))
        trials = {"its own answer": f"\\boxed{{{right}}}" if boxed else str(right), **trials}
    print(printable(f"Its answer: {shorten(repr(answer), 200)}"))
    try:
        await scorer.start()
        tokenizer = load_tokenizer(model_folder)
        reward_sums = [RewardSum() for _ in trials]
        ids = [np.array(tokenizer.encode(text, add_special_tokens=False), np.int32) for text in trials.values()]
        attempts = [
            RewardSample(text, "stop", 0, prompts.ids(row), each)
            for text, each in zip(trials.values(), ids, strict=True)
        ]
        await scorer.score(RewardCall(encoded, source, attempts), reward_sums)
        for label, reward_sum in zip(trials, reward_sums, strict=True):
            print(printable(f"Reward for {label}: {reward_sum.reward:g} {reward_sum.scores}"))
    except CallFailed as error:
        raise ConfigError(f"On the prompt {prompts.name(row)}, {error}") from None
    finally:
        scorer.close()
