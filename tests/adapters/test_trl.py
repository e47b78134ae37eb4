"""TRL's real GRPOTrainer."""

import copy
import json

import peft
import pytest
import torch
import transformers
import trl

import rollout_service
from rollout_service.trainers.trl import GRPOTrainer
from tests.support import tiny
from tests.support.docs import code_in
from tests.support.loopback_torchrun import torchrun
from tests.support.services import PARITY, settings_in

pytestmark = pytest.mark.usefixtures("on_cluster")


def args_in(folder, **changes):
    sizes = {"num_generations": 4, "per_device_train_batch_size": 8, "gradient_accumulation_steps": 2}
    plain = {"bf16": False, "logging_steps": 1, "report_to": "none"}
    return trl.GRPOConfig(str(folder), **sizes | plain | {"max_steps": 4, "learning_rate": 3e-3} | changes)


class Watched(GRPOTrainer):
    def _generate_and_score_completions(self, inputs):
        output = super()._generate_and_score_completions(inputs)
        self.seen = [*getattr(self, "seen", []), (self._rollouts.batch(self._next_batch - 1), output)]
        return output


def test_it_trains_from_the_service_resumes_and_refuses_what_does_not_fit(tiny_model, tmp_path):
    with rollout_service.launch(settings_in(tmp_path, tiny_model)) as client:
        with pytest.raises(rollout_service.ConfigError) as refusal:
            GRPOTrainer(str(tiny_model), client, args_in(tmp_path, num_generations=2, gradient_accumulation_steps=3))
        assert "num_generations=4" in str(refusal.value)
        assert "per_device_train_batch_size=8, gradient_accumulation_steps=2" in str(refusal.value)
        with pytest.raises(rollout_service.ConfigError, match="Set max_completion_length=8"):
            GRPOTrainer(str(tiny_model), client, args_in(tmp_path, loss_type="dr_grpo"))
        GRPOTrainer(str(tiny_model), client, args_in(tmp_path, loss_type="dr_grpo", max_completion_length=8))
        with pytest.raises(rollout_service.RolloutError, match=r"engine\.lora"):
            GRPOTrainer(str(tiny_model), client, args_in(tmp_path), peft_config=peft.LoraConfig()).train()

        (trainer := Watched(str(tiny_model), client, args_in(tmp_path, save_steps=2))).train()
        newest = [max(sample.versions.max() for sample in batch.samples) for batch, _ in trainer.seen]
        assert [batch.step for batch, _ in trainer.seen] == [0, 1, 2, 3]
        assert (newest[0], newest[-1] >= 2, client.status().version) == (0, True, 4)
        for batch, theirs in trainer.seen:
            ours, mask = batch.to_torch(), theirs["completion_mask"].bool()
            assert torch.equal(theirs["completion_ids"][mask], ours["input_ids"][ours["loss_mask"]])
            assert torch.equal(theirs["old_per_token_logps"][mask], ours["logprobs"][ours["loss_mask"]])
            assert theirs["advantages"].tolist() == pytest.approx([s.advantage for s in batch.samples], abs=1e-3)

        (resumed := Watched(str(tiny_model), client, args_in(tmp_path))).train(str(tmp_path / "checkpoint-2"))
        assert [batch.step for batch, _ in resumed.seen] == [2, 3]
        assert {version for sample in resumed.seen[0][0].samples for version in sample.versions} == {2}


@pytest.mark.parametrize("kind", ["whole", "lora"])
def test_two_processes_share_each_batch_and_resume(service_of, tiny_model, tmp_path, kind):
    engine = {"kind": "transformers", "lora": {"max_rank": 4} if kind == "lora" else None}
    with service_of(engine=engine, batch={"max_staleness": 0}) as service, service.connect() as client:
        torchrun(2, "-m", "tests.adapters.trl_process", service.url, tiny_model, tmp_path, kind)
        assert client.status().version == 3
    for process in range(2):
        notes = json.loads((tmp_path / f"notes-{process}.json").read_text())
        assert [note["step"] for note in notes] == [0, 1, 2, 2]
        assert max(note["gap"] for note in notes) < 1e-4  # so the engine had the weights that TRL had
        assert max(note["advantage_error"] for note in notes) < 1e-3


