"""`rollout-service check`, which tries a run's prompts, episodes and rewards without starting an engine."""

import asyncio
import contextlib
import functools
import itertools
import math
import tempfile
import textwrap
from collections.abc import AsyncIterator, Mapping
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
from msgspec import Struct

from rollout_service.config.engines.base import EngineConfig
from rollout_service.config.prompts import PromptsConfig
from rollout_service.config.schema import Config
from rollout_service.core.messages import Generate
from rollout_service.engines.responses import Request, Response
from rollout_service.episodes.messages import GenerateRequest, Prompt, prompt_of
from rollout_service.episodes.play import Episodes
from rollout_service.episodes.player import VERIFY, AgentFailed, EnvironmentFailed
from rollout_service.errors import ConfigError, encodable, printable, shorten
from rollout_service.images.vision import BadImage
from rollout_service.model.dialogue import Dialogue
from rollout_service.model.files import NO_LIMIT, ModelFiles
from rollout_service.model.reasoning import left_open
from rollout_service.model.rehearsal import Difference, rehearse
from rollout_service.model.tokenizer import end_tokens_of, is_chat, load_tokenizer
from rollout_service.preflight import Inputs, preflight
from rollout_service.prompts.fields import prefix_in
from rollout_service.prompts.prompt_set import PromptSet
from rollout_service.prompts.values import accepted_answers
from rollout_service.records import FinishReason
from rollout_service.rewards.calls import RewardSample
from rollout_service.rewards.scorer import RewardSum, Scorer
from rollout_service.usercode.process import CallFailed
from rollout_service.wire import decode_row

MEASURED_PROMPTS = 50_000  # the most that are tokenized, evenly spaced, so that a large set does not take long
NAMED_PROMPTS = 5  # of those that will be skipped
SHOWN_PROMPT_CHARACTERS = 4000
SHOWN_ANSWER_CHARACTERS = 200
SHOWN_COMPLETION_CHARACTERS = 60
NON_ANSWER = "I do not know."
TURNS = 2
SHOWN_DIFFERENCES = 4
SHOWN_DIFFERENCE_CHARACTERS = 80
SHOWN_TRACE_CHARACTERS = 1000
CLOSE_SECONDS = 10


class GivenCompletion(Struct, forbid_unknown_fields=True):
    """A line of the file that `--completions` names."""

    completion: str
    prompt_id: str | None = None  # by default, the first prompt that can be used
    finish_reason: FinishReason = "stop"


def check(config: Config, given: list[GivenCompletion] | None = None) -> int:
    """Prints the report, and returns the exit code. Raises `ConfigError` for what a run would refuse.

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
            scoring = _score_given(config, sets, given, model_folder=model.folder, whole_groups=inputs.whole_groups)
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
            _try_episode(config, model, prompts, row)
        if not model.folder:
            print("The rewards were imported, and not tried: they need an engine's tensors.")
        elif any(entry.applies_to(prompts.table.source_of(row).label) for entry in config.rewards):
            asyncio.run(_try_rewards(config, prompts, row, model.folder))


def _describe_engines(engine: EngineConfig, model: ModelFiles) -> None:
    """Prints what follows from the engine's and the model's settings, where the config does not say it outright."""
    if engine.gpus or engine.gpus_wanted > 1:
        among = f", from {engine.gpus}" if engine.gpus else ""
        print(f"Engines: {engine.replicas} with {engine.gpus_wanted:g} GPUs each{among}")
    if model.quantization and not engine.observe_only:
        print(f"Weights: quantized ({model.quantization}). Engines take LoRA adapters, and no full weights.")
    if model.folder and not model.packs:
        unless = " without share_prefixes" if model.shares else ""
        print(f"Micro-batches: one sequence in each{unless}, since this model is not known to keep packed ones apart.")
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
        async with _started_scorer(config) as scorer:
            reward_sums = await _score(scorer, prompt, list(map(GivenCompletion, completions.values())), model_folder)
    except CallFailed as error:
        raise ConfigError(f"On the prompt {prompts.name(row)}, {error}") from None
    for label, reward_sum in zip(completions, reward_sums, strict=True):
        _show(label, reward_sum)


def _trial_completions(config: Config, source: str, answer: object) -> dict[str, str]:
    """Makes up a wrong completion, and a right one if there is an answer, keyed by their titles in the report."""
    completions = {}
    for text in accepted_answers(answer)[:1] if answer is not None else []:
        scored_as_math = any(entry.function == "math" and entry.applies_to(source) for entry in config.rewards)
        already_marked = "#" in text or "$" in text  # by GSM8K's ####, or as LaTeX
        if scored_as_math and not already_marked:
            text = f"\\boxed{{{text}}}"
        completions["its own answer"] = text
    completions["a non-answer"] = NON_ANSWER
    return completions


def given_completions(texts: list[str], file: Path | None, prompt_id: str | None) -> list[GivenCompletion]:
    """Collects the completions from the command line. `prompt_id` is their default prompt. Raises `ConfigError`."""
    given = [GivenCompletion(encodable(text)) for text in texts]
    if file:
        given += _read(file.expanduser())
    if prompt_id and not given:
        raise ConfigError("--prompt-id names the prompt of a completion, so it needs --completion or --completions.")
    for each in given:
        each.prompt_id = each.prompt_id or prompt_id
    return given


@contextlib.asynccontextmanager
async def _started_scorer(config: Config) -> AsyncIterator[Scorer]:
    with contextlib.closing(Scorer(config)) as scorer:
        await scorer.start()
        yield scorer


async def _score(
    scorer: Scorer, prompt: Prompt, given: list[GivenCompletion], model_folder: str, opened: str = ""
) -> list[RewardSum]:
    """Scores completions as one group. `opened` marks any reasoning that the prompt has begun. Raises `CallFailed`."""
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


def _show(what: str, reward_sum: RewardSum) -> None:
    print(printable(f"Reward for {what}: {reward_sum.reward:g} {reward_sum.scores}"))
    for name, note in reward_sum.notes.items():
        print(printable(f"  {name}: {note}"))


async def _score_given(
    config: Config,
    sets: Mapping[str | None, PromptSet],
    given: list[GivenCompletion],
    *,
    model_folder: str,
    whole_groups: bool,
) -> int:
    """Prints what each completion scores, or why it cannot be scored. Returns the number that cannot."""
    by_prompt: dict[tuple[PromptSet, int], list[GivenCompletion]] = {}
    for each in given:
        by_prompt.setdefault(_find(each.prompt_id, sets, config), []).append(each)
    failures = 0
    async with _started_scorer(config) as scorer:
        scorings = []
        for (prompts, row), group in by_prompt.items():
            prompt = prompt_of(prompts, row, config)
            if opened := _reasoning_opened_by(prompt, prompts.table.source_of(row), model_folder):
                print(f"The prompt {prompts.name(row)} opens {opened}, so only what follows its end is the reply.")
            for together in [group] if whole_groups else [[each] for each in group]:
                scoring = asyncio.create_task(_score(scorer, prompt, together, model_folder, opened))
                scorings.append((prompts.name(row), together, scoring))
        for name, together, scoring in scorings:
            titles = [f"{shorten(each.completion, SHOWN_COMPLETION_CHARACTERS)!r} on {name}" for each in together]
            try:
                for title, reward_sum in zip(titles, await scoring, strict=True):
                    _show(title, reward_sum)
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


def _try_episode(config: Config, model: ModelFiles, prompts: PromptSet, row: int) -> None:
    """Tries a set's chat template and one short episode, and prints the results. Raises `ConfigError` if that fails."""
    dialogue = Dialogue(config, model)
    source = prompts.table.source_of(row)
    if is_chat(dialogue.template(source).tokenizer, source):
        _describe_template(dialogue, source)
    prompt = prompt_of(prompts, row, config)
    episodes = Episodes(_with_few_turns(config), dialogue, agent_log=None, address="127.0.0.1")
    episodes.on_refusal = lambda error: print(printable(f"A request was refused with {error.status}: {error}"))
    episodes.context = model.context or NO_LIMIT
    tokenizer = dialogue.template(source).tokenizer
    ending = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    try:
        asyncio.run(_play(episodes, prompt, tokenizer.encode(NON_ANSWER, add_special_tokens=False) + ending))
    except (AgentFailed, BadImage, EnvironmentFailed) as error:
        raise ConfigError(
            f"On the prompt {prompts.name(row)}, with a model that says {NON_ANSWER!r}, {error}"
        ) from None


