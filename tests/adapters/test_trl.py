"""TRL's real GRPOTrainer on real services."""

import copy
import json

import peft
import pytest
import torch
import transformers

import rollout_service
from rollout_service.trainers.trl import GRPOTrainer
from tests.adapters.trl_process import TOLERANCE, Checked, args_in, notes_of
from tests.support import tiny
from tests.support.docs import blocks_of
from tests.support.loopback_torchrun import torchrun
from tests.support.services import PARITY, ROOT, settings_in
from tests.support.vision_models import picture, save_vision_model

pytestmark = pytest.mark.usefixtures("on_cluster")

BRANCHING = f"""{PARITY}
import sys
sys.path.insert(0, {str(ROOT)!r})
from tests.episodes.toy_agents import ask

def solve(prompt, seed):
    first = ask(prompt)
    for helper in range(seed % 3):  # each has a context of its own
        ask(f"w{{helper}} w7")
    ask(prompt, first, "w9")

def by_turn(group):
    return [[sample.advantage + turn for turn in range(sample.turns)] for sample in group.samples]
"""
SCREENS = """
import base64, openai, pathlib
SCREEN = pathlib.Path(__file__).with_name("screen.png")

def parity(response_ids):
    return float(response_ids.sum() % 5)

def solve(prompt, seed):
    url = "data:image/png;base64," + base64.b64encode(SCREEN.read_bytes()).decode()
    call = {"id": "a", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    looked = [
        {"role": "user", "content": "Look. " * 30},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": [{"type": "image_url", "image_url": {"url": url}}]},
    ]
    for messages in ([{"role": "user", "content": prompt}], looked):
        openai.OpenAI().chat.completions.create(model="any", messages=messages)

class Screen:
    async def start(self):
        self.turns = 0

    async def step(self, completion):
        self.turns += 1
        return 1.0 if self.turns == 2 else {"role": "user", "content": [{"type": "image", "image": SCREEN}]}
"""


def with_images(folder):
    """A batch's four groups have an image in the prompt, between two turns, in one branch's tool result, and none."""
    (folder / "screen.png").write_bytes(picture(2, (70, 130)))
    rows = {"photo": {"prompt": "See <image>", "image": "screen.png"}}
    rows |= {name: {"prompt": name} for name in ("screens", "agent", "text")}
    for name, row in rows.items():
        (folder / f"{name}.jsonl").write_text(json.dumps(row))
    return {
        "code": SCREENS,
        "prompts": [{"path": f"{folder}/{name}.jsonl"} for name in rows],
        "environment": {"function": f"{folder}/mine.py:Screen", "sets": "screens"},
        "agent": {"function": f"{folder}/mine.py:solve", "sets": "agent"},
        "engine": {"kind": "transformers"},
        "filters": [],
        "batch": {"group_size": 2, "max_staleness": 0},
    }


def assert_exact(*notes):
    """The gradients are those by hand, and the log-probs those that the engine sampled with."""
    errors, gaps = ([value for each in notes for value in each[name]] for name in ("errors", "gaps"))
    print(f"largest error of the gradient: {max(errors):.1e}, and of a log-prob: {max(gaps):.1e}")
    assert all(value < TOLERANCE for value in errors + gaps)


class Watched(GRPOTrainer):
    def _generate_and_score_completions(self, inputs):
        output = super()._generate_and_score_completions(inputs)
        self.seen = [*getattr(self, "seen", []), (self._batch, output)]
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


