"""vLLM's config, command line and backend, without a server. tests/vllm has the real one."""

import dataclasses
import json
import subprocess
import sys

import numpy as np
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from rollout_service.config.sampling import SamplingConfig
from rollout_service.engines.api import Keys
from rollout_service.engines.errors import EngineFault, EngineUnusable, Refusal
from rollout_service.engines.tokens.backend import SegmentRequest
from rollout_service.engines.vllm.backend import VllmBackend
from rollout_service.engines.vllm.command import PLUGIN_FOLDER, diagnose, server_command
from rollout_service.engines.vllm.settings import ServerSettings
from rollout_service.errors import ConfigError
from tests.support.contract import PROMPT, engine_of
from tests.support.world import config_of

EXTENDED = {"logprobs_mode": "processed_logprobs", "worker_extension_cls": "rollout_vllm.worker.Extension"}
REPORTED = {
    "logprobs_mode": "raw_logprobs",
    "max_model_len": 1024,
    "max_num_seqs": 8,
    "kv_cache_size_tokens": 4096,
    "tensor_parallel_size": 1,
    "pipeline_parallel_size": 1,
    "device": "cuda",
}
LORA = {"max_lora_rank": 16, "max_cpu_loras": 8, "target_modules": None}
REFUSED = (ConfigError, ValueError)


@pytest.fixture
def spec_of(tiny_model, tmp_path):
    def spec_of(engine=None, gpus=0, **others):
        spec = engine_of(tiny_model, {"kind": "vllm"} | (engine or {}), tmp_path, **others).spec
        return dataclasses.replace(spec, gpus=gpus)

    return spec_of


@pytest.mark.parametrize(
    ("args", "words"),
    [
        ({"logprobs-mode": "raw_logprobs"}, "sets logprobs_mode itself"),
        ({"--host": "localhost", "middleware": "a.B"}, "sets host, middleware itself"),
        ({"no_enable_lora": True}, "sets enable_lora itself"),
        ({"logprobs_mo": "raw_logprobs"}, "only the start of a flag"),
        ({"speculative_config": {"method": "ngram"}}, "args.speculative_config"),
        ({"speculative-config.method": "ngram"}, "args.speculative_config"),
        ({"logits_processors": ["a:B"]}, "args.logits_processors"),
        ({"masked_token_ids": [5]}, "args.masked_token_ids"),
        ({"kv_offloading_size": 4}, "KV cache of old weights"),
        ({"dp": 2}, "args.data_parallel_size"),
        ({"load_format": "dummy"}, "random weights"),
        ({"config": "flags.yaml"}, "args.config"),
        ({"nnodes": 2}, "args.nnodes"),
        ({"tp": 2, "tensor-parallel-size": 2}, "twice"),
        ({"max_model_len": "long"}, "args.max_model_len"),
        ({"hf_overrides": "{"}, "args.hf_overrides"),
    ],
)
def test_a_flag_that_would_break_a_promise_is_refused_by_name(args, words):
    with pytest.raises(REFUSED, match=words):
        config_of(engine={"kind": "vllm", "args": args})


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"sampling": {"temperature": 0.001}}, "temperature is 0.001"),
        ({"evaluations": [{"name": "e", "path": "e.jsonl", "sampling": {"temperature": 3}}]}, "temperature is 3"),
        ({"sampling": {"routed_experts": True}}, "routed_experts"),
        ({"engine": {"kind": "vllm", "lora": {"max_rank": 600}}}, "lora.max_rank"),
        ({"engine": {"kind": "vllm", "gpus_per_replica": 2, "args": {"tp": 4}}}, "uses 4 GPUs"),
    ],
)
def test_a_setting_that_vllm_cannot_honour_is_refused_by_name(settings, words):
    with pytest.raises(REFUSED, match=words):
        config_of(**{"engine": {"kind": "vllm"}} | settings)


@pytest.mark.parametrize(("given", "tokens"), [(4096, 4096), ("32k", 32000), ("32K", 32768), ("auto", None)])
def test_the_context_is_read_as_vllm_reads_it(given, tokens):
    assert config_of(engine={"kind": "vllm", "args": {"max-model-len": given}}).engine.context_length == tokens


