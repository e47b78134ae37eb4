"""An engine that answers with canned replies, so that only the service's own cost is left to measure."""

import asyncio
import contextlib
import json
import random
import subprocess
import sys

from aiohttp import web

from tests.support.words import EOS, FIRST_WORD, WORDS


def canned_reply(pick, mean_tokens):
    ids = [pick.randrange(FIRST_WORD, len(WORDS)) for _ in range(pick.randint(1, 2 * mean_tokens - 3))] + [EOS]
    meta = {
        "finish_reason": {"type": "stop", "matched": EOS},
        "output_token_logprobs": [[-pick.random(), token, None] for token in ids],
        "weight_versions": [{"version": "LABEL", "start": 0, "end": len(ids)}],
    }
    return json.dumps(
        {"text": " ".join(WORDS[token] for token in ids[:-1]), "output_ids": ids, "meta_info": meta}
    ).encode()


def application(mean_tokens, seconds):
    pick, info = random.Random(0), {"weight_version": "default", "max_running_requests": 64}
    replies = [canned_reply(pick, mean_tokens).split(b"LABEL") for _ in range(512)]
    pick.seed()  # engines in step would give a group equal replies, and so have it rejected

    async def answer(request):
        body = json.loads(await request.read() or "{}")
        if request.path == "/generate":
            await asyncio.sleep(seconds)
            return web.Response(body=info["weight_version"].encode().join(pick.choice(replies)))
        info["weight_version"] = body.get("weight_version", info["weight_version"])
        return web.json_response(info)

    app = web.Application()
    app.add_routes([web.route("*", "/{route}", answer)])
    return app


@contextlib.contextmanager
def instant_engine(port, mean_tokens, seconds=0):
    arguments = map(str, (port, mean_tokens, seconds))
    with subprocess.Popen([sys.executable, "-m", "tests.bench.instant_engine", *arguments]) as process:
        try:
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()


if __name__ == "__main__":
    web.run_app(
        application(int(sys.argv[2]), float(sys.argv[3])),
        host="127.0.0.1",
        port=int(sys.argv[1]),
        access_log=None,
        print=None,
    )
