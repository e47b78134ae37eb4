import pytest

from rollout_service import ConfigError
from rollout_service.cli.check import check
from rollout_service.config.loading import load_config
from tests.support.services import settings_in


def engine_of(text):
    return load_config({"model": "m", "prompts": "p.txt", "rewards": "math"}, [f"engine={{{text}}}"]).engine


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("gpus: 4", r"engine.gpus: expected a list .* \[4, 5, 6, 7\]"),
        ("gpus: '4,5'", "expected a list"),
        ("gpus: [-1]", "engine.gpus.0: .*greater than or equal to 0"),
        ("gpus: [4, 4]", "names a GPU twice"),
        ("gpus: [4, 5], replicas: 3", "3 replicas with 1 GPUs each need 3, but gpus names 2"),
        ("gpus: [4, 5], replicas: 3, gpus_per_replica: 0.6", "need 3, but gpus names 2"),
        ("gpus: [4], gpus_per_replica: 0", "no use on a CPU"),
        ("kind: sglang, gpus: [4], args: {device: cpu}", "no use on a CPU"),
        ("kind: sglang, gpus: [4], urls: ['http://127.0.0.1:1']", "urls are already running"),
        ("kind: sglang, gpus: [4, 5], args: {tp: 4}", "4 GPUs each need 4, but gpus names 2"),
        ("kind: sglang, gpus_per_replica: 4, args: {tp: 4, dp: 2}", r"tp_size 4 \* dp_size 2 in args .* 8 GPUs"),
        ("kind: sglang, gpus_per_replica: 4, args: {pp_size: 5}", "at least 5 GPUs"),
        ("kind: sglang, gpus_per_replica: 0.5, args: {dp: 2}", "at least 2 GPUs, but gpus_per_replica is 0.5"),
        ("kind: sglang, gpus_per_replica: 4, args: {attn_dp_size: 3}", "size 3 must divide .* which is 4"),
        ("kind: sglang, args: {attn_dp_size: 2, dp: 2}", "cannot combine"),
        ("kind: sglang, args: {tp: 2, tensor-parallel-size: 4}", "tp_size two values"),
        ("kind: sglang, args: {dp: 0}", "args.dp_size must be a whole number"),
        ("kind: sglang, args: {tp: true}", "args.tp_size must be a whole number"),
        ("kind: sglang, args: {base_gpu_id: 4}", "remove args.base_gpu_id, and choose them with gpus"),
        ("kind: sglang, args: {context_length: long}", "args.context_length must be a whole number"),
        ("kind: sglang, args: {json_model_override_args: '{'}", "not valid JSON"),
        (
            "kind: sglang_diffusion, gpus_per_replica: 2, args: {num-gpus: 4}",
            "num_gpus is 4, but gpus_per_replica is 2",
        ),
    ],
)
def test_what_does_not_add_up_is_refused_by_name(text, message):
    with pytest.raises(ConfigError, match=message):
        engine_of(text)


@pytest.mark.parametrize(
    ("text", "gpus"),
    [
        ("gpus: [4], replicas: 2, gpus_per_replica: 0.5", 0.5),
        ("kind: sglang, args: {tensor_parallel_size: 2, --data-parallel-size: '2', pipeline-parallel-size: 2}", 8),
        ("kind: sglang, args: {attention_data_parallel_size: 4}", 4),
        ("kind: sglang, args: {tp: 4, dp: 4, enable_dp_attention: true}", 4),
        ("kind: sglang, urls: ['http://127.0.0.1:1'], args: {tp: 16, nnodes: 2}", 0),
        ("kind: sglang, args: {tp: null, pp_max_micro_batch_size: 8, moe_dp_size: 1}", 1),
        ("kind: sglang, gpus_per_replica: 0, args: {tp: 2}", 0),
        ("kind: sglang, args: {tp: 2, device: cpu}", 0),
        ("kind: sglang, urls: ['http://127.0.0.1:1'], args: {tp: 2}", 0),
        ("kind: sglang_diffusion, args: {num_gpus: 4, tp_size: 2}", 4),
        ("kind: 'my.py:Policy', args: {tp: 2}", 1),
    ],
)
def test_the_gpus_of_an_engine_follow_from_its_flags(text, gpus):
    assert engine_of(text).gpus_wanted == gpus


@pytest.fixture
def checked(tmp_path, tiny_model, capsys, caplog, monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)

    def checked(**engine):
        caplog.clear()
        settings = settings_in(
            tmp_path, tiny_model, rows=2, rewards=["exact_match"], engine={"kind": "sglang"} | engine
        )
        check(load_config(settings))
        return capsys.readouterr().out + caplog.text

    return checked


def test_check_gives_the_engines_gpus_and_those_left_idle(checked):
    output = checked(gpus=[4, 5, 6], args={"tp": 2})
    assert "Engines: 1 with 2 GPUs each, from [4, 5, 6]" in output
    assert "1 of the 3 GPUs in engine.gpus will be idle" in output
    assert "idle" not in checked(gpus=[4, 5], replicas=2)


@pytest.mark.parametrize(
    ("args", "idle"), [({"tp": 2}, 2), ({"pp": 3}, 1), ({"tp": 2, "base_gpu_id": 2}, 2), ({"dp": 2}, 0)]
)
def test_sizes_that_leave_gpus_idle_still_run(checked, args, idle):
    said = checked(gpus_per_replica=4, args=args)
    assert f"{idle} of each engine's 4 GPUs will be idle" in said if idle else "be idle" not in said


def test_gpus_cannot_be_chosen_in_a_cluster(checked, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "127.0.0.1:1")
    with pytest.raises(ConfigError, match=r"engine\.gpus is for one machine"):
        checked(gpus=[0])


def test_check_takes_the_context_from_the_engines_flags(checked):
    with pytest.raises(ConfigError, match="exceed the context of 10"):
        checked(args={"context-length": 10})
    with pytest.raises(ConfigError, match="exceed the context of 11"):
        checked(args={"json_model_override_args": '{"max_position_embeddings": 11}'})
    assert "the context is 32768, but the model's is" in checked(args={"context_length": "32Ki"})
    assert "taken as 32000 tokens" in checked(urls=["http://127.0.0.1:1"], args={"context_length": "32k"})