def test_it_trains_through_branched_episodes_and_resumes(tiny_model, tmp_path):
    mine = {"agent": f"{tmp_path}/mine.py:solve", "advantage": f"{tmp_path}/mine.py:by_turn"}
    settings = settings_in(tmp_path, tiny_model, code=BRANCHING, batch={"max_staleness": 0}, **mine)
    args = args_in(tmp_path, max_steps=2, save_steps=1, loss_type="grpo")
    with rollout_service.launch(settings) as client:
        first = notes_of(trainer := Checked(tiny_model, client, args))
        resumed = notes_of(Checked(tiny_model, client, args), str(tmp_path / "checkpoint-1"))
    assert (first["steps"], resumed["steps"]) == ([0, 1], [1])
    samples = [sample for batch in trainer.batches for sample in batch.samples]
    assert {len(sample.sequences) for sample in samples} == {1, 2, 3}
    assert all(len(sample.turn_advantages) == len(sample.sequences) + 1 for sample in samples)
    assert_exact(first, resumed)


@pytest.mark.parametrize(("family", "per_device"), [("qwen2_5_vl", 4), ("qwen3_vl", 1), ("qwen3_5", 8)])
def test_it_trains_on_images_from_prompts_environments_and_tools(tmp_path, family, per_device):
    model = save_vision_model(tmp_path / "model", family)
    sizes = {"per_device_train_batch_size": per_device, "gradient_accumulation_steps": 8 // per_device}
    args = args_in(tmp_path, max_steps=2, num_generations=2, beta=0.1, **sizes)
    with rollout_service.launch(settings_in(tmp_path, model, **with_images(tmp_path))) as client:
        notes = notes_of(trainer := Checked(model, client, args))
    images = {
        group.source: [len(sequence.images) for sequence in group.samples[0].sequences]
        for group in trainer.batches[0].groups
    }
    assert images == {"photo": [1], "screens": [1], "agent": [0, 1], "text": [0]}
    assert_exact(notes)
    assert any(each["packed"] and each["images"] for each in notes["passes"]) == (family == "qwen3_vl")
    assert not torch.equal(*(each.model.visual.patch_embed.proj.weight for each in (trainer.model, trainer.reference)))


@pytest.mark.parametrize("kind", ["whole", "lora", "images"])
def test_two_processes_with_different_numbers_of_sequences_train_and_resume(service_of, tiny_model, tmp_path, kind):
    if kind == "images":
        model = save_vision_model(tmp_path / "model")
        settings = with_images(tmp_path)
    else:
        model = tiny_model
        engine = {"kind": "transformers", "lora": {"max_rank": 4} if kind == "lora" else None}
        agent = f"{tmp_path}/mine.py:solve"
        settings = {"code": BRANCHING, "agent": agent, "engine": engine, "batch": {"max_staleness": 0}}
    with service_of(model=model, **settings) as service, service.connect() as client:
        torchrun(2, "-m", "tests.adapters.trl_process", service.url, model, tmp_path, kind)
        assert client.status().version == 3
    notes = [json.loads((tmp_path / f"notes-{process}.json").read_text()) for process in range(2)]
    assert [each["steps"] for each in notes] == [[0, 1, 2, 2]] * 2
    assert_exact(*notes)
    first, second = (each["passes"] for each in notes)
    assert any(one["sequences"] != other["sequences"] for one, other in zip(first, second, strict=True))
    assert {each["images"] for each in first + second} == {kind == "images"}  # as a sharded tower needs
    assert ["freeze the vision tower" in each for each in notes[0]["refusals"]] == [True] * 2 * (kind == "images")


def test_it_trains_on_the_short_last_batch_before_the_prompts_run_out(tiny_model, tmp_path):
    settings = settings_in(tmp_path, tiny_model, rows=5, epochs=1, filters=[], batch={"max_staleness": 0})
    with rollout_service.launch(settings) as client:
        trainer = Checked(tiny_model, client, args_in(tmp_path))
        with pytest.raises(rollout_service.PromptsExhausted):
            trainer.train()
    assert ([len(batch.groups) for batch in trainer.batches], trainer.state.global_step) == ([4, 1], 2)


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
            GRPOTrainer(str(checkpoints[1]), client, args_in(tmp_path, scale_rewards="none"))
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
    [code] = [text for language, text in blocks_of("trl.md") if language == "python"]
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
