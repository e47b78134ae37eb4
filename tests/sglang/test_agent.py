import re

import pytest

import rollout_service
from tests.support import tiny
from tests.support.services import ROOT, eventually, settings_in

AGENT = """
import pathlib, sys, time
sys.path.insert(0, {root!r})
from tests.episodes.toy_agents import ask

def solve(prompt):
    if prompt == "w1":  # for the batch that the update follows
        return float(bool(ask(prompt, max_tokens=2)))
    while not pathlib.Path({go!r}).exists():
        time.sleep(0.05)
    history = [prompt]
    for tokens in (20, 700, 20):
        history += [ask(*history, max_tokens=tokens), "w900 w901"]
    return 1.0
"""


def test_a_three_turn_agent_spans_an_update_and_keeps_its_cache(engine, checkpoints, tmp_path):
    settings = settings_in(
        tmp_path,
        checkpoints[0],
        rows=["w1", "w2 w3 w4"],
        code=AGENT.format(root=str(ROOT), go=str(tmp_path / "go")),
        engine=engine,
        agent={"function": f"{tmp_path}/mine.py:solve"},
        rewards=[],
        filters=[],
        shuffle=False,
        epochs=1,
        sampling={"max_new_tokens": 700, "temperature": 0.7},
        batch={"groups": 1, "group_size": 1, "max_staleness": 1},
    )

    def prefills():
        """SGLang's own count of each one's new and cached tokens."""
        log = "".join(file.read_text() for file in (tmp_path / "run/logs").glob("engine*"))
        return [(int(new), int(cached)) for new, cached in re.findall(r"#new-token: (\d+), #cached-token: (\d+)", log)]

    with rollout_service.launch(settings) as client:
        client.batch(0)
        (tmp_path / "go").touch()
        eventually(lambda: any(cached >= 20 for _, cached in prefills()), every=0.01)  # the second turn has begun
        client.update_weights(checkpoints[1], version=1)
        [sample] = client.batch(1).samples
        [sequence] = sample.sequences
        own = sequence.loss_mask
        starts = [index for index in range(1, len(own)) if own[index] and not own[index - 1]]
        assert len(starts) == 2
        for start in starts:
            # Only the last sampled token and the four of the new message are not cached.
            eventually(lambda start=start: (5, len(sample.prompt_ids) + start - 5) in prefills(), seconds=10)
    assert set(sample.versions[: starts[0]]) == {0, -1}
    assert set(sample.versions[starts[0] : starts[1]]) == {0, 1, -1}
    assert set(sample.versions[starts[1] :]) == {1}
    for version in (0, 1):
        expected = tiny.recomputed(version, sample.prompt_ids, sample.response_ids, 0.7)
        made = sample.versions == version
        assert sample.logprobs[made] == pytest.approx(expected[made], abs=2e-3)
