"""verl's real trainer, with a service that the adapter launches from verl's own config."""

import contextlib
import json
import subprocess
import sys

import psutil
import pyarrow.parquet as pq
import pytest

import rollout_service
from rollout_service.usercode import lifeline
from tests.support.docs import code_in
from tests.support.services import MARK, ROOT, eventually
from tests.verl.runs import TOLERANCE, A, Verl, column, gaps_of, launching, logged_in, on_loopback, verl_python

ON_POLICY = {"+rollout_service.settings.batch.max_staleness": 0}


def processes_of(verl):
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            found += [process] if process.environ().get(MARK) == verl.mark else []
    return found


def test_the_guide_trains(tiny_model, tmp_path):
    (tmp_path / "deploy").symlink_to(ROOT / "deploy")
    script = "".join(code_in("verl.md", "From verl in ten minutes", "sh")).rstrip()
    script = script.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(tiny_model))
    # This model's words are w0 to w1016, so it is seldom right by chance.
    script = script.replace('re.findall(r"\\d+", solution_str)[:1] == [ground_truth]', "solution_str < 'w2'")
    script += " trainer.logger=file trainer.total_training_steps=4 +rollout_service.settings.batch.max_staleness=0"
    variables = on_loopback(tmp_path) | {"VERL": verl_python(), "ROLLOUTS": sys.executable}
    done = subprocess.run(["bash", "-ec", script], cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, (done.stdout + done.stderr)[-6000:]
    logged = logged_in(tmp_path)
    assert [step for step, metrics in logged.items() if "val-core/test/reward/mean@4" in metrics] == [0, 2, 4]
    assert column(logged, "val-aux/test/prompts") == [80] * 3
    assert max(gaps_of(logged)) < TOLERANCE
    assert column(logged, "critic/score/mean") == pytest.approx(column(logged, "service/reward_after_filter"))
    assert min(column(logged, "service/acceptance_rate")) < 1


def test_it_learns_at_another_temperature_and_goes_on_after_a_kill(tiny_model, tmp_path):
    changes = {
        f"{A}.rollout.temperature": 0.7,
        f"{A}.actor.use_kl_loss": True,
        "algorithm.filter_groups.enable": True,
        "algorithm.filter_groups.metric": "acc",
        "trainer.total_training_steps": 1000,
        "trainer.save_freq": 4,
        "+rollout_service.settings.budget.on_exhausted": "fill",  # once it has learnt, every sample is right
        "+rollout_service.settings.budget.max_resubmissions": 8,
        "trainer.rollout_data_dir": "dump",
    }
    verl = Verl(tmp_path, tiny_model, launching(tmp_path, **ON_POLICY, **changes)).start()
    try:
        verl.wait_for_step(5)
    finally:
        lifeline.kill(verl.process)
    eventually(lambda: not processes_of(verl))
    before = verl.logged
    saved = int((tmp_path / "checkpoints/latest_checkpointed_iteration.txt").read_text())
    verl.overrides["trainer.total_training_steps"] = saved + 4
    after = verl.train()
    eventually(lambda: not processes_of(verl))

    assert list(after) == [saved + 1, saved + 2, saved + 3, saved + 4]
    assert max(gaps_of(before) + gaps_of(after)) < TOLERANCE
    rewards = column(before | after, "service/reward_before_filter")
    assert rewards[-1] > rewards[0] + 0.3
    assert not column(after, "rollout_corr/rollout_is_mean")
    [run_dir] = (tmp_path / "checkpoints/rollout_service").iterdir()
    steps = rollout_service.open_run(run_dir).steps().to_pandas()
    assert saved in list(steps[steps.rewound].step)
    assert list(steps[~steps.rewound].step)[: saved + 4] == list(range(saved + 4))
    dumped = json.loads((tmp_path / "dump/1.jsonl").read_text().splitlines()[0])
    assert dumped["gts"] == "w1"


def test_a_lora_adapter_reaches_the_engines(tiny_model, tmp_path):
    changes = {f"{A}.model.lora_rank": 8, f"{A}.model.lora_alpha": 32, "trainer.total_training_steps": 6}
    logged = Verl(
        tmp_path, tiny_model, launching(tmp_path, **ON_POLICY, **changes, **{f"{A}.actor.use_kl_loss": True})
    ).train()
    assert max(gaps_of(logged)) < TOLERANCE
    assert column(logged, "actor/kl_loss")[-1] > 0.05  # the policy has left its base, so a frozen engine would show
    [run_dir] = (tmp_path / "checkpoints/rollout_service").iterdir()
    assert list(run_dir.glob("adapters/*/adapter_model.safetensors"))


def test_sglang_in_bfloat16_gets_the_weights_again_after_a_crash(tiny_model, tmp_path):
    changes = {
        f"{A}.rollout.name": "sglang",
        f"{A}.rollout.dtype": "bfloat16",
        f"{A}.rollout.max_model_len": 512,
        "reward.custom_reward_function.path": "null",  # so verl's default, which imports verl
        "trainer.total_training_steps": 12,
    }
    verl = Verl(tmp_path, tiny_model, launching(tmp_path, **ON_POLICY, **changes))
    table = pq.read_table(tmp_path / "train.parquet")
    pq.write_table(table.set_column(0, "data_source", [["openai/gsm8k"] * len(table)]), tmp_path / "train.parquet")
    verl.overrides[f"{A}.actor.entropy_coeff"] = -1  # every reward is 0, so this moves the weights
    verl.start().wait_for_step(2)
    [server] = [each for each in processes_of(verl) if "sglang.launch_server" in each.cmdline()[:4]]
    assert "--context-length 512" in " ".join(server.cmdline())
    server.kill()
    assert verl.wait() == 0, verl.output[-6000:]
    logged = verl.logged
    assert list(logged) == list(range(1, 13))
    assert column(logged, "actor/entropy")[-1] < column(logged, "actor/entropy")[0] - 1
    assert max(column(logged, "service/logprob_gap/mean")) < 0.1
