"""The HTTP side, and the loop that feeds a model one step at a time."""

import asyncio
import functools
import hmac
import os
import random
import traceback
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from aiohttp import web

from rollout_service.images.vision import BadImage

Json = dict[str, Any]
MAX_REQUEST_BYTES = 2**30  # a request has all its episode's images
PREFILLED_FOR_ONE_DECODED = 4  # tokens that are taken to cost the same
MAX_TOKENS_IN_A_CHARACTER = 4  # one for each byte of UTF-8
GATHER_SECONDS = 0.02  # for the rest of a burst, when the model is idle


class Token(NamedTuple):
    id: int
    logprob: float
    renormalized: float  # the log-prob after top-p and top-k


@dataclass(eq=False)
class Generation:
    """One request. The fields that can be given are `input_ids`, and then SGLang's `sampling_params`."""

    prompt: list[int]
    max_new_tokens: int = 128
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = -1
    sampling_seed: int = field(default_factory=lambda: random.getrandbits(31))
    stop: list[str] = field(default_factory=list)
    stop_token_ids: list[int] = field(default_factory=list)
    adapter: Any = field(default=None, init=False)  # as `Model.read_adapter` gave it
    images: tuple[bytes, ...] = field(default=(), init=False)
    tokens: list[Token] = field(default_factory=list, init=False)
    spans: list[Json] = field(default_factory=list, init=False)
    finish: asyncio.Future[str] = field(default_factory=asyncio.Future, init=False)

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.tokens)

    @property
    def output(self) -> list[int]:
        return [token.id for token in self.tokens]


class Model(Protocol):
    """The served model. Its methods block, and all but `read_adapter` and `expand` are called one at a time."""

    settings: Json
    vocabulary: int
    end_ids: set[int]

    def step(self, generations: list[Generation]) -> list[Token]: ...
    def score(self, ids: list[int], start: int, images: tuple[bytes, ...]) -> list[float]: ...
    def decode(self, ids: list[int], special: bool = False) -> str: ...
    def expand(self, ids: list[int], image_data: list[str]) -> tuple[list[int], tuple[bytes, ...]]: ...
    def forget_cache(self) -> None: ...
    def load(self, path: str) -> None: ...
    def read_adapter(self, path: str) -> object: ...
    def end_update(self) -> None: ...
    def join(self, request: Json) -> None: ...
    def receive(self, request: Json) -> None: ...
    def release_memory(self, released: bool) -> None: ...


