"""The core's cost for each sample, as the fleet and the open samples grow: part of make bench"""

import gc
import json
import random
import time

from rollout_service.core import commands, events, ledger
from rollout_service.core.messages import Abort, EngineInfo, Generated, Scored, Weights
from rollout_service.core.run import Run
from rollout_service.protocol import SetWeights
from tests.support.world import Rows, config_of

GROUP_SIZE = 8
SAMPLES = 200_000


def measure(engines, slots):
    """Samples end in random order, one to a report, and half of the groups are rejected. The trainer takes no time."""
    groups = max(engines * slots // GROUP_SIZE // 2, 1)
    config = config_of(groups, GROUP_SIZE, 4, engine={"replicas": engines})
    pick = random.Random(0)
    state = ledger.Ledger.starting_at(0)
    run = Run(config=config, rows=Rows(10**6), held_out={}, ledger=state, now=0)
    running = []

    def drain():
        while batch := run.take_commands(0):
            for command in batch:
                match command:
                    case commands.Send(_, Abort()):
                        pass  # the core ignores its report
                    case commands.Send(engine, generate):
                        running.extend((engine, attempt, generate) for attempt in generate.seeds)
                    case commands.Connect(engine):
                        run.handle(events.EngineConnected(engine, EngineInfo(slots, Weights(0))), 0)
                    case commands.Load(engine, weights):
                        run.handle(events.EngineAnswered(engine, weights), 0)
                    case ledger.Sealed():
                        run.handle(events.Called(SetWeights(id="update", version=state.filling, path="weights")), 0)

    drain()
    gc.collect()
    began = time.process_time()
    open_samples = 0
    for _ in range(SAMPLES):
        at = pick.randrange(len(running))
        running[at], running[-1] = running[-1], running[at]
        engine, attempt, generate = running.pop()
        reward = float(generate.row % 2 and attempt % 2)
        scored = Scored(
            attempt=attempt,
            reward=reward,
            scores={},
            finish_reason="stop",
            tokens=100,
            loss_tokens=100,
            oldest_version=generate.least_version,
            excerpt="",
        )
        run.handle(events.EngineReported(engine, [Generated(attempt), scored]), 0)
        drain()
        open_samples += len(running)
    problem = run.snapshot().problem
    assert not problem, problem
    microseconds = (time.process_time() - began) / SAMPLES * 1e6
    return {"engines": engines, "open_samples": open_samples // SAMPLES, "microseconds_a_sample": round(microseconds)}


if __name__ == "__main__":
    for engines, slots in [(4, 24), (4, 2400), (4, 24_000), (64, 150), (1024, 9), (1024, 96)]:
        print(json.dumps(measure(engines, slots)), flush=True)
