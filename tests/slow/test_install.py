"""The package as users install it, outside the checkout, with the real demo model."""

import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.support.docs import code_in
from tests.support.services import ROOT, attached, settings_in


def run(*command, cwd):
    result = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture
def venv(tmp_path):
    """It borrows this environment's libraries, which a .pth line does without the editable install."""
    run(sys.executable, "-m", "venv", "venv", cwd=tmp_path)
    [site] = (tmp_path / "venv/lib").glob("*/site-packages")
    return tmp_path / "venv/bin", site / "borrowed.pth"


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_copy_runs_the_demo(venv, tmp_path, origin):
    bin_folder, borrowed = venv
    source = f"git+file://{ROOT}"
    if origin == "wheel":
        run(sys.executable, "-m", "build", "--no-isolation", "--wheel", "--outdir", tmp_path, ROOT, cwd=tmp_path)
        [source] = tmp_path.glob("*.whl")
    run(bin_folder / "pip", "install", "--no-deps", source, cwd=tmp_path)
    borrowed.write_text(sysconfig.get_path("purelib"))
    assert str(tmp_path) in run(
        bin_folder / "python", "-c", "import rollout_service as r; print(r.__file__)", cwd=tmp_path
    )
    output = run(bin_folder / "rollout-service", "run", "demo", "--batches", 1, "http.port=0", cwd=tmp_path)
    assert "Batch 0: 8 groups accepted" in output


CLIENT = """
import importlib.util, sys, rollout_service
with rollout_service.launch(sys.argv[1], python=sys.argv[2]) as rollouts:
    batch = rollouts.batch(0)
    rollouts.update_weights(sys.argv[3], version=1)
    print(len(batch.samples), rollouts.status().version)
print([name for name in ("ray", "transformers", "torch", "pydantic") if importlib.util.find_spec(name)])
launch = rollout_service.launch
for call in (lambda: launch("demo"), lambda: launch("demo", python=sys.executable), lambda: rollout_service.open_run):
    try:
        call()
    except (rollout_service.ConfigError, ImportError) as error:
        print("the whole package" in str(error))
"""


@pytest.mark.parametrize("origin", ["clone", "wheel", "git"])
def test_a_trainer_needs_only_the_client(venv, tmp_path, on_cluster, fake, tiny_model, origin):
    bin_folder, _ = venv
    [command] = code_in("trainers.md", "Install only the client", "sh")
    if origin == "wheel":
        run(bin_folder / "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, "./deploy/client", cwd=ROOT)
        command = f"pip install {tmp_path}/*.whl"
    elif origin == "git":
        command = f"pip install 'git+file://{ROOT}#subdirectory=deploy/client'"
    run("sh", "-ec", f'. "{bin_folder}/activate"\n{command}\npip check', cwd=ROOT)
    settings_in(tmp_path, tiny_model, engine=attached(fake))
    output = run(bin_folder / "python", "-c", CLIENT, "config.yaml", sys.executable, tiny_model, cwd=tmp_path)
    assert output == "16 1\n[]\nTrue\nTrue\nTrue\n"
    refused = subprocess.run([bin_folder / "rollout-service", "run", "demo"], capture_output=True, text=True)
    assert (refused.returncode, "needs the whole package" in refused.stderr) == (2, True)


def test_the_reference_trainer_takes_steps_and_plots(tmp_path, tiny_model):
    reward = "rewards=[{function: regex, args: {pattern: '^w[1-4]'}}]"
    options = ["--model", tiny_model, "--steps", 8, "--lr", 3e-3, "--plot", "reward.png"]
    output = run(sys.executable, "-m", "rollout_service.trainers.grpo", "demo", reward, *options, cwd=tmp_path)
    held_out = [float(line.split()[-1]) for line in output.splitlines() if "held-out" in line]
    assert held_out[-1] > held_out[0] + 0.2
    kept = Path(output.split("The trained model is in ")[1].splitlines()[0].removesuffix("."))
    assert (kept / "model.safetensors").exists()
    assert (tmp_path / "reward.png").read_bytes().startswith(b"\x89PNG")
