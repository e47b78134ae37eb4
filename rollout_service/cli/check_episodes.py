"""`rollout-service check`, for a prompt set with an environment or an agent: its template, and one short episode."""

import asyncio
import textwrap

import numpy as np

from rollout_service.config.prompts import PromptsConfig
from rollout_service.config.schema import Config
from rollout_service.core.messages import Generate
from rollout_service.engines.responses import Request, Response
from rollout_service.episodes.agents.pool import AgentFailed
from rollout_service.episodes.environments.pool import EnvironmentFailed
from rollout_service.episodes.messages import GenerateRequest, Prompt, prompt_of
from rollout_service.episodes.play import Episodes
from rollout_service.episodes.verification import VERIFY
from rollout_service.errors import ConfigError, printable, shorten
from rollout_service.images.vision import BadImage
from rollout_service.model.dialogue import Dialogue
from rollout_service.model.files import NO_LIMIT, ModelFiles
from rollout_service.model.rehearsal import Difference, rehearse
from rollout_service.model.tokenizer import is_chat
from rollout_service.prompts.prompt_set import PromptSet

NON_ANSWER = "I do not know."
TURNS = 2
SHOWN_DIFFERENCES = 4
SHOWN_CHARACTERS = 80
SHOWN_TRACE_CHARACTERS = 1000
CLOSE_SECONDS = 10


def check_episodes(config: Config, model: ModelFiles, prompts: PromptSet, row: int) -> None:
    """Prints the report. Raises `ConfigError` if the episode of this row fails."""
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
    cause = dialogue.why_no_tools(source)
    print(
        f"Tools cannot be used: {cause}."
        if cause
        else f"Tool calls are read by the parser {dialogue.parser(source).name}."
    )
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
    ours = repr(shorten(difference.ours, SHOWN_CHARACTERS))
    if difference.ours == difference.templates:
        return f"{ours} is split into other tokens"
    return f"the episode has {ours} where the template has {shorten(difference.templates, SHOWN_CHARACTERS)!r}"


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
