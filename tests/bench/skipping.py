"""Replays a real run's pass rates through the skipper: python -m tests.bench.skipping FILE

The file maps each prompt to its pass rate at each visit. The skipper sees only the visits that it runs.
"""

import itertools
import json
import random
import sys
from pathlib import Path

from rollout_service.config.schema import SkippingConfig
from rollout_service.core.skipping import PromptHistory

if __name__ == "__main__":
    history = PromptHistory()
    pick = random.Random(0)
    ran = []
    skipped = []
    for epoch in itertools.zip_longest(*json.loads(Path(sys.argv[1]).read_text()).values()):
        for row, rate in pick.sample(list(enumerate(epoch)), len(epoch)):
            if rate is not None and history.should_skip(row, SkippingConfig()):
                history.skip(row)
                skipped.append(0 < rate < 1)
            elif rate is not None:
                history.visit(row, 0 < rate < 1)
                ran.append(0 < rate < 1)
    visits = ran + skipped
    saving = len(visits) / sum(visits) / (len(ran) / sum(ran))
    lost = sum(skipped) / sum(visits)
    print(json.dumps({"times_fewer_samples": round(saving, 3), "informative_skipped": round(lost, 3)}))
