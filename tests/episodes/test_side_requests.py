"""Which of an agent's turns is graded, and which are trained."""

import json

import openai
import pytest

from rollout_service.model.template import EXAMPLE_TOOL
from tests.episodes import clients as sdk_clients

clients_of = sdk_clients.clients_of
PROMPT = "When is high tide in Brest?"
ANSWER = "High tide is at twelve past six."
ERRAND = "Look in the almanac for Brest."
HARNESS = {"harness": "opencode"}
CALL = "<tool_call>\n" + json.dumps({"name": "tide_table", "arguments": {"city": ERRAND}}) + "\n</tool_call>"


class Agent:
    """It says what the model will reply to each request."""

    async def begin(self, clients_of, agent=HARNESS, **settings):
        self.clients = await clients_of(lambda *_: self.reply, prompt=PROMPT, agent=agent, **settings)
        return self

    async def ask(self, reply, *user, system=None, history=(), **options):
        """Gives the history after the turn, with a result for any call."""
        self.reply = reply
        messages = [{"role": "system", "content": system}] * bool(system) + [*history]
        messages += [{"role": "user", "content": each} for each in user]
        turn = (await self.clients.chat(messages, **options)).choices[0].message.to_dict()
        results = [{"role": "tool", "tool_call_id": c["id"], "content": "06:12"} for c in turn.get("tool_calls", ())]
        return [*messages, turn, *results]

    async def answer(self):
        return await self.ask(ANSWER, PROMPT)

    async def use_tools(self):
        history = await self.ask(CALL, f"Your task: {PROMPT}", system="You are a pilot.", tools=[EXAMPLE_TOOL])
        return await self.ask(ANSWER, history=history, tools=[EXAMPLE_TOOL])

    def texts(self):
        return [turn.response.text for turn in self.clients.conversation.turns]


TITLES = [
    ("Name this session.", "Someone asks about the sea."),
    ("You are a title generator.", PROMPT),
    (None, f"Generate a short title for this: {PROMPT}"),
    (None, f"Write a title for this chat.\nUser: {PROMPT}\nAssistant: {ANSWER}"),
    ("Say whether the user is angry.", "Someone asks about the sea."),
]


@pytest.mark.parametrize("agent", [HARNESS, {"function": "mine.py:solve"}], ids=["harness", "function"])
@pytest.mark.parametrize("task", [Agent.answer, Agent.use_tools])
@pytest.mark.parametrize("comes_first", [False, True])
@pytest.mark.parametrize(("system", "user"), TITLES)
async def test_a_side_request_is_not_graded(clients_of, system, user, comes_first, task, agent):
    player = await Agent().begin(clients_of, agent)
    if comes_first:
        await player.ask("Tides", user, system=system)
    history = await task(player)
    if not comes_first:
        await player.ask("Tides", user, system=system)
    assert (player.texts()[-1], "Tides" in player.texts()) == (ANSWER, agent is not HARNESS)
    assert [each["content"] or "" for each in history] == [
        m["content"] for m in player.clients.conversation.turns[-1].messages
    ]
    assert ANSWER in player.clients.stage.text((await player.clients.sequences())[-1].response_ids)


@pytest.mark.parametrize(
    ("agent", "trained"),
    [(HARNESS | {"train_side_requests": True}, True), ({"command": ["mine"], "train_side_requests": False}, False)],
)
async def test_the_config_may_say_whether_side_requests_are_trained(clients_of, agent, trained):
    player = await Agent().begin(clients_of, agent)
    await player.use_tools()
    await player.ask("Tides", PROMPT, system="Put it in three words.")
    assert player.texts() == [CALL, *["Tides"] * trained, ANSWER]


async def test_a_title_that_is_asked_for_in_the_tasks_conversation_is_not_graded(clients_of):
    player = await Agent().begin(clients_of, {"command": ["mine"]})
    await player.ask("Tides", "Give this conversation a title.", history=await player.answer())
    assert player.texts() == ["Tides", ANSWER]
    assert [len(each.loss_mask) for each in await player.clients.sequences()] == [len("Tides") + 1, len(ANSWER) + 1]


async def test_a_check_that_the_task_passes_by_is_not_trained(clients_of):
    player = await Agent().begin(clients_of)
    history = await player.ask(CALL, PROMPT, tools=[EXAMPLE_TOOL])
    await player.ask("Harmless", ERRAND + " Is that safe?", system="You guard the shell.")
    await player.ask(ANSWER, history=history, tools=[EXAMPLE_TOOL])
    assert player.texts() == [CALL, ANSWER]


