import copy

import pytest
import torch

from rollout_service import WeightsRefused
from rollout_service.core.messages import digests_differ
from rollout_service.weights.format import files
from rollout_service.weights.format.checkpoints import Checker, LanguageModelChecker
from rollout_service.weights.send.buckets import Inspection
from tests.support import families, tiny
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


@pytest.mark.parametrize("family", ["qwen3_next", "qwen3_5", "glm4_moe"])
def test_a_folder_may_lack_what_transformers_drops_and_nothing_else(family, tmp_path):
    start = families.published(family, tmp_path / "start")
    checker = LanguageModelChecker(str(start))
    families.trained(start, 0).save_pretrained(tmp_path / "saved")
    contents = checker.check_folder(str(tmp_path / "saved"))
    assert (contents.partial, contents.digest) == (True, checker.starting_digest())
    assert not checker.check_folder(str(start)).partial
    for name in [name for name in checker.layout().shapes if "layers.1." in name or "visual" in name]:
        with pytest.raises(WeightsRefused, match="lacks 1 of"):
            checker.layout().check_complete(checker.layout().shapes.keys() - {name}, "It", needs_buffers=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_folder_and_its_tensors_have_one_digest_that_one_step_of_one_value_changes(dtype, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_PIECE_BYTES", 4096)
    model = tiny.make_model(0, hidden_size=63).to(dtype)
    model.save_pretrained(tmp_path)
    checker = LanguageModelChecker(str(tmp_path))

    def digest(model):
        inspection = Inspection(checker.layout())
        list(inspection.of([list(model.state_dict().items())]))
        return inspection.digest

    assert digest(model) == checker.starting_digest()
    assert not digests_differ(digest(copy.deepcopy(model).float()), digest(model))
    assert not digests_differ(digest(copy.deepcopy(model).bfloat16()), digest(model))
    model.model.norm.weight.data[62] += max(torch.finfo(dtype).eps, 2**-7 if dtype == torch.float16 else 0)
    assert digests_differ(digest(model), checker.starting_digest())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_one_value_that_is_not_finite_is_found(dtype, value, tiny_model, tmp_path):
    model = tiny.make_model(1).to(dtype)
    model.model.embed_tokens.weight.data[500, 7] = value
    model.save_pretrained(tmp_path)
    checker = LanguageModelChecker(str(tiny_model))
    with pytest.raises(WeightsRefused, match=r"embed_tokens\.weight has a NaN or an infinity"):
        checker.check_folder(str(tmp_path))
    with pytest.raises(WeightsRefused, match=r"embed_tokens\.weight has a NaN or an infinity"):
        list(Inspection(checker.layout()).of([list(model.state_dict().items())]))


def test_the_files_of_a_users_engine_are_told_apart_by_content(tmp_path):
    for name, content in (("a", "1"), ("b", "1"), ("c", "2")):
        (tmp_path / name).mkdir()
        (tmp_path / name / "policy.pt").write_text(content)
    a, b, c = (Checker("m").check_folder(str(tmp_path / name)).digest for name in "abc")
    assert (digests_differ(a, b), digests_differ(a, c)) == (False, True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.float8_e5m2])
def test_values_are_rounded_as_torch_rounds_them(dtype):
    patterns = torch.randint(-(2**31), 2**31, (2**16,), generator=torch.Generator().manual_seed(0), dtype=torch.int32)
    ties = patterns >> 16 << 16 | 0x8000
    values = torch.cat([patterns, ties, torch.tensor([2**31 - 1, -1], dtype=torch.int32)]).view(dtype)
    name = {torch.float32: "F32", torch.float16: "F16", torch.float8_e5m2: "F8_E5M2"}[dtype]
    rounded = torch.from_numpy(files._bfloat16_bits(values.view(torch.uint8).numpy(), name)).view(torch.bfloat16)
    torch.testing.assert_close(rounded, values.to(torch.bfloat16), rtol=0, atol=0, equal_nan=True)
