"""Workloads for the simulated fleet, and the least engine time that a response to them can take."""

import dataclasses
import functools
import itertools
import math
import random
from dataclasses import dataclass

PROMPT_TOKENS = 128
WARM_UP_BATCHES = 3
SHORTEST_TURN = 4  # the fleet server needs two tokens to name the sample, one for its outcome, and EOS


@dataclass(frozen=True)
class Hardware:
    """One engine. A decode step takes `step`, plus `per_sequence` and `per_cached_token` for what is running."""

    slots: int = 64
    memory: int = 2**21
    step: float = 1e-3
    per_sequence: float = 2.4e-5
    per_cached_token: float = 0.0
    per_prefilled_token: float = 2e-6


def roofline(speedup, scale=8):
    """An 8B dense model on an 80 GB GPU that reads 2.4 TB/s and computes 500 TFLOP/s. One token stands for `scale`."""
    weights = 16.4e9
    kv_of_a_token = 147_456
    bandwidth = 2.4e12
    flops = 500e12
    compute = scale * weights / flops / speedup
    return Hardware(
        slots=4096,
        memory=int(50e9 / kv_of_a_token / scale),
        step=scale * weights / bandwidth / speedup,
        per_sequence=compute,
        per_cached_token=scale**2 * kv_of_a_token / bandwidth / speedup,
        per_prefilled_token=compute,
    )


@dataclass(frozen=True)
class Script:
    """What one sample will turn out to be."""

    turns: list[int]
    right: bool
    tool_seconds: list[float]


@dataclass(frozen=True)
class Workload:
    """A fleet, a batch shape, and how long and how often right the responses are."""

    hardware: Hardware = Hardware()
    engines: int = 4
    groups: int = 32
    group_size: int = 8
    max_staleness: int = 2
    median_tokens: int = 700
    max_new_tokens: int = 4096
    pass_rate_shape: float = 0.35  # of a symmetric beta distribution
    turn_tokens: int = 0  # the median, or 0 for one turn
    tool_tokens: int = 0
    tool_seconds: float = 0.0
    load_seconds: float = 0.1
    train_seconds: float = 2.5
    stall_seconds: float = 600

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    @functools.lru_cache(maxsize=2**14)  # noqa: B019
    def script(self, row, sample):
        """The same for a row and a sample, whichever engine asks."""
        of_row = random.Random(f"row {row}")
        own = random.Random(f"sample {row} {sample}")
        pass_rate = of_row.betavariate(self.pass_rate_shape, self.pass_rate_shape)
        tokens = self.median_tokens * of_row.lognormvariate(0, 0.6) * own.lognormvariate(0, 0.45)
        left = min(max(int(tokens), SHORTEST_TURN), self.max_new_tokens)
        turns = []
        while self.turn_tokens:
            turn = int(self.turn_tokens * own.lognormvariate(0, 0.5)) + SHORTEST_TURN
            if turn > left - SHORTEST_TURN:
                break
            turns.append(turn)
            left -= turn
        waits = [self.tool_seconds * min(own.lognormvariate(0, 1), 20) for _ in turns]
        return Script([*turns, left], own.random() < pass_rate, waits)

    def least_seconds(self, script):
        """On an engine that is always full, and computes nothing twice."""
        hardware = self.hardware
        made = sum(script.turns)
        contexts = itertools.accumulate((turn + self.tool_tokens for turn in script.turns), initial=PROMPT_TOKENS)
        read = math.fsum(turn * (context + turn / 2) for turn, context in zip(script.turns, contexts, strict=False))
        steps = max(made / hardware.slots, read / hardware.memory)
        prefill = self.tool_tokens * len(script.tool_seconds) * hardware.per_prefilled_token
        return steps * hardware.step + made * hardware.per_sequence + read * hardware.per_cached_token + prefill

    def figures(self, begun, delivered, seconds):
        """Groups are lists of scripts. The yardstick is those with mixed rewards, in the order they were `begun`."""

        def cost(groups):
            return math.fsum(self.least_seconds(script) for group in groups for script in group)

        def tokens(groups):
            return sum(sum(script.turns) for group in groups for script in group)

        mixed = [at for at, group in enumerate(begun) if len({script.right for script in group}) > 1]
        mixed = mixed[WARM_UP_BATCHES * self.groups :][: len(delivered)]
        yardstick = [begun[at] for at in mixed]
        limit = seconds * self.engines * cost(yardstick) / cost(begun[mixed[0] : mixed[-1] + 1])
        return {
            "share_of_limit": round(cost(delivered) / limit, 3),
            "length_ratio": round(tokens(delivered) / tokens(yardstick), 3),
        }


# Time runs 50 and 25 times faster than on the GPU, and `stall_seconds` shrinks with it.
WORKLOADS = {
    "reasoning": Workload(roofline(speedup=50), train_seconds=5, stall_seconds=12),
    "large-batch": Workload(roofline(speedup=50), groups=128, max_staleness=1, train_seconds=5, stall_seconds=12),
    "agent": Workload(
        roofline(speedup=25),
        groups=16,
        median_tokens=500,
        max_new_tokens=1536,
        turn_tokens=64,
        tool_tokens=128,
        tool_seconds=0.08,
        load_seconds=0.2,
        train_seconds=4,
        stall_seconds=24,
    ),
    "longtail": Workload(),
    "sparse": Workload(groups=16, pass_rate_shape=0.1),
    "onpolicy": Workload(max_staleness=0),
}
