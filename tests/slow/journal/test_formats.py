"""A run folder of each stored format. Never regenerate one: every later release must open it as it is.

Each `format-N` run was rewound to step 1, then killed at version 2, with full batches waiting and groups open.
Each `export-COMMIT` is what that release wrote for `--batches 1 --rejected`, from the tiny model of seed 0.
"""

import json
import shutil
from pathlib import Path

import msgspec
import pyarrow.parquet as pq
import pytest

from rollout_service import WeightsNeeded, open_run
from rollout_service.cli.verify import verify
from rollout_service.config.loading import load_config
from tests.support.histories import Recording
from tests.support.services import Service, attached

FIXTURES = Path(__file__).parents[2] / "fixtures"


def as_json(batch):
    """Each sample is read by the names that a release's programs use, whether those are fields or properties."""
    value = json.loads(msgspec.json.encode(batch, enc_hook=lambda array: array.tolist()))
    for fields, sample in zip(
        [each for group in value["groups"] for each in group["samples"]], batch.samples, strict=True
    ):
        for name in ("prompt_ids", "response_ids", "logprobs", "versions", "loss_mask", "renormalized_logprobs"):
            array = getattr(sample, name)
            fields[name] = None if array is None else array.tolist()
    return value


def contains(actual, expected):
    """Later releases may add fields."""
    if isinstance(expected, dict):
        return all(contains(actual[key], value) for key, value in expected.items())
    if isinstance(expected, list):
        return all(contains(*pair) for pair in zip(actual, expected, strict=True))
    return actual == expected


def service_on(folder, tiny_model, fake):
    model = shutil.copytree(tiny_model, folder / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    shutil.copy(FIXTURES / "format-1/config.json", model)
    return Service(folder, model, rows=20, engine=attached(fake), batch={"groups": 2, "max_staleness": 2})


@pytest.mark.parametrize("name", ["format-1", "format-2"])
def test_it_resumes_whole(name, tmp_path, tiny_model, fake):
    expected = json.loads((FIXTURES / name / "expected.json").read_text())
    shutil.copytree(FIXTURES / name / "run", tmp_path / "run")
    with service_on(tmp_path, tiny_model, fake) as service, service.connect() as client:
        status = client.status()
        assert (status.next_step, status.version, status.groups["delivered"]) == (2, 2, 4)
        assert status.groups["discarded"] == expected["groups"]["discarded"] + expected["groups"]["open"]
        for batch in expected["batches"]:
            assert contains(as_json(client.batch(batch["step"])), batch)
        history = open_run(tmp_path / "run")
        assert history.steps()["step"].to_pylist() == [batch["step"] for batch in expected["batches"]]
        texts = [
            each["text"] for batch in expected["batches"] for group in batch["groups"] for each in group["samples"]
        ]
        assert history.samples()["text"].to_pylist() == texts
        assert sum(history.prompts()["visits"].to_pylist()) == len(texts) // 4
        with pytest.raises(WeightsNeeded):  # the trainer's folder is not part of the fixture
            client.batch(4)
        client.update_weights(tiny_model, version=2)
        assert len(client.batch(4).groups) == 2
        client.rewind(0, tiny_model)
        assert client.status().groups["delivered"] == 0


@pytest.mark.parametrize("release", ["6608365", "7807ad6"])
def test_an_export_is_verified_and_added_to(release, tmp_path, checkpoints, fake):
    out = shutil.copytree(FIXTURES / f"export-{release}", tmp_path / "out")
    first = (out / "batch-000000.parquet").read_bytes()
    service = service_on(tmp_path, checkpoints[0], fake)
    config = load_config(service.settings)
    assert [verify(config, str(out), str(model), 0, limit=8) for model in checkpoints[:2]] == [0, 1]

    with service.start(f"run_dir={out / '.run'}", "--batches", 2, "--out", out, "--rejected"):
        assert service.process.wait(240) == 0
    assert (out / "batch-000000.parquet").read_bytes() == first
    old, new = (pq.read_table(out / f"batch-00000{step}.parquet") for step in range(2))
    assert all(new.schema.field(field.name).type == field.type for field in old.schema)
    both = pq.read_table(out, filters=[("accepted", "=", True)])
    assert both["step"].to_pylist() == [0] * 8 + [1] * 8
    assert len(set(both["prompt_id"].to_pylist())) == 4


def test_a_history_of_format_1_reads_whole_and_goes_on(tmp_path):
    expected = json.loads((FIXTURES / "history-1/expected.json").read_text())
    history = open_run(shutil.copytree(FIXTURES / "history-1/run", tmp_path / "run"))
    tables = {name: getattr(history, name)() for name in ("steps", "samples", "prompts", "evaluations")}
    tables["evaluated"] = history.samples(evaluation="test")
    assert contains(
        json.loads(json.dumps({name: each.to_pylist() for name, each in tables.items()}, default=str)), expected
    )
    with Recording(tmp_path / "run") as run:
        run.batch({})
    assert history.samples(1)["fate"].to_pylist() == ["delivered"] * 4 + ["rejected"] * 2
