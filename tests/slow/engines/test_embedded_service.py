import subprocess

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rollout_service
from rollout_service.cli.verify import verify
from rollout_service.config.loading import load_config
from tests.support.live_updates import LiveUpdates
from tests.support.services import BIN, settings_in


@pytest.fixture(scope="module")
def engine():
    return {"kind": "transformers"}


class TestLiveUpdates(LiveUpdates):
    pass


def test_launch_raises_what_the_service_did(tmp_path, tiny_model):
    with pytest.raises(rollout_service.ConfigError, match="no function called 'parity'"):
        rollout_service.launch(settings_in(tmp_path, tiny_model, code=""))


def with_a_wrong_earlier_sequence(table):
    rows = table.to_pylist()
    for row in rows:
        row["earlier_sequences"] = [row | {"logprobs": [-20.0] * len(row["logprobs"])}]
    return pa.Table.from_pylist(rows, table.schema)


def test_verify_names_the_cause_of_a_gap(on_cluster, tmp_path, checkpoints, capsys):
    def run(*arguments):
        return subprocess.run(
            [BIN / "rollout-service", *map(str, arguments)], capture_output=True, text=True, check=True
        )

    def verdict(export, *overrides, weights=None):
        code = verify(load_config(config, overrides), str(tmp_path / export), weights, None, 64)
        return code, capsys.readouterr().out.splitlines()[-1].split(".")[0]

    config = tmp_path / "config.yaml"
    settings_in(
        tmp_path, checkpoints[0], run_dir=None, sampling={"temperature": 0.6, "top_p": 0.8, "max_new_tokens": 30}
    )
    for dtype in ("float32", "bfloat16"):
        run("run", config, f"engine.dtype={dtype}", "--batches", 1, "--out", tmp_path / dtype)
    table = pq.read_table(tmp_path / "float32")
    columns = {name: table[name] for name in table.column_names} | {"logprobs": table["renormalized_logprobs"]}
    changed = {
        "renormalized": pa.table(columns),
        "first-release": table.drop_columns("earlier_sequences"),
        "branched": with_a_wrong_earlier_sequence(table),
    }
    for name, each in changed.items():
        (tmp_path / name).mkdir()
        pq.write_table(each, tmp_path / name / "batch-000000.parquet")

    assert "The log-probs match" in run("verify", config, "--samples", tmp_path / "float32").stdout
    assert verdict("first-release") == (0, "The log-probs match")
    assert verdict("branched") == (1, "Likely cause: wrong weights")
    assert verdict("bfloat16") == (0, "Likely cause: dtype")
    assert verdict("float32", "sampling.temperature=1") == (1, "Likely cause: temperature")
    assert verdict("renormalized") == (1, "Likely cause: top-p or top-k")
    assert verdict("float32", weights=str(checkpoints[1])) == (1, "Likely cause: wrong weights")
