"""Reading the core's state changes none of its decisions."""

import random

import pytest

from rollout_service.core import events
from rollout_service.protocol import Pause, Resume, SetWeights, Steer
from tests.support.world import Rows, World, config_of


class Recorder(World):
    """Keeps every command with its time. If it `reads`, it does so around every event and every batch of commands."""

    def __init__(self, seed, *, reads):
        self.reads = reads
        self.commands = []
        pick = random.Random(seed)
        config = config_of(
            groups=pick.choice([2, 5]),
            max_staleness=pick.choice([0, 1]),
            engine={"replicas": 2},
            prompts=[{"path": "a.txt", "weight": 1}, {"path": "b.txt", "weight": 2}],
            evaluations=[{"path": "held.txt", "every": 5}],
            skipping=True,
        )
        rows = Rows(12, unusable=[3], starts=(0, 6))
        super().__init__(config, rows, lambda row, index: float(index and row % 3 == 1), capacity=4, seed=seed)

    def read(self):
        if self.reads:
            self.run.snapshot()
            self.run.report_seconds(0)

    def handle(self, event):
        super().handle(event)
        self.read()

    def drain(self):
        self.read()
        super().drain()
        self.read()

    def carry_out(self, command):
        self.commands.append((self.now, repr(command)))
        super().carry_out(command)

    def play(self, pick):
        """Trains, steers and breaks the run without a snapshot, which `World.batch` would take."""
        for _ in range(60):
            self.wait(pick.uniform(0, 3))
            match pick.randrange(10):
                case 0:
                    self.start()
                case 1:
                    self.crash_engine(pick.randrange(2))
                case 2 | 3:  # two events that the core answers together, with the first one's ratio never used
                    self.handle(events.SteerRequested(Steer(id=str(next(self.calls)), weights={"a": 1000})))
                    self.steer(weights={"a": pick.uniform(0.1, 2)})
                case 4:
                    self.add_rows(2, "b")
                case 5:
                    self.call(Pause)
                    self.call(Resume)
                case 6:
                    self.handle(events.DrainRequested(1))
            if self.journal.filling > self.journal.weights.version:
                self.call(SetWeights, version=self.journal.filling, path=f"v{self.journal.filling}")
        return self


@pytest.mark.parametrize("seed", range(12))
def test_a_run_that_is_read_all_the_time_decides_as_one_that_is_never_read(seed):
    unread, read = (Recorder(seed, reads=reads).play(random.Random(seed)) for reads in (False, True))
    assert unread.ledger.history.skips
    assert read.commands == unread.commands
    assert read.ledger == unread.ledger
