"""Servers and flags with which samples would be wrong: each is set right, or refused."""

import itertools
import json
import shutil
import sys
from types import SimpleNamespace

import pytest

from rollout_service.core.messages import Weights
from rollout_service.engines.errors import EngineUnusable, Refusal
from rollout_service.engines.tokens.backend import ServedModel
from rollout_service.engines.tokens.identity import started_with
from rollout_service.engines.tokens.nccl_probe import has_rocm
from rollout_service.weights.format.files import tensors_in
from rollout_service.weights.receive.transfer import TensorTransfer
from tests.support.commands import model_with, started
from tests.support.contract import engine_of, running
from tests.support.fake_engine import FakeEngine, marked_checkpoint
from tests.support.routing_engine import LAYOUT
from tests.support.world import config_of

SPECULATION = {"speculative_algorithm": "NGRAM", "device": "cuda"}
WRONG = [
    (SPECULATION | {"device": "cpu"}, "device cpu takes the likeliest token"),
    (SPECULATION | {"device": "xpu"}, "device xpu takes the likeliest token"),
    (SPECULATION | {"attention_backend": "aiter"}, "ROCm takes the likeliest token"),
    (SPECULATION | {"speculative_accept_threshold_single": 0.9}, "threshold_single 0.9 accepts"),
    (SPECULATION | {"speculative_accept_threshold_acc": 0}, "threshold_acc 0 accepts"),
    ({"enable_hierarchical_cache": True, "hicache_storage_backend": "file"}, "hicache_storage_backend would"),
    ({"enable_lmcache": True}, "enable_lmcache would"),
]


@pytest.fixture
def fake(tiny_model):
    with FakeEngine(tiny_model) as fake:
        yield fake


@pytest.fixture
def attach(fake, tiny_model, tmp_path):
    def attach(settings, temperature=1, model=tiny_model, **engine):
        fake.model.settings |= settings
        engine |= {"kind": "sglang", "urls": [fake.url]}
        return running(model, engine, tmp_path, sampling={"temperature": temperature})

    return attach


def served_as(model_path, served_model_name=None):
    return ServedModel(label="default", path=model_path, name=served_model_name)


def folders_read(fake):
    return [body["model_path"] for route, body in fake.controls if route == "update_weights_from_disk"]


@pytest.mark.parametrize("observed", [False, True])
@pytest.mark.parametrize(("settings", "cause"), WRONG)
async def test_an_attached_server_is_refused_for_what_it_reports(attach, settings, cause, observed):
    with pytest.raises(EngineUnusable, match=cause):
        async with attach(settings, observe_only=observed) as rig:
            await rig.engine.load(Weights(0))


@pytest.mark.parametrize(
    ("settings", "temperature"),
    [
        (SPECULATION | {"speculative_accept_threshold_single": 1.0, "speculative_accept_threshold_acc": 1.0}, 1),
        (SPECULATION | {"attention_backend": "aiter", "speculative_use_rejection_sampling": True}, 1),
        (SPECULATION | {"device": "cpu"}, 0),
        ({"speculative_accept_threshold_acc": 0.5, "moe_runner_backend": "flashinfer_trtllm"}, 1),
    ],
)
async def test_settings_that_change_no_sample_are_taken(attach, settings, temperature):
    async with attach(settings, temperature) as rig:
        assert rig.info.loaded_weights == Weights(0)


@pytest.mark.parametrize(
    ("engine", "cause"),
    [
        *(({"args": settings}, cause) for settings, cause in WRONG),
        ({"args": {"speculative_algorithm": "NGRAM"}, "gpus_per_replica": 0}, "device cpu"),
        ({"args": {"--moe-runner-backend": "flashinfer_trtllm"}}, "records no routing"),
    ],
)
def test_flags_are_refused_when_the_config_is_read(engine, cause):
    with pytest.raises(ValueError, match=cause):
        config_of(engine={"kind": "sglang"} | engine, sampling={"routed_experts": True})


@pytest.mark.parametrize(
    ("deterministic", "tp", "backend", "refused"),
    [(True, 2, "nccl", True), (True, 2, "gloo", False), (True, 1, "nccl", False), (False, 2, "nccl", False)],
)
async def test_nccl_alone_is_refused_where_sglang_fixes_its_channels(attach, deterministic, tp, backend, refused):
    transfer = SimpleNamespace(_call=SimpleNamespace(rendezvous=SimpleNamespace(backend=backend), nccl=None))
    async with attach({"device": "cuda", "enable_deterministic_inference": deterministic, "tp_size": tp}) as rig:
        obstacle = TensorTransfer._obstacle(transfer, {0: rig.info})
    assert "NCCL channels" in obstacle if refused else obstacle is None


