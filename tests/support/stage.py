"""A worker's episodes, without Ray or an engine: turns come straight from a script."""

import asyncio
import inspect
import json

import numpy as np

from rollout_service import wire
from rollout_service.core.messages import Generate
from rollout_service.engines.responses import Response
from rollout_service.episodes.images import EpisodeImages
from rollout_service.episodes.messages import GenerateRequest, Prompt
from rollout_service.episodes.play import Episodes
from rollout_service.episodes.sampler import Sampler
from rollout_service.model.dialogue import Dialogue
from rollout_service.model.files import inspect_model
from rollout_service.prompts.fields import with_prefix
from rollout_service.worker.results import report_of
from tests.support.routing_engine import routing_of
from tests.support.scripted_engine import Script, logprob_after
from tests.support.world import config_of


class Stage:
    """`say` is as for `Script`, or a list of turns. `before_turn` may be awaited to hold turns back."""

    def __init__(self, model, folder, say, **settings):
        self.config = config_of(model=str(model), **{"sampling": {"max_new_tokens": 200}} | settings)
        self.dialogue = Dialogue(self.config, inspect_model(str(model)))
        self.log = folder / "agents.log"
        self.episodes = Episodes(self.config, self.dialogue, agent_log=self.log, address="127.0.0.1")
        self.episodes.context = 4096
        turns = say if callable(say) else lambda context, _: say[context.count("<|im_start|>assistant") - 1]
        self.script = Script(model, turns)
        self.requests = []
        self.sampled = []
        self.before_turn = lambda: None

    def wanted(self, prompt="Go.", answer=None, prefix=None, **metadata):
        row = json.dumps({"prompt": prompt, "answer": answer, "metadata": metadata}).encode()
        row = with_prefix(row, prefix) if prefix else row
        ids = self.dialogue.opening(prompt, self.config.prompts[0], metadata.get("tools", []))
        generate = Generate(group_id=0, row=0, evaluation=None, seeds={0: 1}, lineage=0, least_version=0)
        return GenerateRequest(generate, Prompt(ids, row, "p"))

    def sampler(self, seed=1):
        wanted = self.wanted()
        return Sampler(
            wanted=wanted,
            seed=seed,
            source=self.config.prompts[0],
            sampling=self.config.sampling,
            context=self.episodes.context,
            dialogue=self.dialogue,
            images=EpisodeImages(self.episodes.image_loader, wanted, self.config.prompts[0]),
            take_turn=self.take_turn,
        )

    async def play(self, *arguments, **metadata):
        """The sample, as a trainer gets it."""
        wanted = self.wanted(*arguments, **metadata)
        self.episode = await self.episodes.play(wanted, 1, self.take_turn)
        return self.sample_of(self.episode, wanted)

    def sample_of(self, episode, wanted):
        mask = self.config.mask_truncated
        self.scored, payload = report_of(episode, wanted, 0, mask_truncated=mask, reward_seconds=0)
        sample = wire.decode_sample(payload.sample)
        if not len(sample.prompt_ids):
            sample.prompt_ids = wanted.prompt.ids
        return sample

    async def take_turn(self, request):
        self.requests.append(request)
        if inspect.isawaitable(waiting := self.before_turn()):
            await waiting
        await asyncio.sleep(0)
        context = request.prompt_ids.tolist()
        ids = self.script.turn(context, request.seed)
        limit = request.sampling.max_new_tokens
        ends = (end for end in range(1, len(ids)) if self._has_stopped(ids[:end], request.sampling.stop))
        ids = ids[: next(ends, len(ids))]
        finish_reason, ids = ("length" if len(ids) > limit else "stop"), ids[:limit]
        text = self.script.tokenizer.decode(ids)
        for stop in request.sampling.stop:
            text = text.partition(stop)[0]
        self.sampled.append((tuple(context), tuple(ids)))
        return Response(
            ids=np.array(ids, np.int32),
            logprobs=np.array([logprob_after(context + ids[:index]) for index in range(len(ids))], np.float32),
            versions=np.zeros(len(ids), np.int32),
            oldest_version=0,
            text=text,
            finish_reason=finish_reason,
            routed_experts=routing_of([*context, *ids][:-1], 0)[request.routed_from :],
        )

    def text(self, ids):
        return self.script.tokenizer.decode(list(ids), skip_special_tokens=False)

    def _has_stopped(self, ids, stops):
        return any(stop in self.text(ids) for stop in stops)