def test_a_peft_model_that_was_trained_before_makes_the_first_batch(tiny_model, tmp_path):
    config = peft.LoraConfig(r=4, init_lora_weights=False, task_type="CAUSAL_LM")
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(tiny_model), config)
    before = copy.deepcopy(model)
    with rollout_service.launch(settings_in(tmp_path, tiny_model, engine={"lora": {"max_rank": 4}})) as client:
        (trainer := Watched(model, client, args_in(tmp_path, max_steps=1, beta=0.1))).train()
    [(batch, _)] = trainer.seen
    sample = batch.samples[0]
    ids = torch.tensor([*sample.prompt_ids, *sample.response_ids]).long()
    logits = before(input_ids=ids[None]).logits[0, len(sample.prompt_ids) - 1 : -1]
    expected = logits.log_softmax(-1)[range(len(logits)), ids[len(sample.prompt_ids) :]]
    assert sample.logprobs == pytest.approx(expected.tolist(), abs=1e-4)
    assert sample.logprobs != pytest.approx(tiny.recomputed(0, sample.prompt_ids, sample.response_ids), abs=1e-2)


def test_the_services_advantages_endings_and_the_trainers_first_weights_count(checkpoints, tmp_path):
    """The engine starts on another model than the trainer, and a sample that stops has no EOS."""
    code = PARITY + "def ranks(group): return [3, -1, 0, 7]"
    settings = settings_in(
        tmp_path, checkpoints[0], code=code, advantage=f"{tmp_path}/mine.py:ranks", sampling={"stop": ["w1"]}
    )
    with rollout_service.launch(settings) as client:
        args = args_in(tmp_path, max_steps=1, mask_truncated_completions=True)
        (trainer := Watched(str(checkpoints[1]), client, args)).train()
        with pytest.raises(rollout_service.ConfigError, match="both choose the advantages"):
            GRPOTrainer(str(checkpoints[1]), client, args_in(tmp_path, scale_rewards="none")).train()
    [(batch, theirs)] = trainer.seen
    assert theirs["advantages"].tolist() == [3, -1, 0, 7] * 4
    trained = [len(sample.response_ids) * (sample.finish_reason == "stop") for sample in batch.samples]
    assert (theirs["completion_mask"] * theirs["tool_mask"]).sum(1).tolist() == trained
    assert 0 < trained.count(0) < 16
    assert theirs["num_items_in_batch"] == sum(trained)
    assert trainer.state.log_history[0]["completions/clipped_ratio"] == trained.count(0) / 16
    sample = batch.samples[0]
    assert sample.logprobs == pytest.approx(tiny.recomputed(1, sample.prompt_ids, sample.response_ids), abs=1e-4)


def test_trls_own_choice_of_advantage_holds_beside_the_services_default(tiny_model, tmp_path):
    with rollout_service.launch(settings_in(tmp_path, tiny_model)) as client:
        (trainer := Watched(str(tiny_model), client, args_in(tmp_path, max_steps=1, scale_rewards="none"))).train()
    [(batch, theirs)] = trainer.seen
    rewards = torch.tensor([[sample.reward for sample in group.samples] for group in batch.groups])
    assert torch.equal(theirs["advantages"], (rewards - rewards.mean(1, keepdim=True)).flatten())


def test_the_example_in_the_docs_learns(tiny_model, tmp_path, monkeypatch, capsys):
    """The tiny model cannot add, so it is rewarded for its first word."""
    monkeypatch.chdir(tmp_path)
    reward = "rewards=[{function: regex, args: {pattern: '^w[1-4]'}}]"
    [code] = code_in("migrating.md", "TRL", "python")
    code = code.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(tiny_model)).replace('"demo"', f'"demo", "{reward}"')
    exec(code.replace("1e-5", "5e-3").replace("max_steps=6", "max_steps=14"), {})
    before, after = map(float, capsys.readouterr().out.split("Held-out reward: ")[1].split(", then "))
    assert after > before + 0.15


async def test_its_own_reward_functions_run_unchanged(group_scorer_of):
    score = await group_scorer_of(
        "trl.rewards:accuracy_reward", prompts=[{"path": "p.txt", "answer_field": "solution"}]
    )
    reward_sums = await score(
        [r"\boxed{0.5}", r"\boxed{2}"], prompt=[{"role": "user", "content": "q"}], answer=r"$\frac12$"
    )
    assert [reward_sum.reward for reward_sum in reward_sums] == [1, 0]