def test_speculation_is_refused_before_a_start_on_a_machine_without_gpus(tmp_path):
    with pytest.raises(EngineUnusable, match=r"engine\.args: speculative decoding on the device cpu"):
        started(tmp_path, model_with(tmp_path / "model"), gpus=0, args={"speculative-algorithm": "NGRAM"})


@pytest.mark.parametrize("hip", ["7.0", None])
async def test_an_engines_interpreter_tells_rocm_from_cuda(tmp_path, hip):
    (tmp_path / "torch.py").write_text(f"class version: hip = {hip!r}")
    server = SimpleNamespace(python=sys.executable, environment={"PYTHONPATH": str(tmp_path)})
    assert await has_rocm(server) is bool(hip)


@pytest.mark.parametrize("kind", ["sglang", "sglang_diffusion"])
@pytest.mark.parametrize("gpus", [None, 0])
def test_an_engine_on_several_nodes_must_be_attached(tiny_model, tmp_path, kind, gpus):
    with pytest.raises(ValueError, match=r"nnodes.*engine\.urls"):
        engine_of(tiny_model, {"kind": kind, "gpus_per_replica": gpus, "args": {"--nnodes": 2}}, tmp_path)


@pytest.mark.parametrize(
    ("settings", "flag", "values"),
    [
        ({"experts": LAYOUT}, "moe-runner-backend", ["triton"]),
        ({"experts": LAYOUT, "args": {"moe_runner_backend": "auto"}}, "moe-runner-backend", ["triton"]),
        ({"experts": LAYOUT, "args": {"moe_runner_backend": "deep_gemm"}}, "moe-runner-backend", ["deep_gemm"]),
        ({"experts": LAYOUT, "args": {"moe_a2a_backend": "deepep"}}, "moe-runner-backend", []),
        ({}, "moe-runner-backend", []),
        ({"args": SPECULATION}, "max-running-requests", ["512"]),
        ({"args": SPECULATION, "concurrency": 100}, "max-running-requests", ["100"]),
        ({"args": SPECULATION | {"max_running_requests": 8}}, "max-running-requests", ["8"]),
        ({}, "max-running-requests", []),
    ],
)
def test_gpu_defaults_that_do_not_suit_are_replaced(tmp_path, monkeypatch, settings, flag, values):
    monkeypatch.setenv("SGLANG_SIMULATE_ACC_LEN", "3")
    words, environment, _ = started(tmp_path, model_with(tmp_path / "model"), **settings)
    assert [words[index + 1] for index, word in enumerate(words) if word == f"--{flag}"] == values
    assert "SGLANG_SIMULATE_ACC_LEN" not in environment


async def test_a_copy_of_the_model_under_another_name_is_used_as_it_is(attach, tiny_model, tmp_path):
    async with attach({"model_path": str(shutil.copytree(tiny_model, tmp_path / "copy"))}) as rig:
        assert rig.info.loaded_weights == Weights(0)


@pytest.mark.parametrize(
    ("served", "same"),
    [
        ({"model_path": "/elsewhere/qwen3-8b/"}, True),
        ({"model_path": "Qwen/Qwen3-8B"}, True),
        ({"model_path": "/cache/models--Qwen--Qwen3-8B/snapshots/0a1b"}, True),
        ({"model_path": "/elsewhere/model", "served_model_name": "Qwen3-8B"}, True),
        ({"model_path": "Qwen/Qwen3-8B-Base"}, False),
        ({"model_path": "/elsewhere/Qwen3-8B/step-100"}, False),
    ],
)
def test_a_folder_that_only_the_server_sees_is_known_by_its_whole_name(tmp_path, served, same):
    assert started_with(served_as(**served), str(model_with(tmp_path / "Qwen3-8B"))) is same


