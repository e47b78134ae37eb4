"""Answers one agent's requests, each with a turn that goes on from the tokens of the turn before it."""

import asyncio
import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

from rollout_service import wire
from rollout_service.config.players import AgentConfig
from rollout_service.engines.errors import Refusal
from rollout_service.episodes.agents import side_requests
from rollout_service.episodes.agents.exchange import ApiError, ChatReply, ChatRequest, ContextFull, EpisodeOver
from rollout_service.episodes.agents.tree import Node, Tree, digests_of
from rollout_service.episodes.sampler import Sampler
from rollout_service.episodes.transcript import context_of
from rollout_service.images.vision import BadImage
from rollout_service.model.dialogue import UnusableMessages
from rollout_service.model.files import NO_LIMIT
from rollout_service.model.messages import Tool, assistant_message, with_results_in_order
from rollout_service.model.parsing import Parsed
from rollout_service.records import Ids, Message

REQUESTS_AFTER_THE_END = 8  # an agent that makes so many will not stop by itself


@dataclass(slots=True)
class _PendingTurn:
    """The task that makes one turn. It goes on when its client hangs up, since a retry may follow."""

    made: asyncio.Task[Node]
    waiters: int = 0
    delivered: bool = False


class Conversation:
    """One episode's requests and turns, of which it keeps those that reached the agent.

    `over` is done when a limit is reached, or the engine has failed. `ignored_the_end` is done when the agent has made
    `REQUESTS_AFTER_THE_END` more requests.
    """

    def __init__(self, entry: AgentConfig, sampler: Sampler) -> None:
        self._entry = entry
        self._sampler = sampler
        self._tree = Tree()
        self._pending: dict[object, list[_PendingTurn]] = {}  # by what was asked
        self._delivered: dict[str, Node] = {}  # by the reply's id, in order
        self._task_split: side_requests.TaskSplit | None = None  # until another turn is delivered
        self._refusal: tuple[ApiError, int] | None = None  # the last, and how many turns came before it
        self._granted: set[asyncio.Task[object]] = set()  # their token limits are held back from `_tokens_left`
        self._turns_begun = 0
        self._tokens_left = entry.max_tokens or NO_LIMIT
        self._refusals_in_a_row = 0
        self._counted = weakref.WeakSet[ApiError]()
        self._late_requests = 0
        self.over: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.ignored_the_end: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    @property
    def turns(self) -> list[Node]:
        """The turns to train on. They end with the task's last turn, which is the one that rewards score."""
        side, last = self._split()
        made = list(self._delivered.values())
        if not last:  # then a title was the task, unless the task was refused
            return [] if self._refusal else made
        trains_all = self._entry.train_side_requests
        if trains_all is None:
            trains_all = not self._entry.harness
        return [each for each in made if each is not last and (trains_all or each not in side)] + [last]

    @property
    def last_refusal(self) -> ApiError | None:
        """The latest refusal of a request, or None if the task has had a turn since."""
        if not self._refusal:
            return None
        error, turns_before = self._refusal
        return error if self._split().side.issuperset(list(self._delivered.values())[turns_before:]) else None

    async def answer(self, request: ChatRequest) -> ChatReply:
        """Answers one request with a turn, or with a count of its tokens. Raises `ApiError`."""
        if self.over.done():
            self._count_a_late_request()
            raise EpisodeOver
        try:
            return await self._answer(request)
        except EpisodeOver:
            raise
        except ApiError as error:
            self.refused(error)
            raise

    def refused(self, error: ApiError) -> None:
        """Counts a refusal, once. `max_turns` of them with no new turn between them end the episode."""
        error.__traceback__ = error.__context__ = None  # their frames hold the request
        if error in self._counted:
            return
        self._counted.add(error)
        if self.over.done():
            self._count_a_late_request()
            return
        self._refusal = error, len(self._delivered)
        self._refusals_in_a_row += 1
        if self._refusals_in_a_row >= max(self._entry.max_turns, 2):  # after one, it may always mend its request
            self.over.set_result(None)

    async def close(self) -> None:
        """Aborts the turns that are still being made."""
        self.over.cancel()
        self.ignored_the_end.cancel()
        running = [each.made for same in self._pending.values() for each in same if not each.made.done()]
        for task in running:
            task.cancel()
        if running:
            await asyncio.wait(running)

    def _split(self) -> side_requests.TaskSplit:
        if not self._task_split:
            prompt = wire.decode_row(self._sampler.wanted.prompt.row).prompt
            self._task_split = side_requests.split(list(self._delivered.values()), prompt)
        return self._task_split

    def _count_a_late_request(self) -> None:
        self._late_requests += 1
        if self._late_requests >= REQUESTS_AFTER_THE_END and not self.ignored_the_end.done():
            self.ignored_the_end.set_result(None)

    async def _answer(self, request: ChatRequest) -> ChatReply:
        with _as_refusals():
            request.messages = await self._sampler.images.take(request.messages)
        if self.over.done():
            raise EpisodeOver
        is_kept = not request.only_counts
        try:
            if request.only_counts:
                return await self._count(request)
            pending = self._pending_for(request)
            pending.waiters += 1
            try:
                await asyncio.wait([pending.made])
            finally:
                pending.waiters -= 1
            return self._deliver(pending)
        except ApiError:
            is_kept = False
            raise
        finally:
            if not is_kept:
                self._sampler.images.give_back(request.messages)

    async def _count(self, request: ChatRequest) -> ChatReply:
        messages = self._messages_of(request)
        parent, added = await self._encode(messages, digests_of(messages, request.tools), request.tools)
        return ChatReply(prompt_tokens=len(context_of(parent, added)))

    def _pending_for(self, request: ChatRequest) -> _PendingTurn:
        """Starts the turn for a request, or returns that of the same request before if this is a retry.

        A repeated request is a retry if its client says so, or left before the reply. Otherwise it wants another turn.
        """
        messages = self._messages_of(request)
        digests = digests_of(messages, request.tools)
        asked = (digests[-1], request.max_tokens, request.may_call, *request.stop)
        same = self._pending.setdefault(asked, [])
        if abandoned := [each for each in same if not each.delivered and not each.waiters]:
            return abandoned[0]
        if not same or not request.is_retry:
            same.append(_PendingTurn(asyncio.create_task(self._make(request, messages, digests))))
            same[-1].made.add_done_callback(functools.partial(self._settle, asked))
        return same[-1]

    def _messages_of(self, request: ChatRequest) -> list[Message]:
        """Returns a request's whole history. With `previous_id`, that includes the earlier messages and found tools."""
        messages = [{"role": "system", "content": request.instructions}] if request.instructions else []
        if request.previous_id:
            if not (previous := self._delivered.get(request.previous_id)):
                code = "previous_response_not_found"
                raise ApiError("This episode has no such response.", code=code, param="previous_response_id")
            messages += previous.messages[previous.has_instructions :]
            request.deferred_tools += [each for each in previous.deferred_tools if each not in request.deferred_tools]
            request.call_forms = previous.answer.call_forms | request.call_forms
        messages += request.messages
        if not messages or messages[-1].get("tool_calls"):
            raise ApiError("The messages are empty, or end in a tool call that has no result.", param="messages")
        messages = self._tree.with_calls_as_written(messages, request.tools + request.deferred_tools)
        return with_results_in_order(messages, [])

    def _settle(self, asked: object, task: asyncio.Task[Node]) -> None:
        """Forgets a pending turn that was refused, and ends the episode on any other fault."""
        fault = None if task.cancelled() else task.exception()
        if isinstance(fault, ApiError):
            if others := [each for each in self._pending.pop(asked) if each.made is not task]:
                self._pending[asked] = others
        elif fault and not self.over.done():
            self.over.set_exception(fault)

    def _deliver(self, pending: _PendingTurn) -> ChatReply:
        # A limit is met only once all turns are made, so it must not take one that is on its way out.
        has_broken_off = self.over.done() and (self.over.cancelled() or self.over.exception())
        if pending.made.cancelled() or has_broken_off:
            raise EpisodeOver
        made = pending.made.result()
        if not pending.delivered:
            pending.delivered = True
            self._delivered[made.answer.id] = made
            self._tree.add(made)
            self._task_split = None
            self._refusals_in_a_row = 0
        return made.answer

    async def _make(self, request: ChatRequest, messages: list[Message], digests: list[bytes]) -> Node:
        sampler = self._sampler
        parent, added = await self._encode(messages, digests, request.tools)
        context = context_of(parent, added)
        images = sampler.images.among(messages)
        if len(context) >= sampler.context:
            raise ContextFull(len(context), sampler.context)
        most = min(request.max_tokens or NO_LIMIT, sampler.sampling.max_new_tokens, sampler.context - len(context))
        number, granted = await self._grant(most, added=len(added) if parent else 0)
        stop = [*sampler.sampling.stop, *filter(None, request.stop)]
        sampling = sampler.sampling_with(max_new_tokens=granted, stop=stop)
        self._tokens_left -= granted
        try:
            with _as_refusals():
                response = await sampler.sample(context, number, sampling, images, earlier=len(context) - len(added))
            self._tokens_left -= len(response.ids)
        finally:
            self._tokens_left += granted
        tools = request.tools + request.deferred_tools
        find_calls = request.may_call and bool(tools)
        parsed = await sampler.parse(context, response.ids, sampling, tools=tools, find_calls=find_calls)
        own_stop = parsed.stop if parsed.stop and parsed.stop in request.stop else None
        if sampling.keep_stop_text and not own_stop and not parsed.calls:
            parsed.content += parsed.stop
        reply = ChatReply(
            id=f"{sampler.seed:08x}{number:04x}",
            content=parsed.content,
            reasoning=parsed.reasoning,
            calls=list(map(request.as_it_comes_back, sampler.calls_in(parsed, number))),
            call_forms=request.call_forms,
            finish="length" if response.finish_reason == "length" else _finish_of(parsed, own_stop),
            stop_string=own_stop,
            prompt_tokens=len(context),
            tokens=len(response.ids),
        )
        seen = [*parent.messages, *messages[len(parent.messages) :]] if parent else list(messages)
        begun = seen.pop()["content"] if seen[-1]["role"] == "assistant" else ""
        seen.append(assistant_message(begun + reply.content, reply.reasoning, reply.calls))
        return Node(
            parent=parent,
            added=added,
            images=images,
            response=response,
            messages=seen,
            malformed=parsed.malformed,
            answer=reply,
            digests=digests,
            has_tools=bool(tools),
            has_instructions=bool(request.instructions),
            deferred_tools=request.deferred_tools,
        )

    async def _grant(self, most: int, *, added: int) -> tuple[int, int]:
        """Returns a new turn's number and token limit. Near a limit, it first waits for the turns being made."""
        while self._granted and (self._turns_begun == self._entry.max_turns or self._tokens_left - added < most):
            await asyncio.wait(self._granted, return_when=asyncio.FIRST_COMPLETED)
        self._tokens_left -= added
        if self._turns_begun == self._entry.max_turns or self._tokens_left < 1:
            if not self.over.done():
                self.over.set_result(None)
            raise EpisodeOver
        task = asyncio.current_task()
        assert task
        self._granted.add(task)
        task.add_done_callback(self._granted.discard)
        self._turns_begun += 1
        return self._turns_begun - 1, min(most, self._tokens_left)

    async def _encode(
        self, messages: list[Message], digests: list[bytes], tools: list[Tool]
    ) -> tuple[Node | None, Ids]:
        """Returns the stored turn that the messages go on from, and the tokens to add to it.

        If there is no such turn, or the template cannot go on from it, it returns None and all the messages' tokens.
        """
        dialogue = self._sampler.dialogue
        source = self._sampler.source

        async def run(encode: Callable[..., Ids], said: list[Message]) -> Ids:
            images = self._sampler.images.among(said)
            call = functools.partial(encode, said, source, tools=tools, limit=self._sampler.context, images=images)
            return await dialogue.run(call, len(str(said)))

        with _as_refusals():
            if parent := self._tree.parent_of(messages, digests):
                calls = messages[len(parent.messages) - 1].get("tool_calls", [])  # with the ids that the results have
                last_token = int(parent.response.ids[-1])
                go_on = functools.partial(dialogue.continuation, last_token=last_token, calls=calls)
                with contextlib.suppress(UnusableMessages):
                    return parent, await run(go_on, messages[len(parent.messages) :])
            return None, await run(dialogue.agents_opening, messages)


@contextlib.contextmanager
def _as_refusals() -> Iterator[None]:
    """Turns each error for which the agent's request is to blame into an `ApiError`."""
    try:
        yield
    except Refusal as refusal:  # such as of its stop strings, so the row is not to blame
        raise ApiError(f"The engine refused the request: {refusal}", reason="engine") from None
    except UnusableMessages as error:
        raise ApiError(f"The messages {error}.", reason="chat_template", param="messages") from None
    except BadImage as error:
        message = f"An image cannot be used: {error}."
        raise ApiError(message, reason="bad_image", code="invalid_image", param="messages") from None


def _finish_of(parsed: Parsed, own_stop: str | None) -> Literal["end", "calls", "stop_string"]:
    if parsed.calls:
        return "calls"
    return "stop_string" if own_stop else "end"