def _describe_template(dialogue: Dialogue, source: PromptsConfig) -> None:
    if cause := dialogue.why_no_tools(source):
        print(f"Tools cannot be used: {cause}.")
    else:
        print(f"Tool calls are read by the parser {dialogue.parser(source).name}.")
    for played in rehearse(dialogue, source):
        if played.failure:
            print(printable(f"An episode cannot have {played.after}: {played.failure}"))
        elif not played.differences:
            print(f"After {played.after}, an episode's tokens equal the chat template's.")
        else:
            print(f"After {played.after}, an episode's tokens differ from the chat template's:")
            for difference in played.differences[:SHOWN_DIFFERENCES]:
                print(f"  {_in_words(difference)}")


def _in_words(difference: Difference) -> str:
    ours = repr(shorten(difference.ours, SHOWN_DIFFERENCE_CHARACTERS))
    if difference.ours == difference.templates:
        return f"{ours} is split into other tokens"
    theirs = repr(shorten(difference.templates, SHOWN_DIFFERENCE_CHARACTERS))
    return f"the episode has {ours} where the template has {theirs}"


def _with_few_turns(config: Config) -> Config:
    def few(key: str) -> list[object]:
        return [each.model_copy(update={"max_turns": min(each.max_turns, TURNS)}) for each in getattr(config, key)]

    return config.model_copy(update={key: few(key) for key in ("environment", "agent")})


async def _play(episodes: Episodes, prompt: Prompt, ids: list[int]) -> None:
    async def take_turn(_: Request) -> Response:
        zeros = np.zeros(len(ids), np.int32)
        return Response(
            ids=np.array(ids, np.int32),
            logprobs=zeros.astype(np.float32),
            versions=zeros,
            oldest_version=0,
            text=NON_ANSWER,
        )

    generate = Generate(group_id=0, row=0, evaluation=None, seeds={0: 0}, lineage=0, least_version=0)
    try:
        await episodes.start()
        episode = await episodes.play(GenerateRequest(generate, prompt), 0, take_turn)
    finally:
        await episodes.close(CLOSE_SECONDS)
    ending = "was still going, and was cut off" if episode.last.response.finish_reason == "length" else "ended"
    print(printable(f"With a model that says {NON_ANSWER!r}, an episode {ending}. Scores: {episode.reward_sum.scores}"))
    if error := episode.error:
        print(printable(f"It had an error ({error.cause}), and would stay in its group: {error.message}"))
        print(printable(textwrap.indent(error.trace[-SHOWN_TRACE_CHARACTERS:].strip(), "  ")))
    if (output := episode.reward_sum.notes.get(VERIFY)) is not None:
        print(printable(f"The output of verify ended with:\n{textwrap.indent(output[-SHOWN_TRACE_CHARACTERS:], '  ')}"))
        if episode.reward_sum.scores[VERIFY] >= 1:
            print("This task passes verify although nothing was done, so it teaches nothing.")
