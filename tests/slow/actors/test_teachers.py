"""A teacher that the service starts on the transformers engine."""

import psutil
import pytest

import rollout_service
from tests.support import tiny
from tests.support.services import eventually, settings_in, title_of


def servers_of(model):
    titles = {process: title_of(process) for process in psutil.process_iter()}
    return [each for each, title in titles.items() if f"--model-path {model} " in title and "lifeline" not in title]


def test_its_log_probs_are_right_for_long_samples_also_after_each_part_is_killed(on_cluster, tmp_path):
    """A prompt of 1,100 tokens takes more than one pass."""
    start, teacher = (tiny.save_model(tmp_path / str(seed), seed, context=2048) for seed in (0, 1))
    settings = settings_in(
        tmp_path,
        start,
        rows=[" ".join([f"w{row}"] * [3, 1015, 1100][row % 3]) for row in range(30)],
        teachers=[{"name": "big", "model": str(teacher)}],
        batch={"groups": 3, "group_size": 2, "max_staleness": 0},
        filters=[],
        shuffle=False,
        sampling={"temperature": 0.7, "max_new_tokens": 12},
    )

    with rollout_service.launch(settings) as client:
        rows = []
        for step in range(3):
            batch = client.batch(step)
            rows += [group.metadata["row"] for group in batch.groups]
            tensors = batch.to_torch()
            for row, sample in enumerate(batch.samples):
                expected = tiny.recomputed(1, sample.prompt_ids, sample.response_ids)
                assert tensors["big_logprobs"][row][tensors["loss_mask"][row]].numpy() == pytest.approx(
                    expected, abs=1e-4
                )
            assert batch.metrics["score/big_kl/after_filter"] > 0.1
            if step == 0:
                servers_of(teacher)[0].kill()
            elif step == 1:
                next(each for each in servers_of(teacher)[0].parents() if "ray::Teacher" in title_of(each)).kill()
            client.update_weights(start, version=step + 1)
        assert sorted(rows) == list(range(9))
    eventually(lambda: not servers_of(teacher))
