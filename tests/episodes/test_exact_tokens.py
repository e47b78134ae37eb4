"""Whatever an agent does to its history, each turn that it got is trained once, in the context that the engine saw."""

import asyncio
import copy
import json
import random

import pytest

from rollout_service.config.players import AgentConfig
from rollout_service.episodes.agents.apis import chat
from rollout_service.episodes.agents.conversation import Conversation
from rollout_service.episodes.agents.exchange import ApiError
from rollout_service.episodes.transcript import episode_of
from rollout_service.model.template import EXAMPLE_TOOL
from tests.support.routing_engine import expected_routing
from tests.support.scripted_engine import trained_turns

AGENT = AgentConfig(function="mine.py:solve")
QUESTION = {"role": "user", "content": "When is the tide?"}


def say(_context, seed):
    """Often the same words, so that turns must be told apart by more than those."""
    draw = random.Random(seed)
    reasoning = draw.choice(["", f"<think>\nthe {seed}\n</think>\n\n"])
    arguments = f'{{"days":{draw.randrange(2)} ,"city":"the port"}}'
    call = f'<tool_call>\n{{"name":"tide_table","arguments":{arguments}}}\n</tool_call>'
    return reasoning + draw.choice(["the tide", " the tide\n", call, f"So.\n{call}\n{call}", "<tool_call>{", "x" * 300])


class Client:
    def __init__(self, stage, seed=1, agent=AGENT):
        self.stage = stage
        self.sampler = stage.sampler(seed)
        self.conversation = Conversation(agent, self.sampler)

    async def ask(self, messages, is_retry=False, **fields):
        request = chat.read({"messages": messages, "tools": [EXAMPLE_TOOL], **fields})
        request.is_retry = is_retry
        return chat.write(await self.conversation.answer(request), "")["choices"][0]["message"]

    async def hang_up(self, messages):
        """Once the engine has the request."""
        before = len(self.stage.requests)
        asking = asyncio.create_task(self.ask(messages))
        released = asyncio.Event()
        self.stage.before_turn = released.wait
        while len(self.stage.requests) == before:
            await asyncio.sleep(0)
        asking.cancel()
        await asyncio.wait([asking])
        released.set()
        return self.stage.requests[-1]

    async def sample(self):
        await self.conversation.close()
        episode = await episode_of(self.conversation.turns, self.sampler, AGENT, cut_off=False)
        return self.stage.sample_of(episode, self.sampler.wanted)


def answers_to(message, words):
    results = [{"role": "tool", "tool_call_id": call["id"], "content": words} for call in message.get("tool_calls", ())]
    return results or [{"role": "user", "content": words}]


def reformatted(messages, draw):
    """As clients send a history back."""
    messages = copy.deepcopy(messages)
    for message in messages:
        message.update(draw.choice([{}, {"refusal": None, "annotations": [], "cache_control": {"type": "ephemeral"}}]))
        if draw.random() < 0.5:
            message.pop("reasoning_content", None)
        if draw.random() < 0.5:
            text = message["content"] or ""
            message["content"] = [{"type": "text", "text": text.strip() if message["role"] == "assistant" else text}]
        for call in message.get("tool_calls", ()):
            arguments = json.loads(call["function"]["arguments"])
            arguments["days"] = draw.choice([int, float])(arguments["days"])
            call["function"]["arguments"] = json.dumps(arguments, indent=draw.choice([None, 2]), sort_keys=True)
    return messages


def edited(messages, draw, words):
    messages = copy.deepcopy(messages)
    match draw.choice(["change", "compact", "system"]):
        case "change":
            draw.choice(messages)["content"] = words
        case "compact":
            messages = [{"role": "user", "content": f"Summary: {words}"}]
        case "system":
            messages = [{"role": "system", "content": words}, *(m for m in messages if m["role"] != "system")]
    return messages


