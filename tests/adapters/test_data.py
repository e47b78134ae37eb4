"""verl's files and reward, Hugging Face datasets, and reasoning-gym."""

import json
import subprocess

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import reasoning_gym

from rollout_service import ConfigError, rewards, wire
from rollout_service.config.prompts import PromptsConfig
from rollout_service.prompts.table import load_table
from tests.support.docs import code_in
from tests.support.services import BIN

ROWS = [{"question": f"w{row}", "solution": "007", "level": row} for row in range(3)]


def rows_of(tmp_path, **source):
    table = load_table([PromptsConfig(**source)], lambda _: False, tmp_path)
    return [wire.decode_row(table.row(row)) for row in range(len(table))]


def test_verls_file_and_reward_work_as_the_docs_say(tiny_model, tmp_path):
    row = {"data_source": "math_dapo", "prompt": [{"role": "user", "content": "w1"}], "extra_info": {"index": 0}}
    row["reward_model"] = {"style": "rule", "ground_truth": "72"}
    pq.write_table(pa.Table.from_pylist([row]), tmp_path / "train.parquet")
    (tmp_path / "config.yaml").write_text(code_in("migrating.md", "Use verl's files with another trainer", "yaml")[0])
    command = [BIN / "rollout-service", "check", "config.yaml", f"model={tiny_model}", "sampling.max_new_tokens=8"]
    assert "non-answer: -1 {'default_compute_score': -1.0, 'acc': 0.0}" in subprocess.check_output(
        command, cwd=tmp_path, text=True
    )


async def test_verls_reward_tells_right_from_wrong(group_scorer_of):
    score = await group_scorer_of("verl.utils.reward_score.default_compute_score")
    reward_sums = await score(["#### 72", "#### 7"], answer="72", metadata={"data_source": "openai/gsm8k"})
    assert [reward_sum.reward for reward_sum in reward_sums] == [1, 0]


@pytest.mark.parametrize("form", ["saved", "saved with splits", "data files"])
def test_a_dataset_is_read_from_a_folder(tmp_path, form):
    folder, data = tmp_path / "set", datasets.Dataset.from_list(ROWS)
    if form == "data files":
        data.to_parquet(folder / "train.parquet")
    else:
        (data if form == "saved" else datasets.DatasetDict(train=data)).save_to_disk(folder)
    source = {"dataset": str(folder), "prompt_field": "question", "answer_field": "solution"}
    rows = rows_of(tmp_path, **source)
    assert [(row.prompt, row.answer, row.metadata) for row in rows] == [
        (f"w{n}", "007", {"level": n}) for n in range(3)
    ]
    if form != "saved":
        with pytest.raises(ConfigError, match="validation"):
            rows_of(tmp_path, **source, split="validation")


def test_a_datasets_values_are_what_its_author_wrote(tmp_path):
    columns = {"prompt": [b"a", b"b"], "answer": pa.array([0.1, 0.2], pa.float32()), "more": [{"x": 1}, {"y": 2}]}
    datasets.Dataset(pa.table(columns)).save_to_disk(tmp_path / "set")
    rows = rows_of(tmp_path, dataset=str(tmp_path / "set"))
    assert [(row.prompt, row.answer, row.metadata["more"]) for row in rows] == [
        ("a", "0.1", {"x": 1}),
        ("b", "0.2", {"y": 2}),
    ]


@pytest.mark.parametrize("task", ["leg_counting", "countdown", "n_queens", "word_ladder", "rearc"])
def test_reasoning_gym_scores_as_it_does_itself(tmp_path, task):
    theirs = reasoning_gym.create_dataset(task, size=3, seed=0)
    for entry, row in zip(theirs, rows_of(tmp_path, reasoning_gym=task, limit=3), strict=True):
        assert row.prompt == entry["question"]
        for answer in (entry["answer"], "no idea"):
            reward = rewards.reasoning_gym(f"So <answer>{answer}</answer>", row.prompt, row.metadata, row.answer)
            assert reward == theirs.score_answer(answer, entry)
            assert (reward == 1) == (answer != "no idea")


def test_an_answer_that_the_scorer_cannot_read_is_wrong(tmp_path):
    [row] = rows_of(tmp_path, reasoning_gym="prime_factorization", limit=1)
    assert rewards.reasoning_gym("no idea", row.prompt, row.metadata, row.answer) == 0


def test_an_unknown_task_gets_a_hint(tmp_path):
    with pytest.raises(ConfigError, match="Did you mean leg_counting"):
        rows_of(tmp_path, reasoning_gym="leg_count")


def test_two_sets_keep_their_mix_their_rewards_and_their_rates(service_of, tiny_model, tmp_path):
    code = """
def parity(response_ids): return float(response_ids[0] % 2)
def ranks(completions): return [sorted(completions).index(each) for each in completions]
"""
    (tmp_path / "other.jsonl").write_text("\n".join(json.dumps({"prompt": f"w{row}"}) for row in range(5)))
    prompts = [{"path": str(tmp_path / f"{name}.jsonl"), "weight": w} for name, w in (("train", 3), ("other", 1))]
    scorers = [{"function": f"{tmp_path}/mine.py:{f}", "sets": s} for f, s in (("parity", "train"), ("ranks", "other"))]
    batch, groups = {"groups": 16, "group_size": 2}, []
    with service_of(code=code, prompts=prompts, rewards=scorers, batch=batch) as service, service.connect() as client:
        for step in range(10):
            groups += client.batch(step).groups
            client.update_weights(tiny_model, version=step + 1)
        metrics = service.metrics()
    others = [group for group in groups if group.source == "other"]
    assert len(others) / len(groups) == pytest.approx(0.25, abs=0.04)
    assert {tuple(sorted(sample.reward for sample in group.samples)) for group in others} == {(0, 1)}
    assert {(g.source, *s.scores) for g in groups for s in g.samples} == {("train", "parity"), ("other", "ranks")}
    rates = [metrics["rollout_set_acceptance_rate", name] for name in ("train", "other")]
    assert rates == pytest.approx([0.5, 1], abs=0.15)


def test_a_datasets_images_are_neither_opened_nor_decoded(tmp_path):
    features = {"prompt": datasets.Value("string"), "image": datasets.Image(), "more": datasets.List(datasets.Image())}
    cut = {"bytes": b"\x89PNG", "path": None}
    rows = [{"prompt": "w1", "image": cut, "more": [{"bytes": None, "path": "gone.png"}, cut]}]
    table = pa.Table.from_pylist(rows, datasets.Features(features).arrow_schema)
    (tmp_path / "set").mkdir()
    pq.write_table(table, tmp_path / "set/train.parquet")
    [row] = rows_of(tmp_path, dataset=str(tmp_path / "set"))
    assert row.metadata == {"image": {"bytes": "iVBORw=="}, "more": [{"path": "gone.png"}, {"bytes": None}]}
    table = load_table([PromptsConfig(dataset=str(tmp_path / "set"))], lambda _: False, tmp_path, shows_images=False)
    assert wire.decode_row(table.row(0)).metadata["image"] == {"bytes": None}
