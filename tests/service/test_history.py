"""One real run, with two sets, episodes, failures and evaluations: its metrics, its history, and the docs' queries."""

import json
import math

import numpy as np
import pytest

from rollout_service import open_run
from tests.support.docs import code_in
from tests.support.environments import three_turns
from tests.support.fake_engine import FakeEngine, marked_checkpoint
from tests.support.services import Service, attached, eventually
from tests.support.trees import ids_of, prefixes_of, sequences_of

STEPS = 6
CODE = """
def parity(prompt, response_ids):
    if prompt.startswith("w3 "):
        raise KeyError("no label")
    solved = not prompt.startswith("w2 ") and response_ids[0] % 2
    return {"reward": float(solved), "length": len(response_ids), "why": f"it begins with {response_ids[0]}"}
"""


@pytest.fixture(scope="module")
def run(cluster, tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("history")
    (folder / "talk.txt").write_text("w20\nw21\nw22")
    (folder / "test.txt").write_text("w30 w1\nw31 w1")
    settings = {
        "prompts": [str(folder / "train.jsonl"), str(folder / "talk.txt")],
        "environment": three_turns(folder) | {"sets": "talk"},
        "rewards": [{"function": f"{folder}/mine.py:parity", "sets": ["train", "test"], "processes": 1}],
        "evaluations": [{"path": str(folder / "test.txt"), "samples": 2, "every": 3}],
        "history": {"tokens": True},
        "budget": {"on_exhausted": "fill", "max_resubmissions": 3},
    }
    with FakeEngine(tiny_model) as fake:
        service = Service(folder, tiny_model, cluster, rows=5, code=CODE, engine=attached(fake), **settings)
        with service, service.connect() as client:
            batches = []
            for step in range(STEPS):
                batches.append(client.batch(step))
                assert client.batch(step, rank=1, world_size=2).metrics == batches[-1].metrics
                client.update_weights(marked_checkpoint(tiny_model, folder / f"v{step}", step + 1), version=step + 1)
            eventually(lambda: len(open_run(folder / "run").evaluations()) == 3)
            scraped = service.metrics()
    return folder / "run", batches, scraped


def test_the_history_has_what_the_trainer_got(run):
    run_dir, batches, _ = run
    for batch, row in zip(batches, open_run(run_dir).steps().to_pylist(), strict=False):
        assert ({name: row[name] for name in batch.metrics}, row["acknowledged"]) == (batch.metrics, True)
        stored = [each for each in open_run(run_dir).samples(batch.step).to_pylist() if each["fate"] == "delivered"]
        for sample, each in zip(batch.samples, stored, strict=True):
            for name in ("text", "reward", "advantage", "seed", "prompt_ids", "response_ids", "logprobs", "versions"):
                assert np.array_equal(each[name], getattr(sample, name)), name
            for name in ("scores", "notes", "messages"):
                assert json.loads(each[name] or "null") == (getattr(sample, name) or None)
            own = sample.versions[sample.loss_mask]
            assert (each["oldest_version"], each["newest_version"]) == (own.min(), own.max())
    noted = next(sample for batch in batches for sample in batch.samples if sample.notes)
    assert (noted.notes, "why" in noted.scores) == ({"why": f"it begins with {noted.response_ids[0]}"}, False)


def test_the_metrics_follow_from_the_samples(run):
    run_dir, batches, scraped = run
    for batch in batches:
        samples = open_run(run_dir).samples(batch.step).to_pandas().query("fate != 'failed' and not surplus")
        kept = samples[samples.accepted]
        sequences = sequences_of(batch)
        expected = {
            "acceptance_rate": samples.rejected_for.isna().mean(),
            "mean_turns": np.where(kept.source == "talk", 3, 1).mean(),
            "max_response_tokens": kept.response_tokens.max(),
            "repeated_tokens": 1 - len(prefixes_of(sequences)) / sum(len(ids_of(each)) for each in sequences),
            "mean_staleness": batch.step - kept.groupby("group_id").oldest_version.min().mean(),
            "entropy": -np.concatenate(list(samples.logprobs))[np.concatenate(list(samples.loss_mask))].mean(),
        }
        for stage, part in (("before_filter", samples), ("after_filter", kept)):
            expected[f"truncated_{stage}"] = (part.finish_reason == "length").mean()
            for prefix, rows in (("", part), *((f"set/{name}/", rows) for name, rows in part.groupby("source"))):
                scores = [json.loads(each) for each in rows.scores]
                expected[f"{prefix}reward_{stage}"] = rows.reward.mean()
                for name in {name for each in scores for name in each}:
                    expected[f"{prefix}score/{name}/{stage}"] = np.mean([each[name] for each in scores if name in each])
        assert {name: batch.metrics[name] for name in expected} == pytest.approx(expected, rel=1e-5)
        assert all(type(value) is float and math.isfinite(value) for value in batch.metrics.values())
    assert batches[0].metrics["trainer_wait_seconds"] > 0
    assert scraped["rollout_score_mean", "turns", "before_filter"] == 3
    assert 0 < scraped["rollout_score_mean", "parity", "after_filter"] < 1


def test_failures_and_evaluations_can_be_read(run):
    history = open_run(run[0])
    failed = history.samples().to_pandas().query("fate == 'failed'")
    assert (set(failed.prompt), set(failed.reason), failed.reward.isna().all()) == ({"w3 w0"}, {"reward"}, True)
    assert failed.cause.str.contains("KeyError").all()
    assert failed.text.notna().all()
    for result in history.evaluations().to_pylist():
        samples = history.samples(result["version"], evaluation="test").to_pandas()
        assert sorted(samples.prompt_id) == ["test:1", "test:1", "test:2", "test:2"]
        assert (samples.reward.mean(), set(samples.newest_version)) == (result["mean_reward"], {result["version"]})
    assert history.evaluations()["version"].to_pylist() == [0, 3, 6]


def test_the_docs_answer_their_three_questions(run, capsys):
    run_dir, batches, _ = run
    step = next(batch.step for batch in batches if any(sample.notes for sample in batch.samples))
    names, printed = {}, []
    for code in code_in("monitoring.md", "Query the history", "python"):
        exec(code.replace("runs/example", str(run_dir)).replace("280", str(step)), names)
        printed.append(capsys.readouterr().out)
    said, paid, unsolved, queried = printed
    assert all(sample.text in said for sample in batches[step].samples)
    assert ("parity" in paid, "it begins with" in paid) == (True, True)
    assert ("train:3" in unsolved, "train:1" in unsolved) == (True, False)
    assert ("delivered" in queried, "rejected" in queried) == (True, True)
