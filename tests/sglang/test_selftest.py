import subprocess

from tests.support.services import BIN


def test_selftest_passes_with_no_config(sglang_version):
    command = [BIN / "rollout-service", "selftest", "engine.kind=sglang", "engine.lora.max_rank=8"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, "8 passed" in result.stdout) == (0, True), result.stdout + result.stderr
    assert f"sglang {sglang_version}" in result.stdout