class Server:
    """Serves a `Model` on the part of SGLang's routes that workers use."""

    def __init__(self, model: Model, admin_key: str | None) -> None:
        self.model = model
        self._admin_key = admin_key
        self.label = "default"
        self.generations: dict[str, Generation] = {}
        self.adapters: dict[str, object] = {}  # by name
        self._running: list[Generation] = []
        self._paused = False
        self._wake = asyncio.Event()
        self._model_free = asyncio.Lock()

    def application(self) -> web.Application:
        model = self.model
        controls: dict[str, Callable[[Json], Awaitable[Json | None]]] = {
            "abort_request": self._abort,
            "pause_generation": self._pause,
            "continue_generation": self._continue,
            "update_weights_from_disk": lambda body: self._change(body, model.load, body["model_path"]),
            "update_weights_from_distributed": lambda body: self._change(body, model.receive, body),
            "update_weight_version": self._relabel,
            "init_weights_update_group": lambda body: self._change({}, model.join, body),
            "release_memory_occupation": lambda _: self._change({}, model.release_memory, True),
            "resume_memory_occupation": lambda _: self._change({}, model.release_memory, False),
            "begin_weight_update": lambda _: asyncio.sleep(0),
            "end_weight_update": lambda _: self._change({}, model.end_update),
            "load_lora_adapter": self._load_adapter,
            "unload_lora_adapter": self._unload_adapter,
        }
        app = web.Application(client_max_size=MAX_REQUEST_BYTES)
        app.add_routes([web.post("/generate", self.generate), web.get("/{_:model_info|server_info}", self._info)])
        app.add_routes([web.get("/v1/loads", self.loads)])
        app.add_routes(web.post(f"/{route}", self._control(action)) for route, action in controls.items())
        return app

    async def run(self) -> None:
        """Steps the model for as long as there are requests."""
        forgone = 0  # tokens that waiting requests could have had
        while True:
            await self._wake.wait()
            if all(generation.finish.done() for generation in self._running):
                await asyncio.sleep(GATHER_SECONDS)
            async with self._model_free:
                self._running = [generation for generation in self._running if not generation.finish.done()]
                free_slots = self.model.settings["max_running_requests"] - len(self._running)
                joining = self._waiting()[:free_slots]
                # Joining makes the model read the running ones again, so it waits until waiting has cost as much.
                forgone += len(joining)
                if PREFILLED_FOR_ONE_DECODED * forgone >= sum(each.length for each in self._running):
                    self._running = self._running + joining
                    forgone = 0
                if self._paused or not self._running:
                    self._wake.clear()
                    continue
                tokens = await asyncio.to_thread(self.model.step, self._running)
                for generation, token in zip(self._running, tokens, strict=True):
                    self._extend(generation, token)

    async def generate(self, request: web.Request) -> web.Response:
        try:
            body = await request.json()
            generation = Generation(body["input_ids"], **body.get("sampling_params", {}))
            rid = body["rid"]
            if "lora_path" in body:
                generation.adapter = self.adapters[body["lora_path"]]
            if "image_data" in body:
                expand = functools.partial(self.model.expand, generation.prompt, body["image_data"])
                generation.prompt, generation.images = await asyncio.to_thread(expand)
            if not generation.prompt or not all(0 <= token < self.model.vocabulary for token in generation.prompt):
                raise ValueError("the prompt is empty, or has an id outside the vocabulary")
            if len(generation.prompt) + generation.max_new_tokens > self.model.settings["max_req_input_len"]:
                raise ValueError("the prompt and max_new_tokens exceed the model's context")
        except (ValueError, TypeError, KeyError, BadImage) as error:
            return web.json_response({"error": {"message": str(error)}}, status=400)
        if not generation.max_new_tokens:
            return web.json_response(await self._score(generation, body.get("logprob_start_len", 0)))
        self.generations[rid] = generation
        self._wake.set()
        try:
            return web.json_response(self._reply(generation, await generation.finish, body.get("return_sampling_mask")))
        finally:
            del self.generations[rid]

    async def loads(self, _: web.Request) -> web.Response:
        running = [each for each in self._running if not each.finish.done()]
        load = {
            "num_running_reqs": len(running),
            "num_waiting_reqs": len(self.generations) - len(running),
            "num_used_tokens": sum(each.length for each in running),
        }
        return web.json_response({"loads": [load]})

    async def _score(self, generation: Generation, start: int) -> Json:
        """Returns the log-probs of the prompt from `start` on. As with SGLang, the first of them is None."""
        ids = generation.prompt
        async with self._model_free:
            logprobs = await asyncio.to_thread(self.model.score, ids, start + 1, generation.images)
        tokens = [[logprob, token, None] for logprob, token in zip([None, *logprobs], ids[start:], strict=True)]
        return {
            "meta_info": {"finish_reason": {"type": "length"}, "input_token_logprobs": tokens},
            **_expanded(generation),
        }

    def _waiting(self) -> list[Generation]:
        running = set(self._running)
        return [each for each in self.generations.values() if each not in running and not each.finish.done()]

    def _extend(self, generation: Generation, token: Token) -> None:
        if generation.finish.done():
            return
        if not generation.spans or generation.spans[-1]["version"] != self.label:
            generation.spans.append({"version": self.label, "start": len(generation.tokens)})
        generation.tokens.append(token)
        generation.spans[-1]["end"] = len(generation.tokens)
        if token.id in (*self.model.end_ids, *generation.stop_token_ids) or self._has_stop_string(generation):
            generation.finish.set_result("stop")
        elif len(generation.tokens) >= generation.max_new_tokens:
            generation.finish.set_result("length")

    def _has_stop_string(self, generation: Generation) -> bool:
        if not generation.stop:
            return False
        tokens = max(map(len, generation.stop)) * MAX_TOKENS_IN_A_CHARACTER
        tail = self.model.decode(generation.output[-tokens:], special=True)
        return any(stop in tail for stop in generation.stop)

    def _reply(self, generation: Generation, finish: str, renormalized: bool) -> Json:
        ids = generation.output
        text = self.model.decode(ids[:-1] if ids and ids[-1] in generation.stop_token_ids else ids)
        meta = {
            "finish_reason": {"type": finish},
            "output_token_logprobs": [[token.logprob, token.id, None] for token in generation.tokens],
            "weight_versions": generation.spans,
            "output_token_sampling_logprobs": [t.renormalized for t in generation.tokens] if renormalized else None,
        }
        end = min((text.index(stop) for stop in generation.stop if stop in text), default=None)
        return {"text": text[:end], "output_ids": ids, "meta_info": meta, **_expanded(generation)}

    async def _info(self, _: web.Request) -> web.Response:
        return web.json_response({**self.model.settings, "weight_version": self.label})

    def _control(
        self, action: Callable[[Json], Awaitable[Json | None]]
    ) -> Callable[[web.Request], Awaitable[web.Response]]:
        async def handle(request: web.Request) -> web.Response:
            given = request.headers.get("Authorization", "").encode(errors="replace")
            if self._admin_key and not hmac.compare_digest(given, f"Bearer {self._admin_key}".encode()):
                return web.json_response({"error": "Unauthorized"}, status=401)
            try:
                answer = await asyncio.shield(action(await request.json()))
            except Exception as error:
                return web.json_response({"success": False, "message": f"{type(error).__name__}: {error}"}, status=400)
            return web.json_response({"success": True, **(answer or {})})

        return handle

    async def _abort(self, body: Json) -> None:
        chosen = self.generations.values() if body.get("abort_all") else [self.generations.get(body["rid"])]
        for generation in chosen:
            if generation and not generation.finish.done():
                generation.finish.set_result("abort")

    async def _pause(self, body: Json) -> None:
        self._paused = True
        async with self._model_free:
            if body["mode"] != "in_place":
                self.model.forget_cache()
            if body["mode"] == "abort":
                await self._abort({"abort_all": True})

    async def _continue(self, _: Json) -> None:
        self._paused = False
        self._wake.set()

    async def _load_adapter(self, body: Json) -> Json:
        self.adapters[body["lora_name"]] = await asyncio.to_thread(self.model.read_adapter, body["lora_path"])
        return {"loaded_adapters": dict.fromkeys(self.adapters)}

    async def _unload_adapter(self, body: Json) -> None:
        del self.adapters[body["lora_name"]]

    async def _relabel(self, body: Json) -> None:
        async with self._model_free:
            self.label = body["new_version"]

    async def _change(self, body: Json, change: Callable[..., object], *args: object) -> None:
        """Calls the model between two steps, and takes the body's label if that succeeds."""
        async with self._model_free:
            await asyncio.to_thread(change, *args)
            self.label = body.get("weight_version", self.label)


def _expanded(generation: Generation) -> Json:
    return {"prompt_token_ids": generation.prompt} if generation.images else {}


async def serve(server: Server, app: web.Application, port: int) -> None:
    """Runs until the model raises, which ends the process so that the worker starts another."""
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", port, backlog=4096).start()
    try:
        await server.run()
    except Exception:
        # Users are shown the log's last lines. An orderly exit would fill them with asyncio's complaints.
        traceback.print_exc()
        os._exit(1)
