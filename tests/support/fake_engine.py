"""The embedded engine's server around a model that computes nothing, with faults on demand.

A token's log-prob is -(marker + 0.5), where the marker names the weights that made it, so a test can tell them
from the outside. It runs in a thread, or as a worker's child in place of SGLang.
"""

import argparse
import asyncio
import json
import os
import random
import sys
import threading
import time
from pathlib import Path

import numpy as np
from aiohttp import web

from rollout_service.engines.api import KEY_VARIABLE
from rollout_service.engines.embedded.server import Server, Token, serve
from rollout_service.images.files import prepare
from rollout_service.images.sources import embedded_bytes
from rollout_service.images.vision import Vision
from tests.support.words import CONTEXT, EOS, FIRST_WORD, WORDS

POISON = WORDS.index("w666")
VISION = Vision(
    image_token=3,
    video_token=4,
    start_token=5,
    end_token=6,
    patch_size=14,
    merge_size=2,
    temporal_patch_size=2,
    min_pixels=3136,
    max_pixels=40000,
    rescale_factor=1,
    mean=(0, 0, 0),
    std=(1, 1, 1),
)


class FakeModel:
    vocabulary, end_ids = len(WORDS), frozenset([EOS])
    vision = VISION

    def __init__(self, path, slots=64, step_seconds=0.002):
        self.settings = {"device": "cpu", "max_running_requests": slots, "max_req_input_len": CONTEXT}
        self.settings["max_total_num_tokens"] = 2**20
        self.step_seconds, self.stops = step_seconds, True
        self.load(path)

    def step(self, sequences):
        time.sleep(self.step_seconds)
        return [self._token(sequence) for sequence in sequences]

    def _token(self, sequence):
        draw = random.Random(f"{sequence.sampling_seed} {len(sequence.prompt) + len(sequence.tokens)}")
        token = EOS if self.stops and draw.random() < 0.02 else draw.randrange(FIRST_WORD, len(WORDS))
        return Token(token, -(self.marker + (sequence.adapter or 0) + 0.5), 0.0)

    def score(self, ids, start, images):
        """Each log-prob names its token and its position."""
        time.sleep(self.step_seconds)
        return [-(token + position / 2**12) for position, token in enumerate(ids)][start:]

    def decode(self, ids, special=False):
        return " ".join(WORDS[token] for token in ids if token != EOS)

    def load(self, path):
        self.marker = json.loads(Path(path, "config.json").read_text()).get("marker", 0)

    def expand(self, ids, image_data):
        images = [prepare(embedded_bytes(url), self.vision, None) for url in image_data]
        return self.vision.expanded(np.array(ids), [image.tokens for image in images]).tolist(), tuple(images)

    def forget_cache(self):
        pass

    def read_adapter(self, path):
        """An adapter adds its alpha to the marker."""
        return json.loads(Path(path, "adapter_config.json").read_text())["lora_alpha"]

    def end_update(self):
        pass

    def release_memory(self, released):
        pass

    def join(self, request):
        raise NotImplementedError("the fake takes folders only")

    receive = join


class FakeEngine(Server):
    """`fault` is None, "hang", "error", "empty", "nan", "freeze" (it answers, but takes no step) or "swallow" (one
    request is never answered)."""

    def __init__(self, path, admin_key=None, **options):
        super().__init__(FakeModel(path, **options), admin_key)
        self.fault, self.requests, self.most_at_once = None, [], 0
        self.has_loads = True
        self.garble = lambda reply: None  # changes each reply
        self.refusals = 0  # of the next requests
        self.busy_flushes = 0  # the next flushes that fail
        self.hidden = []  # fields that an older SGLang's replies lack
        self.controls = []  # the route and the body of each call

    def application(self):
        app = super().application()
        app.add_routes([web.post("/flush_cache", self.flush_cache)])
        return app

    async def flush_cache(self, request):
        self.controls.append(("flush_cache", {}))
        if self.busy_flushes:
            self.busy_flushes -= 1
            raise web.HTTPBadRequest(text="Flush cache failed.")
        return web.Response(text="Cache flushed.")

    def _control(self, action):
        handle = super()._control(action)

        async def recorded(request):
            self.controls.append((request.path[1:], await request.json()))
            return await handle(request)

        return recorded

    def _reply(self, *arguments):
        reply = super()._reply(*arguments)
        meta = reply["meta_info"] | {"weight_version": self.label}
        meta["completion_tokens"] = len(reply["output_ids"])
        reply["meta_info"] = {name: value for name, value in meta.items() if name not in self.hidden}
        self.garble(reply)
        return reply

    async def generate(self, request):
        body = await request.json()
        real = body["sampling_params"]["max_new_tokens"] > 1
        self.requests += [body] * real
        self.most_at_once = max(self.most_at_once, len(self.generations) + 1)
        if real and self.fault == "swallow":
            self.fault = None
            await asyncio.Event().wait()
        if real and self.refusals:
            self.refusals -= 1
            raise web.HTTPBadRequest(text="out of memory")
        while self.fault == "hang":
            await asyncio.sleep(0.05)
        if self.fault == "error" or POISON in body["input_ids"][:4]:
            raise web.HTTPInternalServerError
        if self.fault == "empty":
            return web.json_response({"text": "", "output_ids": [], "meta_info": {"finish_reason": {"type": "length"}}})
        response = await super().generate(request)
        if self.fault == "nan":
            return web.Response(text=response.text.replace(f"{-(self.model.marker + 0.5)}", "null"))
        return response

    async def loads(self, request):
        if not self.has_loads:
            raise web.HTTPNotFound
        return await super().loads(request)

    def _extend(self, sequence, token):
        if self.fault != "freeze":
            super()._extend(sequence, token)

    def __enter__(self):
        async def start():
            self._runner = web.AppRunner(self.application(), handler_cancellation=True, shutdown_timeout=0.1)
            await self._runner.setup()
            await web.TCPSite(self._runner, "127.0.0.1", 0, backlog=4096).start()
            self._stepping = asyncio.create_task(self.run())
            self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"

        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        asyncio.run_coroutine_threadsafe(start(), self._loop).result()
        return self

    def __exit__(self, *_):
        self._loop.call_soon_threadsafe(self._stepping.cancel)
        asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)


def interpreter(folder):
    """A value for `engine.python` that starts the fake wherever SGLang is asked for."""
    script, root = Path(folder, "fake-python"), Path(__file__).parents[2]
    script.write_text(f'#!/bin/sh\nshift 2\ncd "{root}"\nexec "{sys.executable}" -m tests.support.fake_engine "$@"\n')
    script.chmod(0o755)
    return str(script)


def marked_checkpoint(model, folder, marker):
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model.safetensors").write_bytes(Path(model, "model.safetensors").read_bytes())
    (folder / "config.json").write_text(
        json.dumps(json.loads(Path(model, "config.json").read_text()) | {"marker": marker})
    )
    return folder


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--model-path")
    parser.add_argument("--port", type=int)
    parser.add_argument("--step-seconds", type=float, default=0.002)
    flags, _ = parser.parse_known_args()
    key = os.environ.get("SGLANG_ADMIN_API_KEY") or os.environ[KEY_VARIABLE]
    server = Server(FakeModel(flags.model_path, step_seconds=flags.step_seconds), key)
    asyncio.run(serve(server, server.application(), flags.port))
