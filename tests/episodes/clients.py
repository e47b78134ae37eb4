"""The makers' own SDKs, as clients of one episode's routes."""

import contextlib

import anthropic
import openai
import pytest

from rollout_service.config.players import AgentConfig
from rollout_service.episodes.agents import routes
from rollout_service.episodes.agents.conversation import Conversation
from rollout_service.episodes.transcript import episode_of

HI = [{"role": "user", "content": "Hi"}]


class Clients:
    def __init__(self, stage, conversation, url, key):
        self.stage, self.conversation, self.url, self.key = stage, conversation, url, key
        self.openai = openai.AsyncOpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0)
        self.anthropic = anthropic.AsyncAnthropic(base_url=url, api_key=key, max_retries=0)

    def chat(self, messages=HI, **options):
        return self.openai.chat.completions.create(model="any", messages=messages, **options)

    def respond(self, messages=HI, **options):
        return self.openai.responses.create(model="any", input=messages, **options)

    def message(self, messages=HI, max_tokens=100, **options):
        return self.anthropic.messages.create(model="any", messages=messages, max_tokens=max_tokens, **options)

    def seen(self):
        """The last context that the model was given."""
        return self.stage.text(self.stage.requests[-1].prompt_ids)

    async def episode(self):
        return await episode_of(self.conversation.turns, self.sampler, self.entry, cut_off=False)

    async def sequences(self):
        return self.stage.sample_of(await self.episode(), self.sampler.wanted).sequences


@pytest.fixture
async def clients_of(stage_of):
    async with contextlib.AsyncExitStack() as stack:

        async def clients_of(*arguments, max_turns=100, prompt="Hi", agent=None, **settings):
            stage = await stage_of(*arguments, **settings)
            entry = AgentConfig(**agent or {"function": "mine.py:solve"}, max_turns=max_turns)
            sampler = stage.sampler()
            sampler.wanted = stage.wanted(prompt)
            conversation = Conversation(entry, sampler)
            server = routes.Routes("the-model")
            port = await server.start("127.0.0.1")
            stack.push_async_callback(server.close)
            stack.push_async_callback(conversation.close)
            reasons = []

            def on_refusal(error):
                reasons.append(error.reason)
                conversation.refused(error)

            key = stack.enter_context(server.open(conversation.answer, on_refusal))
            clients = Clients(stage, conversation, f"http://127.0.0.1:{port}", key)
            clients.server, clients.reasons, clients.entry, clients.sampler = server, reasons, entry, sampler
            return clients

        yield clients_of
