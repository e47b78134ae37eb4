import pytest

from tests.support import tiny
from tests.support.live_updates import LiveUpdates

TOLERANCE = 1e-4


class TestLiveUpdates(LiveUpdates):
    @pytest.mark.parametrize("as_tensors", [False, True], ids=["folder", "tensors"])
    def test_log_probs_are_exact_on_both_sides_of_an_update(self, run, checkpoints, as_tensors):
        samples = []
        while sum(len(set(sample.versions)) > 1 for sample in samples) < 2:
            assert len(samples) < 200, "no update came in the middle of a response"
            for seed in (1, 2, 3):
                run.send(tiny.make_model(seed) if as_tensors else checkpoints[seed], seed)
            samples += run.check()

        def difference(sample, version):
            expected = tiny.recomputed(run.seeds[version], sample.prompt_ids, sample.response_ids, 0.7)
            return abs(sample.logprobs - expected)[sample.versions == version].max()

        worst = max(difference(sample, version) for sample in samples for version in set(sample.versions.tolist()))
        print(f"The worst of {sum(len(sample.versions) for sample in samples)} log-probs is off by {worst:.1e}")
        assert worst < TOLERANCE
