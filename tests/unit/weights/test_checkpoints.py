import pytest

from rollout_service import WeightsRefused
from rollout_service.weights.checkpoints import LanguageModelChecker
from tests.support import tiny
from tests.support.broken import BROKEN, broken_checkpoint


@pytest.mark.parametrize("kind", BROKEN)
def test_a_broken_checkpoint_is_refused(tiny_model, tmp_path, kind):
    with pytest.raises(WeightsRefused, match=BROKEN[kind]):
        LanguageModelChecker(str(tiny_model)).check_folder(str(broken_checkpoint(kind, tmp_path / "broken")))


def test_shards_are_one_checkpoint(tiny_model, tmp_path):
    tiny.make_model(1).save_pretrained(tmp_path, max_shard_size="200KB")
    checker = LanguageModelChecker(str(tiny_model))
    assert checker.check_folder(str(tmp_path)) != checker.check_folder(str(tiny_model))
    sorted(tmp_path.glob("*.safetensors"))[1].unlink()
    with pytest.raises(WeightsRefused, match="not a whole checkpoint"):
        checker.check_folder(str(tmp_path))
