"""What `check` and a run refuse in a quantized engine, in one that takes no images, and in a teacher."""

import json
import shutil

import pytest

from rollout_service import ConfigError
from rollout_service.cli.check import check
from rollout_service.config.engines.kinds import kinds
from rollout_service.config.loading import load_config
from tests.support.services import settings_in
from tests.support.vision_models import picture, save_vision_model, url_of

FP8 = {"quantization": "fp8"}
AWQ = {"json_model_override_args": {"quantization_config": {"quant_method": "awq"}}}
UNBOUNDED = {"max_staleness": None}


@pytest.fixture
def checked(tiny_model, tmp_path, capsys):
    def checked(model=tiny_model, **changes):
        check(load_config(settings_in(tmp_path, model, rows=2, rewards=["exact_match"], **changes)))
        return capsys.readouterr().out

    return checked


def sglang(args, **others):
    return {"kind": "sglang", "args": args, **others}


@pytest.mark.parametrize(("args", "method"), [(FP8, "fp8"), (AWQ, "awq")])
def test_a_quantized_engine_is_refused_if_the_run_needs_full_updates(checked, args, method):
    with pytest.raises(ConfigError, match=rf"quantized \({method}\), so they cannot be updated"):
        checked(engine=sglang(args))


def test_a_quantized_engine_may_generate_evaluate_take_adapters_or_be_observed(checked, tmp_path):
    assert "quantized (fp8)" in checked(engine=sglang(FP8), batch=UNBOUNDED)
    assert "quantized (fp8)" in checked(engine=sglang(FP8), evaluations=[str(tmp_path / "train.jsonl")])
    assert "quantized (fp8)" in checked(engine=sglang(FP8, lora={"max_rank": 8}))
    assert "quantized" not in checked(engine=sglang(FP8, urls=["http://127.0.0.1:1"], observe_only=True))
    assert "quantized" not in checked(engine=sglang({"quantization": "unquant", "kv_cache_dtype": "fp8_e4m3"}))


def test_a_quantized_engine_must_keep_its_weights_through_a_release(checked):
    saver = FP8 | {"enable_memory_saver": True}
    with pytest.raises(ConfigError, match="enable_weights_cpu_backup"):
        checked(engine=sglang(saver), batch=UNBOUNDED)
    assert "OK" in checked(engine=sglang(saver | {"enable_weights_cpu_backup": True}), batch=UNBOUNDED)


@pytest.fixture
def chat_model(tiny_model, tmp_path):
    """The tiny model, but it also ends at the token 30."""
    folder = shutil.copytree(tiny_model, tmp_path / "chat")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, 30]}))
    return folder


def test_a_teacher_that_ends_where_the_policy_goes_on_is_refused(checked, chat_model):
    teachers = [{"name": "big", "model": str(chat_model)}]
    with pytest.raises(ConfigError, match=r"teacher big: it has another end token, 'w\d+'.* Add 30 to sampling"):
        checked(teachers=teachers)
    assert "never ends" not in checked(teachers=teachers, sampling={"stop_token_ids": [30]})


def test_check_names_an_end_token_that_only_the_policy_has(checked, chat_model, tiny_model):
    assert "The teacher big never ends with 'w" in checked(
        chat_model, teachers=[{"name": "big", "model": tiny_model.as_posix()}]
    )


@pytest.mark.parametrize("whose", ["the policy's", "a teacher's"])
def test_images_are_refused_by_name_for_a_kind_that_takes_none(checked, tmp_path, monkeypatch, whose):
    model = save_vision_model(tmp_path / "vision")
    (tmp_path / "shown.jsonl").write_text(json.dumps({"prompt": "What?", "answer": "a", "image": url_of(picture(0))}))
    settings = {"prompts": [{"path": str(tmp_path / "shown.jsonl"), "image_field": "image"}]}
    if whose == "the policy's":
        settings["engine"] = {"kind": "sglang"}
    else:
        settings |= {"engine": {}, "teachers": [{"name": "big", "model": str(model), "kind": "sglang"}]}
    assert "1 row" in checked(model, **settings)
    monkeypatch.setattr(kinds()["sglang"], "takes_images", False)
    with pytest.raises(ConfigError, match="an engine of the kind sglang takes no images"):
        checked(model, **settings)
