"""A fake engine with routed experts. As SGLang does, it gives all of a request's rows as of the weights at its end."""

import base64
import json

import numpy as np
from aiohttp import web

from rollout_service.model.architecture import ExpertLayout
from tests.support.fake_engine import FakeEngine, marked_checkpoint

LAYOUT = ExpertLayout(layers=2, top_k=2, experts=256)


def routing_of(ids, markers):
    """A row for each input, which names its position, its token, and the weights that read it."""
    ids = np.asarray(ids)
    # A layer's two experts come from different halves, since a token never goes to one twice.
    columns = [np.arange(len(ids)) % 128, 128 + ids % 128, ids // 128, 128 + np.broadcast_to(markers, len(ids))]
    return np.stack(columns, 1).reshape(-1, 2, 2)


def expected_routing(sequence):
    """A token is read by the weights that make the next sampled one. Versions must be their markers."""
    ids = np.concatenate([sequence.prompt_ids, sequence.response_ids])
    sampled = np.flatnonzero(sequence.versions >= 0)
    readers = sampled[np.searchsorted(sampled + len(sequence.prompt_ids), np.arange(len(ids) - 1), side="right")]
    return routing_of(ids[:-1], sequence.versions[readers])


def as_moe(model, folder, **layout):
    """A copy whose config.json names experts."""
    folder = marked_checkpoint(model, folder, 0)
    for file in model.glob("*.*"):
        if not (folder / file.name).exists():
            (folder / file.name).write_bytes(file.read_bytes())
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"num_experts": 256, "num_experts_per_tok": 2} | layout))
    return folder


class RoutingEngine(FakeEngine):
    def __init__(self, path, **options):
        super().__init__(path, **options)
        self.model.settings["enable_return_routed_experts"] = True
        self.garble_routing = lambda routing: routing

    async def generate(self, request):
        body = await request.json()
        response = await super().generate(request)
        if not body.get("return_routed_experts"):
            return response
        reply = json.loads(response.text)
        routing = routing_of([*body["input_ids"], *reply["output_ids"]][:-1], self.model.marker)
        routing = self.garble_routing(routing[body["routed_experts_start_len"] :])
        reply["meta_info"]["routed_experts"] = base64.b64encode(routing.astype("<i4").tobytes()).decode()
        return web.json_response(reply)