@pytest.mark.parametrize("seed", range(60))
async def test_random_edits_branches_and_retries(stage_of, seed):
    draw = random.Random(seed)
    stage = await stage_of(say)
    stage.episodes.context = 2**20
    client = Client(stage, seed)
    only_extends = seed % 3 == 0
    histories, never_got, asked = [[QUESTION]], [], 0
    for step in range(10):
        words = f"said at step {step}"
        act = draw.choice(["extend", "retry", "hang up"] + ["edit", "branch", "give up", "twice"] * (not only_extends))
        messages = draw.choice(histories) if act == "branch" else histories[-1]
        if act == "edit":
            messages = edited(messages, draw, words)
        if act == "hang up":
            await client.hang_up(reformatted(messages, draw))
        if act == "give up":
            never_got.append(tuple((await client.hang_up([*messages, {"role": "user", "content": words}])).prompt_ids))
        replies = await asyncio.gather(*(client.ask(reformatted(messages, draw)) for _ in range(1 + (act == "twice"))))
        asked += len(replies)
        if act == "retry":
            assert await client.ask(reformatted(messages, draw), is_retry=True) == replies[0]
        # The model sees what the agent sent, in order.
        context = stage.text(stage.requests[-1].prompt_ids)
        for message in messages:
            _, found, context = context.partition((message["content"] or "").strip() or "<|im_start|>")
            assert found, message
        histories += [[*messages, reply, *answers_to(reply, words)] for reply in replies]
    sample = await client.sample()
    got = [turn for turn in stage.sampled if turn[0] not in never_got]
    assert sorted(trained_turns(sample.sequences)) == sorted(got)
    assert len(got) == asked
    assert all(each.routed_experts.tolist() == expected_routing(each).tolist() for each in sample.sequences)
    assert len(sample.sequences) == 1 or not only_extends


async def test_branches_share_the_tokens_before_them_and_the_newest_trains_those(stage_of):
    stage = await stage_of(["the tide"] * 3)
    client = Client(stage)
    first = await client.ask([QUESTION])
    for words in ("left", "right"):
        await client.ask([QUESTION, first, {"role": "user", "content": words}])
    left, right = (await client.sample()).sequences
    assert [len(trained_turns([each])) for each in (left, right)] == [1, 2]
    assert left.prompt_ids.tolist()[: len(right.prompt_ids) + 9] == [*right.prompt_ids, *right.response_ids[:9]]
    assert stage.scored.sequences == 2


@pytest.mark.parametrize(
    ("change", "sequences"),
    [
        ({}, 1),
        ({"reasoning_content": None}, 1),
        ({"content": "the tide STOP"}, 1),
        ({"reasoning_content": "Other thoughts."}, 2),
        ({"content": "the ebb"}, 2),
    ],
)
async def test_what_counts_as_the_same_turn(stage_of, change, sequences):
    client = Client(await stage_of(["<think>\nHm.\n</think>\n\nthe tide STOP more"] * 2))
    first = await client.ask([QUESTION], stop=" STOP")
    await client.ask([QUESTION, first | change, QUESTION])
    assert len((await client.sample()).sequences) == sequences


@pytest.mark.parametrize("rounds_apart", range(3))
async def test_a_turn_that_ends_as_another_request_meets_the_limit_is_kept(stage_of, rounds_apart):
    async def before_turn():
        is_second = len(stage.requests) == 2
        await released.wait()
        for _ in range(rounds_apart if is_second else 0):  # of the event loop
            await asyncio.sleep(0)

    async def at_once(work, *_):
        return work()

    stage = await stage_of(lambda *_: "Hello.")
    stage.before_turn = before_turn
    stage.dialogue.run = at_once
    released = asyncio.Event()
    client = Client(stage, agent=AGENT.model_copy(update={"max_turns": 2}))
    asking = asyncio.gather(
        *(client.ask([{"role": "user", "content": each}]) for each in "abc"), return_exceptions=True
    )
    while len(stage.requests) < 2:
        await asyncio.sleep(0)
    released.set()
    assert [isinstance(reply, ApiError) for reply in await asking] == [False, False, True]
    assert sorted(trained_turns((await client.sample()).sequences)) == sorted(stage.sampled)


async def test_other_tools_start_another_sequence(stage_of):
    stage = await stage_of()
    client = Client(stage)
    first = await client.ask([QUESTION])
    await client.ask([QUESTION, first, QUESTION], tools=[])
    assert ["tide_table" in stage.text(each.prompt_ids) for each in (await client.sample()).sequences] == [True, False]


async def test_a_turn_that_the_agent_has_begun_goes_on_and_can_be_extended(stage_of):
    stage = await stage_of(lambda *_: " six.")
    client = Client(stage)
    reply = await client.ask([QUESTION, {"role": "assistant", "content": "At"}])
    await client.ask([QUESTION, {"role": "assistant", "content": "At" + reply["content"]}, QUESTION])
    [sequence] = (await client.sample()).sequences
    assert stage.text(sequence.prompt_ids).endswith("At")
    assert stage.text(sequence.response_ids).startswith(" six.<|im_end|>\n<|im_start|>user")
