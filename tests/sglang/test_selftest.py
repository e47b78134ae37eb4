import subprocess

from tests.support.services import BIN


def test_selftest_passes_with_no_config(sglang_version):
    command = [BIN / "rollout-service", "selftest", "engine.kind=sglang", "engine.lora.max_rank=8"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, "9 passed" in result.stdout) == (0, True), result.stdout + result.stderr
    assert f"sglang {sglang_version}" in result.stdout


def test_selftest_compares_the_routing_of_a_tiny_moe(sglang_version):
    command = [BIN / "rollout-service", "selftest", "engine.kind=sglang", "sampling.routed_experts=true"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, "ok    routing" in result.stdout) == (0, True), result.stdout + result.stderr