@pytest.mark.parametrize("visible", [True, False])
async def test_a_server_with_other_weights_is_given_the_models_first(attach, fake, tiny_model, tmp_path, visible):
    other = marked_checkpoint(tiny_model, tmp_path / "trained" / tiny_model.name, 7)
    fake.model.load(other)
    async with attach({"model_path": str(other) if visible else "/elsewhere/step-7"}) as rig:
        assert rig.info.loaded_weights is None
        await rig.engine.load(Weights(0))
        assert set((await rig.sample()).logprobs) == {-0.5}
        assert (await rig.engine.connect()).loaded_weights == Weights(0)
    assert folders_read(fake) == [str(tiny_model)]


async def test_a_server_that_comes_back_with_other_weights_is_no_longer_trusted(attach, fake):
    async with attach({}) as rig:
        fake.model.settings["model_path"] = "/elsewhere/step-7"
        assert (await rig.engine.connect()).loaded_weights is None


@pytest.mark.parametrize("observed", [False, True])
async def test_other_weights_that_cannot_be_replaced_are_refused(attach, fake, observed):
    fake.model.load = lambda path: open("/elsewhere/missing").close()
    async with attach({"model_path": "/elsewhere/step-7"}, observe_only=observed) as rig:
        with pytest.raises(EngineUnusable, match=r"serves /elsewhere/step-7.*--served-model-name"):
            await rig.engine.load(Weights(0))


async def test_an_observed_server_may_have_the_trainers_checkpoint(attach, fake):
    fake.label = "3"
    async with attach({"model_path": "/elsewhere/step-3", "model_type": "llama"}, observe_only=True) as rig:
        with pytest.raises(Refusal, match="has the weight label"):
            await rig.engine.load(Weights(0))
        await rig.engine.load(Weights(3, origin="label", fingerprint="3"))
        assert set((await rig.sample()).versions) == {3}


@pytest.mark.parametrize("label", ["default", "another run's"])
async def test_another_architecture_is_refused_and_left_alone(attach, fake, tiny_model, tmp_path, label):
    fake.label = label
    deeper = json.loads((tiny_model / "config.json").read_text()) | {"num_hidden_layers": 99}
    for served, cause in [
        ({"model_path": str(model_with(tmp_path / "deeper", **deeper))}, "its num_hidden_layers is 99"),
        ({"model_path": "/elsewhere/m", "model_type": "gemma3", "architectures": ["Gemma3"]}, "model_type is gemma3"),
    ]:
        with pytest.raises(EngineUnusable, match=cause):
            await attach(served).__aenter__()
    assert fake.controls == []


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        *((json.dumps(settings), cause) for settings, cause in WRONG),
        ("speculative-algorithm: NGRAM\ndevice: cpu", "device cpu"),
        ("speculative-algo: NGRAM", "write its whole name, as in speculative_algorithm"),
        ("nnodes: 2", "on one node"),
        ("- tp", "must hold SGLang's flags"),
        (None, "args.config: cannot read"),
    ],
)
def test_flags_in_sglangs_own_config_file_are_refused_too(tmp_path, content, cause):
    if content:
        (tmp_path / "flags.yaml").write_text(content)
    with pytest.raises(ValueError, match=cause):
        config_of(engine={"kind": "sglang", "args": {"config": str(tmp_path / "flags.yaml")}})


def test_flags_in_that_file_count_unless_args_replace_them(tmp_path):
    file = tmp_path / "flags.yaml"
    file.write_text("host: 0.0.0.0\ntp-size: 2\nenable-lmcache: false\nmoe-runner-backend: deep_gemm\nnnodes: 2")
    args = {"config": str(file), "nnodes": 1}
    assert config_of(engine={"kind": "sglang", "args": args}).engine.gpus_wanted == 2
    words, _, _ = started(tmp_path, model_with(tmp_path / "model"), experts=LAYOUT, args=args)
    after = dict(itertools.pairwise(words))
    assert [after.get(flag) for flag in ("--config", "--host", "--moe-runner-backend")] == [
        str(file),
        "127.0.0.1",
        None,
    ]


def test_a_server_whose_folder_differs_in_one_tensor_was_not_started_with_the_model(tiny_model, tmp_path):
    copy = shutil.copytree(tiny_model, tmp_path / "copy")
    served = served_as(str(copy))
    for name, tensor in tensors_in([copy / "model.safetensors"]).items():
        shutil.copyfile(tiny_model / "model.safetensors", tensor.file)
        with tensor.file.open("r+b") as file:
            file.seek(tensor.start)
            file.write(b"edit")
        assert not started_with(served, str(tiny_model)), name
