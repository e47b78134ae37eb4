"""Real models' weights through a whole service, each token compared with transformers or PEFT in float32."""

import contextlib

import peft
import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing

import rollout_service
from tests.support import families
from tests.support.live_updates import kill_the_engine
from tests.support.services import settings_in
from tests.support.torch_ranks import run_ranks

TEMPERATURE = 0.8
TOLERANCE = 1e-4


class Checked:
    """A client, and the model that each version stands for."""

    def __init__(self, client, models):
        self.client, self.models = client, models

    def send(self, model, weights=None):
        step = self.client.status().next_step
        self.client.batch(step)
        self.client.update_weights(model if weights is None else weights, version=step + 1)
        self.models[step + 1] = model

    def check(self):
        """Every batch that can be had. Returns their samples."""
        status = self.client.status()
        steps = range(status.next_step, status.version + status.max_staleness + 1)
        samples = [sample for step in steps for sample in self.client.batch(step).samples]
        for sample in samples:
            for version in set(sample.versions.tolist()):
                own = sample.versions == version
                assert sample.logprobs[own] == pytest.approx(self.expected(version, sample)[own], abs=TOLERANCE)
        newest = [sample for sample in samples if set(sample.versions) == {status.version}]
        if status.version - 1 in self.models:  # so that an update which was ignored could not pass
            assert abs(newest[0].logprobs - self.expected(status.version - 1, newest[0])).max() > 100 * TOLERANCE
        return samples

    def expected(self, version, sample):
        return families.logprobs_of(self.models[version], sample.prompt_ids, sample.response_ids, TEMPERATURE)


def settings_for(folder, start, engine, tokens=12, max_staleness=0):
    sampling = {"max_new_tokens": tokens, "temperature": TEMPERATURE}
    batch = {"groups": 2, "group_size": 2, "max_staleness": max_staleness}
    return settings_in(folder, start, engine=engine, sampling=sampling, batch=batch, filters=[])


@contextlib.contextmanager
def serving(folder, start, engine, **options):
    with rollout_service.launch(settings_for(folder, start, engine, **options)) as client:
        yield Checked(client, {0: families.trained(start, 0)})


def wrapped(model):
    """With the names that DDP, torch.compile and activation checkpointing give."""
    apply_activation_checkpointing(model, check_fn=lambda module: type(module).__name__.endswith("DecoderLayer"))
    return torch.compile(torch.nn.DataParallel(model))


def check_family(family, engine, folder):
    start = families.published(family, folder / "start")
    with serving(folder, start, engine | {"lora": {"max_rank": 8}}) as run:
        run.check()
        run.client.update_weights(families.trained(start, 0), version=0)  # as trainers do when they begin

        model = families.trained(start, 1)
        run.send(model, model.named_parameters())
        run.check()

        run.send(families.trained(start, 2), wrapped(families.trained(start, 2)))
        run.check()

        model = families.trained(start, 3)
        model.save_pretrained(folder / "trained")
        run.client.pause(release_memory=True)
        run.send(model, folder / "trained")
        run.client.resume()
        run.check()
        run.client.update_weights(wrapped(families.trained(start, 3)).named_parameters(), version=3)  # the same again

        outside_the_tower = r"(?!.*vision_tower).*\.(q_proj|v_proj|o_proj)"
        run.send(families.with_adapter(families.trained(start, 3), 4, target_modules=outside_the_tower))
        run.check()


def check_fsdp(engine, folder):
    """Two ranks shard a MoE model, and send it in many buckets."""
    start = families.published("qwen3_moe", folder / "start")
    with serving(folder, start, engine | {"lora": {"max_rank": 8}}) as run:
        for kind, version in (("adapter", 1), ("model", 2), ("parameters", 3)):
            run.check()
            run_ranks("tests.support.fsdp_sender", 2, run.client.url, start, kind, version)
            adapted = families.with_adapter(families.trained(start, 0), version)
            run.models[version] = adapted if kind == "adapter" else families.trained(start, version)
        run.check()


def check_lora(engine, folder):
    """Every form of adapter, with samples open across the updates, an engine killed, and the run resumed."""
    start = families.published("llama", folder / "start")
    engine = engine | {"lora": {"max_rank": 8, "alpha": 8}, "concurrency": 4}

    def adapted(seed, **options):
        return families.with_adapter(families.trained(start, 0), seed, **options)

    with serving(folder, start, engine, tokens=100, max_staleness=1) as run:
        run.client.update_weights(adapted(0, init_lora_weights=True), version=0)  # a new adapter changes nothing
        model = adapted(1, target_modules="all-linear")
        model.save_pretrained(folder / "adapter")
        run.send(model, folder / "adapter")
        adapted(9).save_pretrained(folder / "adapter")  # the service has its own copy
        run.check()

        run.send(adapted(2, use_rslora=True, rank_pattern={"o_proj": 2}, alpha_pattern={"layers.1.*v_proj": 20}))
        kill_the_engine()
        run.check()

        model = adapted(3, target_modules=["k_proj", "up_proj"])
        run.send(model, peft.get_peft_model_state_dict(model))
        kill_the_engine()
        run.check()

        for seed in range(4, 10):  # back to back, so that several adapters are in use at once
            model = adapted(seed, layers_to_transform=[seed % 2])
            run.send(model, model.named_parameters())
            samples = run.client.batch(seed).samples
            assert min(sample.versions.min() for sample in samples) >= seed - 1
        run.check()
        run.client.pause()  # so that the next batch is left for the resumed run to make
        run.send(adapted(10))
        assert run.client.status().groups["failed"] == 0
        assert len(list((folder / "run/adapters").iterdir())) == 2
        models = run.models

    with serving(folder, start, engine, tokens=100, max_staleness=1) as run:
        run.models = models
        run.check()
        run.client.rewind(8, models[8])
        assert {version for sample in run.check() for version in sample.versions} == {8}

        full = families.trained(start, 5)
        full.save_pretrained(folder / "full")
        run.send(full, folder / "full")
        run.check()
        run.send(families.with_adapter(families.trained(start, 5), 11))
        kill_the_engine()
        run.check()
