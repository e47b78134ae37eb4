"""verl's real trainer, with a service that is running already."""

import os

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

import rollout_service
from tests.support import families, forking_sglang, tiny, vision_models
from tests.support.services import Service
from tests.verl.runs import TOLERANCE, A, Verl, column, gaps_of

LOW_TOKENS = """
def parity(response_ids):
    return float((response_ids < 200).mean())
"""
# It asks one to three times, each time with a new history.
BRANCHING = """
import json, urllib.request

def ask(base_url, api_key, prompt, padding):
    question = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    messages = [{"role": "system", "content": "w7 " * padding}, *question]
    body = json.dumps({"model": "any", "messages": messages}).encode()
    headers = {"Authorization": f"Bearer {api_key}", "Content-Type": "application/json"}
    with urllib.request.urlopen(urllib.request.Request(f"{base_url}/chat/completions", body, headers)) as reply:
        return json.load(reply)["choices"][0]["message"]["content"]

def play(base_url, api_key, prompt, seed):
    replies = [ask(base_url, api_key, prompt, 1 + 70 * branch) for branch in range(1 + seed % 3)]
    return len("".join(replies)) % 7 / 7
"""


def service_for(folder, model, **changes):
    defaults = {"code": LOW_TOKENS, "batch": {"max_staleness": 0}, "http": {"linger_seconds": 0}, "filters": []}
    return Service(folder, model, **defaults | changes)


def verl_for(service, model, overrides):
    return Verl(service.folder, model, {"+rollout_service.url": service.url} | overrides)


@pytest.fixture
def sglang(tmp_path):
    python = forking_sglang.interpreter(os.environ["ROLLOUT_SGLANG_PYTHON"], tmp_path)
    return {"kind": "sglang", "dtype": "float32", "python": python}


def test_stale_batches_from_sglang_are_corrected(sglang, tiny_model, tmp_path):
    settings = {
        "engine": sglang,
        "batch": {"max_staleness": 1},
        "evaluations": [{"path": str(tmp_path / "train.jsonl"), "limit": 8}],
    }
    with service_for(tmp_path, tiny_model, **settings) as service:
        logged = verl_for(service, tiny_model, {"trainer.total_training_steps": 8, "trainer.test_freq": 4}).train()
        assert service.connect().status().version == 8
    staleness = column(logged, "training/off_policy/trajectory_staleness_worst/max")
    assert staleness == column(logged, "service/max_staleness")
    assert (staleness[0], max(staleness)) == (0, 1)
    for stale, gap, spread in zip(
        staleness, gaps_of(logged), column(logged, "rollout_corr/rollout_is_std"), strict=True
    ):
        assert (gap > 0.01, spread > 0.01) == (stale, stale)
        assert stale or gap < TOLERANCE
    assert len(column(logged, "val-core/train/reward/mean@1")) == 2


def test_routed_experts_and_a_teachers_logprobs_arrive(sglang, checkpoints, tmp_path):
    model = families.published("qwen3_moe", tmp_path / "model")
    teachers = [{"name": "big", "model": str(model), "kind": "transformers"}]
    overrides = {
        f"{A}.rollout.name": "sglang",
        f"{A}.rollout.enable_rollout_routing_replay": True,
        f"{A}.rollout.moe_load_balance_metrics_interval": 1,
        "distillation.enabled": True,
        "distillation.nnodes": 1,
        "distillation.teacher_models.teacher_model.model_path": model,
    }
    with service_for(tmp_path, model, engine=sglang, sampling={"routed_experts": True}, teachers=teachers) as service:
        logged = verl_for(service, model, overrides).train()
    assert max(gaps_of(logged)) < TOLERANCE
    # The teacher is the starting model, so a log-prob at a wrong position would show at once.
    distances = column(logged, "actor/distillation/abs_loss")
    assert distances[0] < 1e-6 < 0.01 < distances[-1]
    assert any("moe" in name for name in logged[1])


@pytest.mark.parametrize("with_agent", [False, True], ids=["one turn", "several sequences"])
def test_images_arrive_beside_prompts_without_any(tmp_path, with_agent):
    model = vision_models.save_vision_model(tmp_path / "model", "qwen3_vl")
    rows = ["Say something."] * 5  # so that in the first batch, all of a rank's rows are equally long
    for seed in range(5):
        image = {"type": "image_url", "image_url": {"url": vision_models.url_of(vision_models.picture(seed))}}
        rows.append([{"role": "user", "content": [image, {"type": "text", "text": "What is it?" + " Say." * seed}]}])
    (tmp_path / "agent.py").write_text(BRANCHING)
    settings = {"agent": {"function": f"{tmp_path}/agent.py:play"}} if with_agent else {}
    overrides = {"algorithm.use_kl_in_reward": True, "algorithm.rollout_correction.rollout_is": "token"}
    with service_for(tmp_path, model, rows=rows, shuffle=False, **settings) as service:
        logged = verl_for(service, model, overrides).train()
    assert max(gaps_of(logged)) < TOLERANCE
    assert len(set(column(logged, "prompt_length/max"))) == 3
    assert column(logged, "rollout_corr/rollout_is_mean") == pytest.approx([1] * 3, abs=TOLERANCE)
    assert column(logged, "critic/rewards/mean")[-1] < column(logged, "critic/score/mean")[-1]


def sequences_of(sample):
    return [*sample["earlier_sequences"], sample]


