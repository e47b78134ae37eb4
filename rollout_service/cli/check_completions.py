"""`rollout-service check`, on the rewards: scores completions as a worker would."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Mapping
from pathlib import Path

import msgspec
import numpy as np
from msgspec import Struct

from rollout_service.config.prompts import PromptsConfig
from rollout_service.config.schema import Config
from rollout_service.episodes.messages import Prompt, prompt_of
from rollout_service.errors import ConfigError, encodable, printable, shorten
from rollout_service.model.reasoning import left_open
from rollout_service.model.tokenizer import load_tokenizer
from rollout_service.prompts.filled import prefix_in
from rollout_service.prompts.prompt_set import PromptSet
from rollout_service.records import FinishReason
from rollout_service.rewards.calls import RewardSample
from rollout_service.rewards.scorer import RewardSum, Scorer
from rollout_service.usercode.process import CallFailed

SHOWN_CHARACTERS = 60  # of a completion


class GivenCompletion(Struct, forbid_unknown_fields=True):
    """A line of the file that `--completions` names."""

    completion: str
    prompt_id: str | None = None  # by default, the first prompt that can be used
    finish_reason: FinishReason = "stop"


def given_completions(texts: list[str], file: Path | None, prompt_id: str | None) -> list[GivenCompletion]:
    """From the command line's options. `prompt_id` is for those that name no prompt. Raises `ConfigError`."""
    given = [GivenCompletion(encodable(text)) for text in texts]
    if file:
        given += _read(file.expanduser())
    if prompt_id and not given:
        raise ConfigError("--prompt-id names the prompt of a completion, so it needs --completion or --completions.")
    for each in given:
        each.prompt_id = each.prompt_id or prompt_id
    return given


@contextlib.asynccontextmanager
async def started_scorer(config: Config) -> AsyncIterator[Scorer]:
    with contextlib.closing(Scorer(config)) as scorer:
        await scorer.start()
        yield scorer


async def score(
    scorer: Scorer, prompt: Prompt, given: list[GivenCompletion], model_folder: str, opened: str = ""
) -> list[RewardSum]:
    """As one group. `opened` is the mark of any reasoning that the prompt has begun. Raises `CallFailed`."""
    tokenizer = load_tokenizer(model_folder)
    samples = [
        RewardSample(
            completion=each.completion,
            finish_reason=each.finish_reason,
            prompt_ids=prompt.ids,
            response_ids=np.array(tokenizer.encode(each.completion, add_special_tokens=False), np.int32),
            tagged=opened + each.completion if opened else None,
        )
        for each in given
    ]
    reward_sums = [RewardSum() for _ in samples]
    await scorer.score(prompt.reward_call(samples), reward_sums)
    return reward_sums


def show(what: str, reward_sum: RewardSum) -> None:
    print(printable(f"Reward for {what}: {reward_sum.reward:g} {reward_sum.scores}"))
    for name, note in reward_sum.notes.items():
        print(printable(f"  {name}: {note}"))


async def score_given(
    config: Config,
    sets: Mapping[str | None, PromptSet],
    given: list[GivenCompletion],
    *,
    model_folder: str,
    whole_groups: bool,
) -> int:
    """Prints what each completion scores, or why it cannot be scored. Gives the number that cannot."""
    by_prompt: dict[tuple[PromptSet, int], list[GivenCompletion]] = {}
    for each in given:
        by_prompt.setdefault(_find(each.prompt_id, sets, config), []).append(each)
    failures = 0
    async with started_scorer(config) as scorer:
        scorings = []
        for (prompts, row), group in by_prompt.items():
            prompt = prompt_of(prompts, row, config)
            if opened := _reasoning_opened_by(prompt, prompts.table.source_of(row), model_folder):
                print(f"The prompt {prompts.name(row)} opens {opened}, so only what follows its end is the reply.")
            for together in [group] if whole_groups else [[each] for each in group]:
                scoring = asyncio.create_task(score(scorer, prompt, together, model_folder, opened))
                scorings.append((prompts.name(row), together, scoring))
        for name, together, scoring in scorings:
            titles = [f"{shorten(each.completion, SHOWN_CHARACTERS)!r} on {name}" for each in together]
            try:
                for title, reward_sum in zip(titles, await scoring, strict=True):
                    show(title, reward_sum)
            except CallFailed as error:
                failures += len(together)
                print(printable(f"Failed for {', '.join(titles)}: {error}"))
    return failures


def _reasoning_opened_by(prompt: Prompt, source: PromptsConfig, model_folder: str) -> str:
    decode = functools.partial(load_tokenizer(model_folder).decode, prompt.ids.tolist())
    prefix = prefix_in(prompt.row, source.assistant_prefix) or ""
    return left_open(str(decode()), plain=str(decode(skip_special_tokens=True)), assistant_prefix=prefix)


def _read(file: Path) -> list[GivenCompletion]:
    try:
        lines = file.read_bytes().removeprefix(b"\xef\xbb\xbf").splitlines()
    except OSError as error:
        raise ConfigError(f"--completions: cannot read {file}: {error.strerror}.") from None
    given = []
    for number, line in enumerate(lines, 1):
        try:
            if line.strip():
                given.append(msgspec.json.decode(line, type=GivenCompletion))
        except ValueError as error:
            example = '{"prompt_id": "train:17", "completion": "..."}'
            raise ConfigError(f"{file}, line {number}: {error}. A line is like {example}.") from None
    if not given:
        raise ConfigError(f"{file}: has no completions.")
    return given


def _find(prompt_id: str | None, sets: Mapping[str | None, PromptSet], config: Config) -> tuple[PromptSet, int]:
    for prompts in sets.values():
        row = prompts.table.row_named(prompt_id) if prompt_id else prompts.first_usable()
        if row is None:
            continue
        if fault := prompts.fault_of(row):
            raise ConfigError(f"The prompt {prompt_id} cannot be used: {fault}.")
        if not any(entry.applies_to(prompts.table.source_of(row).label) for entry in config.rewards):
            raise ConfigError(f"None of the `rewards` applies to the prompt {prompts.name(row)}.")
        return prompts, row
    firsts = [prompts.name(start) for prompts in sets.values() for start in prompts.starts]
    raise ConfigError(f"There is no prompt {prompt_id!r}. The sets begin with {', '.join(firsts)}.")