def test_the_gpus_and_the_parallel_sizes_follow_from_each_other(spec_of, tiny_model):
    assert config_of(engine={"kind": "vllm", "args": {"tp": 2, "pp": 2}}).engine.gpus_wanted == 4
    flags = server_command(spec_of({"gpus_per_replica": 8, "args": {"pp": 2}}, gpus=8), str(tiny_model)).flags
    assert (flags["tensor-parallel-size"], "enforce-eager" in flags) == (4, False)
    assert server_command(spec_of(gpus=0.5), str(tiny_model)).flags["gpu-memory-utilization"] == 0.45


def test_a_false_flag_is_said_and_a_rank_is_rounded_up(spec_of, tiny_model):
    args = {"enable_prefix_caching": False, "kernel_config.enable_jit_warmup": False, "device": "cpu"}
    flags = server_command(spec_of({"args": args, "lora": {"max_rank": 4}}), str(tiny_model)).flags
    assert (flags["no-enable-prefix-caching"], flags["kernel-config.enable_jit_warmup"]) == (True, "false")
    assert (flags["max-lora-rank"], flags["host"], "device" in flags) == (8, "127.0.0.1", False)


def test_the_plugin_starts_no_server_without_a_key():
    command = [sys.executable, "-m", "rollout_vllm"]
    result = subprocess.run(command, env={"PYTHONPATH": str(PLUGIN_FOLDER)}, capture_output=True, text=True)
    assert (result.returncode, "Set VLLM_API_KEY" in result.stderr) == (1, True)


def test_a_diagnosis_skips_the_errors_that_only_point_to_the_cause():
    log = (
        "ModuleNotFoundError: No module named 'torchcodec'\n"
        "(EngineCore pid=1) ValueError: No available memory for the cache blocks.\n"
        "(APIServer pid=2) RuntimeError: Engine core initialization failed. See root cause above.\n"
    )
    cause, advice = diagnose(log).splitlines()
    assert cause == "The cause: ValueError: No available memory for the cache blocks."
    assert "engine.gpus_per_replica" in advice
    assert diagnose("RuntimeError: an earlier load was refused\nINFO all is well") is None


@pytest.mark.parametrize(
    ("sampling", "right_on"),
    [
        ({}, {"raw", "processed", "extended"}),
        ({"temperature": 0, "top_p": 0.5}, {"raw", "processed", "extended"}),
        ({"temperature": 0.7}, {"processed", "extended"}),
        ({"top_k": 5}, {"raw", "extended"}),
        ({"temperature": 0.7, "top_p": 0.9}, {"extended"}),
    ],
)
def test_a_server_is_used_only_where_its_log_probs_are_ours(spec_of, sampling, right_on):
    servers = {
        "raw": {},
        "processed": {"logprobs_mode": "processed_logprobs"},
        "extended": EXTENDED,
        "logits": EXTENDED | {"logprobs_mode": "processed_logits"},
    }
    evaluation = {"name": "e", "path": "e.jsonl", "sampling": {"temperature": 1} | sampling}
    for spec in (spec_of(sampling=sampling), spec_of(evaluations=[evaluation])):
        usable = {name for name, own in servers.items() if not ServerSettings(REPORTED | own).why_unusable(spec)}
        assert usable == right_on


