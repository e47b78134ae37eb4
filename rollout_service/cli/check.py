"""`rollout-service check`: what a run would be given, without starting an engine."""

import asyncio
import tempfile
from pathlib import Path

import numpy as np

from rollout_service.cli.terminal import printable
from rollout_service.config.schema import Config
from rollout_service.errors import ConfigError, shorten
from rollout_service.preflight import Inputs, preflight
from rollout_service.prompts.prompt_set import PromptSet
from rollout_service.prompts.tokenizer import load_tokenizer
from rollout_service.rewards.jobs import RewardCall
from rollout_service.rewards.sandbox import CallFailed
from rollout_service.rewards.scorer import Scorer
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
    row = prompts.first_usable()
    print(printable(f"Prompt {prompts.name(row)}, as the model sees it:\n{shorten(prompts.text(row), 4000)}"))
    asyncio.run(_try_rewards(config, prompts, row, inputs.model.folder))
    print("OK")


def _describe(title: str, prompts: PromptSet) -> None:
    rows = range(0, len(prompts), -(-len(prompts) // MEASURED_PROMPTS))
    faults, lengths = {}, []
    for row in rows:
        if fault := prompts.fault_of(row):
            faults[row] = fault
        else:
            lengths.append(len(prompts.ids(row)))
    too_long = sum(fault.startswith("too long") for fault in faults.values())
    among = f" among the {len(rows)} that were tokenized" if len(rows) < len(prompts) else ""
    unusable = f", {len(faults) - too_long} unusable" if len(faults) > too_long else ""
    print(f"{title}: {len(prompts)} rows, {prompts.table.duplicates} duplicates, {too_long} over-long{unusable}{among}")
    if lengths:
        print(f"  tokens: median {int(np.median(lengths))}, longest {max(lengths)}")
    for row in list(faults)[:NAMED_PROMPTS]:
        print(printable(f"  will be skipped: {prompts.name(row)}: {faults[row]}"))


async def _try_rewards(config: Config, prompts: PromptSet, row: int, model_folder: str) -> None:
    encoded, scorer = prompts.table.row(row), Scorer(config)
    answer = decode_row(encoded).answer
    right = answer[0] if isinstance(answer, list) and answer else answer
    trials = {"a non-answer": "I do not know."}
    if right is not None:
        boxed = any(entry.function == "math" for entry in config.rewards) and not {"#", "$"} & set(str(right))
        trials = {"its own answer": f"\\boxed{{{right}}}" if boxed else str(right), **trials}
    print(printable(f"Its answer: {shorten(repr(answer), 200)}"))
    try:
        await scorer.start()
        for label, completion in trials.items():
            ids = np.array(load_tokenizer(model_folder).encode(completion, add_special_tokens=False), np.int32)
            reward, scores = await scorer.score(RewardCall(completion, encoded, ids, "stop"))
            print(printable(f"Reward for {label}: {reward:g} {scores}"))
    except CallFailed as error:
        raise ConfigError(f"On the prompt {prompts.name(row)}, {error}") from None
    finally:
        scorer.close()