async def compaction(player):
    await player.ask(CALL, PROMPT, system="You are a pilot.", tools=[EXAMPLE_TOOL])
    await player.ask("<notes>I have asked for the table.</notes>", "Sum up.", system="You write summaries.")
    await player.ask(ANSWER, "So far: I have asked for the table.", system="You are a pilot.", tools=[EXAMPLE_TOOL])


async def subagent(player):
    history = await player.ask(CALL, PROMPT, tools=[EXAMPLE_TOOL])
    await player.ask("It says six.", ERRAND, system="You read books.")
    await player.ask(ANSWER, history=history, tools=[EXAMPLE_TOOL])


async def handover(player):
    await player.ask(CALL, PROMPT, tools=[EXAMPLE_TOOL])
    await player.ask(ANSWER, ERRAND, system="You read books.")


async def rewriting(player):
    await player.ask("Let me see.", PROMPT)
    await player.ask("Not yet.", PROMPT + "\nYou said: Let me see.")
    await player.ask(ANSWER, PROMPT + "\nYou said: Not yet.")


async def without_a_history(player):
    await player.ask("North", PROMPT, system="You steer.\nStep 1")
    await player.ask("East", "A page: <title>Rocks</title>", system="You steer.\nStep 2")
    await player.ask(ANSWER, "A harbour.", system="You steer.\nStep 3")


async def with_a_new_role_in_each_turn(player):
    await player.ask("North", PROMPT, system="You steer.")
    await player.ask("East", "Rocks.", system="You keep watch.")
    await player.ask(ANSWER, "A harbour.", system="You moor.")


async def draft_and_editor(player):
    await player.ask("Six. Now write a title for this chat.", PROMPT, system="You draft.")
    await player.ask(ANSWER, "Mend this: Six. Now write a title for this chat.", system="You edit.")


async def program_and_its_output(player):
    await player.ask("print(6)", PROMPT, system="You write programs.")
    await player.ask(ANSWER, f"{PROMPT} A program printed 6.", system="You answer.")


async def several_tries(player):
    await player.ask("At noon.", PROMPT)
    await player.ask(ANSWER, PROMPT)


async def only_a_title(player):
    await player.ask(ANSWER, PROMPT, system="Write a title for this.")


@pytest.mark.parametrize(
    "play",
    [
        compaction,
        subagent,
        handover,
        rewriting,
        without_a_history,
        with_a_new_role_in_each_turn,
        draft_and_editor,
        program_and_its_output,
        several_tries,
        only_a_title,
    ],
)
async def test_the_policys_work_is_all_trained_and_its_last_turn_graded(clients_of, play):
    player = await Agent().begin(clients_of)
    await play(player)
    assert (len(player.texts()), player.texts()[-1]) == (len(player.clients.stage.requests), ANSWER)


async def test_a_subagent_that_ends_last_is_trained_and_not_graded(clients_of):
    player = await Agent().begin(clients_of)
    await player.use_tools()
    history = await player.ask(CALL, ERRAND, system="You read books.", tools=[EXAMPLE_TOOL])
    await player.ask("It says six.", history=history, tools=[EXAMPLE_TOOL])
    assert player.texts() == [CALL, CALL, "It says six.", ANSWER]


async def test_a_rewritten_history_that_repeats_a_calls_words_is_no_subagent(clients_of):
    player = await Agent().begin(clients_of)
    history = await player.use_tools()
    await player.ask("At six.", ERRAND, system="You are brief.", history=history[1:], tools=[EXAMPLE_TOOL])
    assert player.texts() == [CALL, ANSWER, "At six."]


async def test_a_title_hides_no_refusal_of_the_task(clients_of):
    player = await Agent().begin(clients_of)
    with pytest.raises(openai.BadRequestError):
        await player.ask(ANSWER, PROMPT * 1000)
    await player.ask("Tides", PROMPT, system="You are a title generator.")
    assert (player.texts(), player.clients.conversation.last_refusal.reason) == ([], "context_full")


async def test_the_text_with_tags_is_that_of_the_graded_turn(clients_of):
    settings = {"rewards": [{"function": "math"}], "sampling": {"stop": "</answer>"}}
    player = await Agent().begin(clients_of, **settings)
    history = await player.ask("Hm.", PROMPT)
    await player.ask("<answer>6</answer>", "Go on.", history=history)
    await player.ask(
        "Tides",
        history=[{"role": "system", "content": "Name this session."}, {"role": "assistant", "content": "<think>"}],
    )
    episode = await player.clients.episode()
    assert (episode.completion, episode.tagged) == ("<answer>6", "<answer>6</answer>")
