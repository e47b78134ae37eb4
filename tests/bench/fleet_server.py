"""Simulated engines behind SGLang's routes, for make bench-fleet: python -m tests.bench.fleet_server WORKLOAD PORT...

A prompt's first two words give its row, and a response's first two tokens name the sample, so any engine can go on
with it. The last word of a turn is RIGHT, WRONG, or MORE if a tool is to answer.
"""

import asyncio
import random
import sys
import time

import orjson
import uvloop
from aiohttp import web

from tests.support.simulated_engine import Call, SimulatedEngine
from tests.support.words import EOS, FIRST_WORD, WORDS
from tests.support.workloads import WORKLOADS

BASE, CONTEXT = 1000, 32768
RIGHT, WRONG, MORE = "w1001", "w1002", "w1003"
ASSISTANT = WORDS.index("assistant")
_pick = random.Random(0)
FILLER = [_pick.randrange(FIRST_WORD, FIRST_WORD + BASE) for _ in range(CONTEXT)]
LOGPROBS = [-_pick.random() for _ in range(CONTEXT)]


def as_tokens(number):
    return [FIRST_WORD + digit for digit in divmod(number % BASE**2, BASE)]


def as_number(tokens):
    return (tokens[0] - FIRST_WORD) * BASE + tokens[1] - FIRST_WORD


def tokens_of(script, sample, turn):
    last = MORE if turn + 1 < len(script.turns) else RIGHT if script.right else WRONG
    return [*as_tokens(sample), *FILLER[: script.turns[turn] - 4], WORDS.index(last), EOS]


def reply(body):
    return web.Response(body=orjson.dumps(body), content_type="application/json")


class Server:
    def __init__(self, workload, begun):
        self.workload, self.begun = workload, begun
        self.engine, self.label = SimulatedEngine(workload.hardware, time.monotonic()), "default"
        self.calls = {}  # by rid, each with the labels that its tokens have had

    async def generate(self, request):
        body = orjson.loads(await request.read())
        ids, parameters = body["input_ids"], body["sampling_params"]
        if ASSISTANT in ids:
            row, turn, made = as_number(ids[2:]), ids.count(EOS), ids[::-1].index(ASSISTANT)
            sample = as_number(ids[ids.index(ASSISTANT) + 1 :]) if turn else parameters["sampling_seed"] % BASE**2
            tokens = tokens_of(self.workload.script(row, sample), sample, turn)[made:]
            self.begun.setdefault(row, {})[sample] = None
        else:  # a probe
            row, sample, tokens = -1, None, [FIRST_WORD]
        done, spans = asyncio.Event(), []
        call = Call(row, (row, sample), len(ids), len(tokens), parameters["max_new_tokens"], lambda _: done.set())
        self.calls[body["rid"]] = call, spans
        self.engine.submit(call)
        try:
            await done.wait()
        finally:
            del self.calls[body["rid"]]
            self.engine.abort(call)
        self.close_span(call, spans)
        meta = {
            "finish_reason": {"type": "stop" if call.made == len(tokens) else "abort"},
            "output_token_logprobs": [(LOGPROBS[at], token, None) for at, token in enumerate(tokens[: call.made])],
            "weight_versions": spans,
        }
        text = " ".join([WORDS[token] for token in tokens[: call.made] if token != EOS])
        return reply({"text": text, "output_ids": tokens[: call.made], "meta_info": meta})

    def close_span(self, call, spans):
        spans.append({"version": self.label, "start": spans[-1]["end"] if spans else 0, "end": self.engine.made(call)})

    async def control(self, request):
        body, engine = orjson.loads(await request.read() or b"{}"), self.engine
        match request.match_info["route"]:
            case "abort_request" if body["rid"] in self.calls:
                engine.abort(self.calls[body["rid"]][0])
            case "pause_generation":
                engine.pause()
            case "continue_generation":
                engine.paused = False
            case "update_weights_from_disk":
                await asyncio.sleep(self.workload.load_seconds)
                for call, spans in self.calls.values():
                    self.close_span(call, spans)
                self.label = body["weight_version"]
            case "slow":
                engine.slowdown = body["by"]
        hardware = self.workload.hardware
        sizes = {"max_running_requests": hardware.slots, "max_total_num_tokens": hardware.memory}
        return reply({"weight_version": self.label, "max_req_input_len": CONTEXT, **sizes})

    async def loads(self, _):
        reading = self.engine.reading()
        load = {"num_running_reqs": reading.running, "num_waiting_reqs": reading.waiting}
        return reply({"loads": [load | {"num_used_tokens": reading.used_tokens}]})

    async def totals(self, _):
        counters = {name: getattr(self.engine, name) for name in ("decoded", "prefilled", "aborted")}
        return reply(counters | {"begun": [[row, list(samples)] for row, samples in self.begun.items()]})


async def serve(workload, ports):
    begun, servers = {}, []
    for port in ports:
        servers.append(server := Server(workload, begun))
        app = web.Application(client_max_size=2**26)
        app.add_routes([web.post("/generate", server.generate), web.get("/v1/loads", server.loads)])
        app.add_routes([web.get("/totals", server.totals), web.route("*", "/{route}", server.control)])
        runner = web.AppRunner(app, handler_cancellation=True, access_log=None)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", port, backlog=4096).start()
    while True:
        await asyncio.sleep(0.002)
        for server in servers:
            server.engine.advance(time.monotonic())


if __name__ == "__main__":
    uvloop.run(serve(WORKLOADS[sys.argv[1]], map(int, sys.argv[2:])))
