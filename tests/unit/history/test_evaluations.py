"""The core's evaluations and the queue, with commits as late as a slow disk makes them."""

import contextlib
import math
import time
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np

from rollout_service import Evaluation, RolloutError, open_run, wire
from rollout_service.actors.queue import Changes, Queue
from rollout_service.core.commands import RecordEvaluation, RecordHeldOut, Send
from rollout_service.core.messages import Generate
from rollout_service.episodes.messages import Payload
from rollout_service.history import loggers
from rollout_service.journal.follower import EndedEvaluation
from rollout_service.prompts.table import load_table
from rollout_service.protocol import Evaluate
from tests.support.histories import Recording, group_of
from tests.support.world import World, config_of


class Watched(World):
    def start(self):
        self.changes, self.payloads = Changes(), []
        super().start()

    def carry_out(self, command):
        match command:
            case RecordHeldOut():
                self.changes.held_out.append((command, np.zeros(1, np.int32)))
            case RecordEvaluation():
                self.changes.evaluations.append(command)
            case Send(_, Generate(evaluation="test") as sent):
                for attempt in sent.seeds:
                    reward = math.nan if self.reward(0, 0) == "error" else 1.0
                    [sample] = group_of(0, version=0, rewards=[reward], text=f"on {sent.least_version}")[0].samples
                    self.payloads.append(Payload(-1, attempt, sample, ("test", sent.row)))
        super().carry_out(command)


async def test_rounds_that_share_a_commit_keep_their_own_samples_even_if_all_fail(tmp_path):
    (tmp_path / "test.txt").write_text("a\nb\nc")
    config = config_of(evaluations=[{"path": tmp_path / "test.txt", "samples": 2}])
    world = Watched(config)
    for version in (0, 0, 1, 2):
        if version:
            world.batch(version - 1)
            world.update(version)
        if version == 2:
            world.reward = lambda row, index: "error"
        with contextlib.suppress(RolloutError):
            world.call(Evaluate)
    spec = SimpleNamespace(
        config=config, run_dir=tmp_path, identity={}, keep_rejected=False, keep_failed=False, enter_process=lambda: 0
    )
    spec.model = SimpleNamespace(vision=None, packs=True, shares=True)
    table = load_table(config.evaluations, lambda _: False, tmp_path)
    queue = Queue(spec, {None: table, "test": table})
    await queue.open()
    await queue.store(wire.encode(world.payloads))
    await queue.commit(wire.encode(world.changes))
    await queue.close()
    history = open_run(tmp_path)
    results = history.evaluations().select(["version", "failed", "mean_reward"]).to_pydict()
    assert results == {"version": [0, 1, 2], "failed": [0, 0, 3], "mean_reward": [0.5, 0.5, None]}
    samples = history.samples(evaluation="test").to_pydict()
    assert samples["text"] == ["on 0"] * 6 + ["on 1"] * 6 + ["on 2"] * 6
    assert samples["reason"] == [None] * 12 + ["reward"] * 6
    assert not queue._staged_held_out


def test_the_unscored_prompts_stand_beside_the_figures_in_the_table_and_the_loggers(tmp_path, monkeypatch):
    result = Evaluation(
        "held", 0, prompts=1, failed=1, skipped=2, episode_errors=3, mean_reward=0.25, pass_at_k={1: 0.25}
    )
    with Recording(tmp_path) as run:
        run.commit([], evaluations=[EndedEvaluation(result, 0, time.time())])
    expected = {"prompts": 1, "failed": 1, "skipped": 2, "episode_errors": 3, "mean_reward": 0.25, "pass_at_1": 0.25}
    assert open_run(tmp_path).evaluations().select(list(expected)).to_pylist() == [expected]
    board = Mock()
    monkeypatch.setattr(loggers, "_TensorBoard", lambda _: board)
    loggers.Loggers(config_of(tensorboard=tmp_path / "board"), tmp_path).catch_up()
    assert board.log.call_args.args[:3] == ("evaluation", 0, {f"held/{name}": n for name, n in expected.items()})
