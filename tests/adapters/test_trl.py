"""TRL's real GRPOTrainer."""

import pytest
import torch
import trl

import rollout_service
from rollout_service.trainers.trl import GRPOTrainer
from tests.support.docs import code_in
from tests.support.services import settings_in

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