@pytest.mark.parametrize(
    "overrides",
    [
        # The longest sequence is over the limit of a micro-batch.
        {"algorithm.adv_estimator": "rloo", f"{A}.actor.ppo_max_token_len_per_gpu": 130},
        {
            f"{A}.actor.loss_agg_mode": "seq-mean-token-sum",
            f"{A}.actor.use_dynamic_bsz": False,
            f"{A}.actor.ppo_micro_batch_size_per_gpu": 2,
            f"{A}.rollout.log_prob_micro_batch_size_per_gpu": 4,
        },
    ],
    ids=["verl's advantages", "the service's advantages"],
)
def test_a_sample_of_several_sequences_counts_once(tiny_model, tmp_path, overrides):
    """Two mini-batches of plain gradient descent must give the weights that this test computes."""
    by_verl = "algorithm.adv_estimator" in overrides
    rate = 0.02 if by_verl else 0.002
    (tmp_path / "agent.py").write_text(BRANCHING)
    settings = {"agent": {"function": f"{tmp_path}/agent.py:play"}, "rewards": [], "history": {"tokens": True}}
    overrides = overrides | {
        f"{A}.actor.ppo_mini_batch_size": 2,
        f"{A}.actor.optim.optimizer": "SGD",
        f"{A}.actor.optim.lr": rate,
        f"{A}.actor.optim.weight_decay": 0,
        f"{A}.actor.optim.clip_grad": 1e9,
        f"{A}.actor.grad_clip": 1e9,
        f"{A}.actor.policy_loss.loss_mode": "gpg",
        f"{A}.actor.checkpoint.save_contents": "[hf_model]",
        "trainer.total_training_steps": 1,
        "trainer.save_freq": 1,
    }
    with service_for(tmp_path, tiny_model, **settings, **({} if by_verl else {"advantage": "mean"})) as service:
        logged = verl_for(service, tiny_model, overrides).train()
    assert max(gaps_of(logged)) < TOLERANCE

    table = rollout_service.open_run(tmp_path / "run").samples(0).to_pylist()
    samples = [sample for sample in table if sample["fate"] == "delivered" and not sample["rewound"]]
    assert {len(sequences_of(sample)) for sample in samples} == {1, 2, 3}
    rewards = np.array([sample["reward"] for sample in samples]).reshape(4, 4)
    advantages = (rewards - rewards.mean(1, keepdims=True)).ravel() * (4 / 3 if by_verl else 1)
    model = tiny.make_model(0)
    optimizer = torch.optim.SGD(model.parameters(), rate)
    for part in (slice(0, 8), slice(8, 16)):
        total = tokens = 0
        for sample, advantage in zip(samples[part], advantages[part], strict=True):
            for sequence in sequences_of(sample):
                ids = torch.tensor(sequence["prompt_ids"] + sequence["response_ids"])
                logprobs = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
                total -= advantage * logprobs[-len(sequence["response_ids"]) :][sequence["loss_mask"]].sum()
                tokens += sum(sequence["loss_mask"])
        optimizer.zero_grad()
        (total / (tokens if by_verl else 8)).backward()
        optimizer.step()

    def change_in(trained):
        pairs = zip(trained.parameters(), tiny.make_model(0).parameters(), strict=True)
        return torch.cat([(new - old).detach().ravel() for new, old in pairs])

    saved = tmp_path / "checkpoints/global_step_1/actor/huggingface"
    theirs = AutoModelForCausalLM.from_pretrained(saved, dtype=torch.float32)
    error = (change_in(theirs) - change_in(model)).norm() / change_in(model).norm()
    print(f"Relative error of the update: {error:.2g}")
    assert error < 1e-3


def test_a_batch_with_nothing_to_train_on_is_passed_over_and_the_end_is_saved(tiny_model, tmp_path):
    settings = {"rows": 10, "epochs": 1, "mask_truncated": True, "sampling": {"max_new_tokens": 2}}
    overrides = {"trainer.total_training_steps": 9, "trainer.save_freq": 2, "trainer.rollout_data_dir": "dump"}
    with service_for(tmp_path, tiny_model, **settings, http={"linger_seconds": 60}) as service:
        verl = verl_for(service, tiny_model, overrides)
        assert verl.start().wait() != 0
    assert "PromptsExhausted" in verl.output
    assert column(verl.logged, "service/truncated_after_filter") == [1, 1, 1]
    assert not column(verl.logged, "actor/pg_loss")
    assert (tmp_path / "checkpoints/latest_checkpointed_iteration.txt").read_text() == "3"


def test_a_misfit_is_refused_with_what_would_fit(tiny_model, tmp_path):
    with service_for(tmp_path, tiny_model, sampling={"temperature": 0.5}) as service:
        output = verl_for(service, tiny_model, {f"{A}.rollout.n": 2}).refusal()
    assert "Set actor_rollout_ref.rollout.n=4, or the service's batch.group_size=2." in output
    assert "Set actor_rollout_ref.rollout.temperature=0.5, or the service's sampling.temperature=1." in output


@pytest.mark.parametrize(("rank", "cause"), [(0, "these weights are not its own"), (8, "base")], ids=["full", "LoRA"])
def test_another_model_is_refused_at_the_start(checkpoints, tmp_path, rank, cause):
    with service_for(tmp_path, checkpoints[0], engine={"lora": {"max_rank": 8}}) as service:
        output = verl_for(service, checkpoints[1], {f"{A}.model.lora_rank": rank}).refusal()
    assert cause in output.partition("ConfigError: The service does not take the weights that verl starts from")[2]
