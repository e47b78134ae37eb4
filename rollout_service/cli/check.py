"""`rollout-service check`: what a run would be given, without starting an engine."""

import asyncio
import itertools
import math
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from rollout_service.cli.check_completions import GivenCompletion, score, score_given, show, started_scorer
from rollout_service.cli.check_episodes import NON_ANSWER, check_episodes
from rollout_service.config.engines.base import EngineConfig
from rollout_service.config.schema import Config
from rollout_service.episodes.messages import prompt_of
from rollout_service.errors import ConfigError, printable, shorten
from rollout_service.model.files import ModelFiles
from rollout_service.model.vocabulary import end_tokens_of
from rollout_service.preflight import Inputs, preflight
from rollout_service.prompts.prompt_set import PromptSet
from rollout_service.prompts.values import accepted_answers
from rollout_service.usercode.process import CallFailed
from rollout_service.wire import decode_row

MEASURED_PROMPTS = 50_000  # the most that are tokenized, evenly spaced, so that a large set does not take long
NAMED_PROMPTS = 5  # of those that will be skipped
SHOWN_PROMPT_CHARACTERS = 4000
SHOWN_ANSWER_CHARACTERS = 200


def check(config: Config, given: list[GivenCompletion] | None = None) -> int:
    """Prints the report, and gives the exit code. Raises `ConfigError` for what a run would refuse.

    The `given` completions are scored in place of those that it would make up.
    """
    with tempfile.TemporaryDirectory() as scratch:
        inputs = preflight(config, Path(scratch))
        _describe_engines(config.engine, inputs.model)
        _describe_teachers(config, inputs)
        model = replace(inputs.model, attached=False)  # no server is asked
        played = config.played_sets
        sets = {name: PromptSet(table, model, config.sampling, played=played) for name, table in inputs.tables.items()}
        for name, prompts in sets.items():
            prompts.first_usable()  # raises if there is none
            _describe(f"Evaluation {name}" if name else "Prompts", prompts)
        if not given:
            _try_each_source(config, model, sets[None])
        elif not model.folder:
            raise ConfigError("Completions cannot be scored for this engine: its rewards need its tensors.")
        else:
            scoring = score_given(config, sets, given, model_folder=model.folder, whole_groups=inputs.whole_groups)
            if failures := asyncio.run(scoring):
                print(f"{failures} of {len(given)} completions could not be scored.")
                return 1
    print("OK")
    return 0


def _try_each_source(config: Config, model: ModelFiles, prompts: PromptSet) -> None:
    for start, end in itertools.pairwise([*prompts.starts, len(prompts)]):  # the rows of each source
        row = prompts.first_usable(range(start, end))
        text = shorten(prompts.text(row), SHOWN_PROMPT_CHARACTERS)
        print(printable(f"Prompt {prompts.name(row)}, as the model sees it:\n{text}"))
        if config.player_of(prompts.table.source_of(row).label):
            check_episodes(config, model, prompts, row)
        if not model.folder:
            print("The rewards were imported, and not tried: they need an engine's tensors.")
        elif any(entry.applies_to(prompts.table.source_of(row).label) for entry in config.rewards):
            asyncio.run(_try_rewards(config, prompts, row, model.folder))


def _describe_engines(engine: EngineConfig, model: ModelFiles) -> None:
    """Prints what the config does not say outright."""
    if engine.gpus or engine.gpus_wanted > 1:
        among = f", from {engine.gpus}" if engine.gpus else ""
        print(f"Engines: {engine.replicas} with {engine.gpus_wanted:g} GPUs each{among}")
    if model.quantization and not engine.observe_only:
        print(f"Weights: quantized ({model.quantization}). Engines take LoRA adapters, and no full weights.")
    if model.folder and not model.packs:
        print("Micro-batches: one sequence in each, since this model is not known to keep packed ones apart.")
    if model.attached and model.context:
        print(f"Context: taken as {model.context} tokens, from the model or engine.args. A run asks the servers.")


def _describe_teachers(config: Config, inputs: Inputs) -> None:
    for teacher in config.teachers:
        found = "has the policy's vocabulary" if teacher.model else "is asked for its vocabulary when a run starts"
        print(f"The teacher {teacher.name} {found}.")
        if (files := inputs.teacher_models.get(teacher.name)) and files.folder and inputs.model.folder:
            theirs = end_tokens_of(files.folder)
            for token, text in end_tokens_of(inputs.model.folder).items():
                if token not in theirs:
                    line = f"The teacher {teacher.name} never ends with {text!r}, as the policy does"
                    print(printable(f"{line}, so it will score that ending low."))


def _describe(title: str, prompts: PromptSet) -> None:
    """Prints a set's size and lengths, and the first rows that will be skipped."""
    rows = range(0, len(prompts), math.ceil(len(prompts) / MEASURED_PROMPTS))
    faults = {}
    lengths = []
    for row in rows:
        if fault := prompts.fault_of(row):
            faults[row] = fault
        else:
            lengths.append(len(prompts.ids(row)))
    too_long = sum(fault.startswith("too long") for fault in faults.values())
    summary = f"{title}: {len(prompts)} rows, {prompts.table.duplicates} duplicates, {too_long} over-long"
    if len(faults) > too_long:
        summary += f", {len(faults) - too_long} unusable"
    if len(rows) < len(prompts):
        summary += f" among the {len(rows)} that were tokenized"
    print(summary)
    if any(lengths):
        print(f"  tokens: median {int(np.median(lengths))}, longest {max(lengths)}")
    for row in list(faults)[:NAMED_PROMPTS]:
        print(printable(f"  will be skipped: {prompts.name(row)}: {faults[row]}"))


async def _try_rewards(config: Config, prompts: PromptSet, row: int, model_folder: str) -> None:
    """Prints the rewards of made-up completions to one prompt."""
    prompt = prompt_of(prompts, row, config)
    answer = decode_row(prompt.row).answer
    completions = _trial_completions(config, prompt.source, answer)
    print(printable(f"Its answer: {shorten(repr(answer), SHOWN_ANSWER_CHARACTERS)}"))
    try:
        async with started_scorer(config) as scorer:
            reward_sums = await score(scorer, prompt, list(map(GivenCompletion, completions.values())), model_folder)
    except CallFailed as error:
        raise ConfigError(f"On the prompt {prompts.name(row)}, {error}") from None
    for label, reward_sum in zip(completions, reward_sums, strict=True):
        show(label, reward_sum)


def _trial_completions(config: Config, source: str, answer: object) -> dict[str, str]:
    """A right completion if the prompt has an answer, and a wrong one, by what the report calls them."""
    completions = {}
    for text in accepted_answers(answer)[:1] if answer is not None else []:
        scored_as_math = any(entry.function == "math" and entry.applies_to(source) for entry in config.rewards)
        already_marked = "#" in text or "$" in text  # by GSM8K's ####, or as LaTeX
        if scored_as_math and not already_marked:
            text = f"\\boxed{{{text}}}"
        completions["its own answer"] = text
    completions["a non-answer"] = NON_ANSWER
    return completions
