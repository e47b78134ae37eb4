import subprocess

from tests.support.live_updates import LiveUpdates
from tests.support.services import BIN


class TestLiveUpdates(LiveUpdates):
    pass


def test_the_demo_config_runs_on_sglang(sglang_version, tmp_path):
    command = [BIN / "rollout-service", "run", "demo", "engine.kind=sglang", "--batches", "1", "http.port=0"]
    result = subprocess.run([*command, f"run_dir={tmp_path}"], capture_output=True, text=True)
    assert (result.returncode, "Batch 0: 8 groups accepted" in result.stdout) == (0, True), result.stderr
    assert "server_args" in (tmp_path / "logs/engine-0.log").read_text()