@pytest.mark.parametrize(
    "changes",
    [
        {"lora_config": None},
        {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": False},
        {"lora_config": LORA | {"max_lora_rank": 8}},
        {"lora_config": LORA | {"max_cpu_loras": 1}},
        {"lora_config": LORA | {"target_modules": ["o_proj"]}},
        {"multimodal_config": {"language_model_only": True}},
    ],
)
def test_a_server_that_would_skip_or_lose_an_adapter_is_refused(spec_of, changes):
    spec, good = spec_of({"lora": {"max_rank": 16}}), REPORTED | {"lora_config": LORA}
    good["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = True
    assert ServerSettings(good).why_unusable(spec) is None
    assert "engine.lora" in ServerSettings(good | changes).why_unusable(spec)


def test_what_a_server_cannot_do_comes_with_the_way_out(spec_of):
    plain = ServerSettings(REPORTED | {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}).capabilities(spec_of())
    assert ("rollout_vllm" in plain.no_tensors, "enable_sleep_mode" in plain.no_release) == (True, True)
    assert (plain.no_folders, plain.ranks, plain.memory) == (None, 4, 4096)
    ours = REPORTED | {"weight_transfer_config": {"backend": "rollout"}, "enable_sleep_mode": True}
    able = ServerSettings(ours).capabilities(spec_of())
    assert (able.no_tensors, able.no_release) == (None, None)
    quantized = ServerSettings(ours | {"quantization": "fp8"}).capabilities(spec_of())
    assert ("fp8" in quantized.no_tensors, "fp8" in quantized.no_folders) == (True, True)


def reply_of(ids, logprobs):
    content = [{"token_id": token, "logprob": logprob} for token, logprob in logprobs.items()]
    spans = [{"version": "default", "start": 0, "end": len(ids)}]
    choice = {"finish_reason": "length", "token_ids": ids, "logprobs": {"content": content}, "weight_versions": spans}
    return {"choices": [choice]}


@pytest.fixture
async def backend_of(spec_of):
    """Makes a backend whose server has a fixed reply for each route, and answers 404 on the others."""
    opened = []

    async def backend_of(replies, **settings):
        async def answer(request):
            reply = replies.get(request.path.strip("/"))
            return web.Response(status=200 if reply is not None else 404, text=json.dumps(reply))

        app = web.Application()
        app.router.add_route("*", "/{route:.*}", answer)
        server = TestServer(app, host="127.0.0.1")
        await server.start_server()
        opened.append((server, VllmBackend(spec_of(**settings), f"http://127.0.0.1:{server.port}", Keys())))
        return opened[-1][1]

    yield backend_of
    for server, backend in opened:
        backend.api.close()
        await server.close()


@pytest.mark.parametrize(
    ("reply", "words"),
    [
        (reply_of([5], {5: -9999.0}), "not finite"),
        (reply_of([5], {5: 0.5}), "above 0"),
        (reply_of([5, 6], {5: -1.0, 7: -1.0}), "other tokens"),
        (reply_of([2**40], {2**40: -1.0}), "malformed"),
        ({"choices": []}, "malformed"),
    ],
)
async def test_a_reply_that_cannot_be_right_is_the_engines_fault(backend_of, reply, words):
    backend = await backend_of({"inference/v1/generate": reply})
    with pytest.raises(EngineFault, match=words):
        await backend.generate(SegmentRequest(id="a", context=PROMPT, max_new_tokens=2, sampling=SamplingConfig()))


async def test_images_are_refused_by_name(backend_of):
    backend = await backend_of({})
    request = SegmentRequest(id="a", context=PROMPT, max_new_tokens=2, sampling=SamplingConfig(), images=[b"png"])
    for call in (backend.generate(request), backend.score(np.arange(3), 1, [b"png"], None)):
        with pytest.raises(Refusal, match="vllm takes no images"):
            await call


async def test_a_server_without_the_control_routes_is_told_how_to_get_them(backend_of):
    with pytest.raises(EngineUnusable, match="VLLM_SERVER_DEV_MODE=1"):
        await (await backend_of({})).served_model()


async def test_an_extension_that_has_no_effect_is_found_out(backend_of):
    sections = {f"{name}_config": {} for name in ("cache", "parallel", "scheduler", "device", "load")}
    replies = {
        "server_info": {"vllm_env": {}, "vllm_config": sections | {"model_config": REPORTED | EXTENDED}},
        "wake_up": {},
        "resume": {},
        "inference/v1/generate": reply_of([5], {5: 0.0}),
    }
    backend = await backend_of(replies, sampling={"top_p": 0.9})
    await backend.inspect()
    with pytest.raises(EngineUnusable, match="in spite of our extension"):
        await backend.make_ready(weights_known=True)
