"""TensorBoard and Weights & Biases, each the real package, offline."""

import json

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from wandb.proto.wandb_internal_pb2 import Record

from rollout_service import ConfigError, open_run
from rollout_service.history import loggers
from tests.support.world import config_of

BLOCK_BYTES, HEADER_BYTES = 2**15, 7


def wandb_rows(path):
    """The file is a LevelDB log, after a header of its own."""
    data, at, record = path.read_bytes(), HEADER_BYTES, b""
    while at + HEADER_BYTES <= len(data):
        if -at % BLOCK_BYTES and -at % BLOCK_BYTES < HEADER_BYTES:
            at += -at % BLOCK_BYTES
            continue
        size, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        record += data[at + HEADER_BYTES : at + HEADER_BYTES + size]
        at += HEADER_BYTES + size
        if kind in (1, 4):  # a whole record, or a record's last part
            items = Record.FromString(record).history.item
            yield {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}
            record = b""


def test_each_gets_every_step_once_across_a_resume(service_of, tmp_path):
    (tmp_path / "test.txt").write_text("w30\nw31")
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": str(tmp_path)}
    settings = {"tensorboard": str(tmp_path / "board"), "wandb": "my-project"}
    service = service_of(offline, evaluations=[{"path": str(tmp_path / "test.txt"), "every": 1}], **settings)
    for batches in (2, 4):
        assert service.start("--batches", batches).process.wait(200) == 0, service.output
    steps = open_run(tmp_path / "run").steps().to_pydict()
    [evaluated] = open_run(tmp_path / "run").evaluations()["mean_reward"].to_pylist()
    board = EventAccumulator(str(tmp_path / "board")).Reload()
    files = sorted((tmp_path / "run/wandb").glob("offline-run-*/*.wandb"))
    logged = [row for file in files for row in wandb_rows(file)]
    assert (len(files), len({file.name for file in files})) == (2, 1)  # both starts are one run
    for name in ("acceptance_rate", "score/parity/before_filter", "entropy"):
        key, expected = f"rollout/{name}", list(enumerate(steps[name]))
        assert [(row["rollout/step"], row[key]) for row in logged if key in row] == expected
        assert [(event.step, pytest.approx(event.value)) for event in board.Scalars(key)] == expected
    assert len(expected) == 4
    key = "evaluation/test/mean_reward"
    assert {(row["evaluation/step"], row[key]) for row in logged if key in row} == {(0, evaluated)}
    assert {(event.step, event.value) for event in board.Scalars(key)} == {(0, evaluated)}


def test_what_is_missing_is_named(monkeypatch, tmp_path):
    with pytest.raises(ValueError, match="history must be on"):
        config_of(wandb="p", history=False)
    (tmp_path / "file").touch()
    with pytest.raises(ConfigError, match="tensorboard: it could not be started"):
        loggers.Loggers(config_of(tensorboard=tmp_path / "file/board"), tmp_path)
    monkeypatch.setattr(loggers.importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ConfigError, match="pip install wandb"):
        loggers.check_loggers(config_of(wandb="p"))
