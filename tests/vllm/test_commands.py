import subprocess

import pytest

from rollout_service.engines.errors import EngineUnusable
from tests.support.contract import running
from tests.support.services import BIN


def test_selftest_passes_with_no_config(engine):
    command = [BIN / "rollout-service", "selftest", "engine.kind=vllm", "engine.lora.max_rank=8"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, "9 passed" in result.stdout) == (0, True), result.stdout + result.stderr
    assert "vllm 0.35.0" in result.stdout


@pytest.mark.parametrize(
    ("args", "words"),
    [
        ({"no_such_flag": 1}, "(?s)--no-such-flag.*engine.args has a flag that this vLLM does not know"),
        ({"kv_cache_memory_bytes": 2**17}, "(?s)The cause: ValueError: .*KV cache.*Lower engine.args.max_model_len"),
    ],
)
async def test_a_failed_start_names_its_cause(engine, tiny_model, tmp_path, args, words):
    with pytest.raises(EngineUnusable, match=words):
        async with running(tiny_model, engine | {"args": args}, tmp_path):
            pass
