import matplotlib

from rollout_service import Evaluation
from rollout_service.trainers.grpo.train import plot


def test_the_unscored_prompts_stand_beside_their_point(tmp_path):
    whole = Evaluation("held", 0, prompts=4, failed=0, mean_reward=0.5, pass_at_k={})
    partial = Evaluation("held", 5, prompts=1, failed=2, skipped=1, mean_reward=0.25, pass_at_k={})
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        plot({}, [whole, partial], tmp_path / "plot.svg")
    drawn = (tmp_path / "plot.svg").read_text()
    assert [words in drawn for words in ("2 failed", "1 skipped", "0 failed")] == [True, True, False]
