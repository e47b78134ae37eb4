"""A run goes on only with the weights, the tokenizer and the chat template that it began with."""

import json
import shutil

import pytest

from rollout_service import ConfigError
from rollout_service.journal.identity import check_same_run, identity_of
from rollout_service.model.files import inspect_model
from tests.support import tiny
from tests.support.world import config_of


@pytest.fixture
def model(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


def identity(model, **source):
    config = config_of(prompts=[{"path": "p.txt", **source}])
    return identity_of(config, inspect_model(str(model)), "p", exporting=False)


def edit(file, change):
    content = json.loads(file.read_text())
    change(content)
    file.write_text(json.dumps(content))


@pytest.mark.parametrize(
    ("file", "change"),
    [
        ("tokenizer.json", lambda it: it["model"]["vocab"].update(w30=it["model"]["vocab"]["w31"])),
        ("tokenizer.json", lambda it: it.update(normalizer={"type": "Lowercase"})),
        ("tokenizer.json", lambda it: it.update(post_processor=None)),
        ("tokenizer.json", lambda it: it["added_tokens"].pop()),
        ("tokenizer_config.json", lambda it: it.update(eos_token="w30")),
        ("tokenizer_config.json", lambda it: it.update(additional_special_tokens=["w30"])),
    ],
)
def test_a_changed_tokenizer_is_refused(model, file, change):
    stored = identity(model)
    edit(model / file, change)
    with pytest.raises(ConfigError, match=r"a change of the tokenizer \(its files differ\)\."):
        check_same_run(stored, identity(model), model)


def test_a_changed_chat_template_is_refused_wherever_it_is_given(model):
    stored = identity(model)
    changed = [identity(model, chat_template_args={"chat_template": "other"})]
    (model / "chat_template.jinja").write_text("other")
    changed.append(identity(model))
    (model / "chat_template.jinja").unlink()
    edit(model / "tokenizer_config.json", lambda it: it.update(chat_template="other"))
    for given in [*changed, identity(model)]:
        with pytest.raises(ConfigError, match="a change of the chat template"):
            check_same_run(stored, given, model)


def test_changed_weights_are_refused_also_in_torchs_own_format(model):
    (model / "model.safetensors").rename(model / "pytorch_model.bin")
    stored = identity(model)
    (model / "pytorch_model.bin").write_text("other")
    with pytest.raises(ConfigError, match="a change of the model's weights"):
        check_same_run(stored, identity(model), model)


def test_files_that_have_moved_or_were_only_written_anew_are_the_same(model, tiny_model):
    (model / "chat_template.jinja").unlink()
    edit(model / "tokenizer_config.json", lambda it: it.update(chat_template=tiny.TEMPLATE, model_max_length=9))
    edit(model / "tokenizer.json", lambda it: it.update(truncation={"max_length": 9}))
    assert identity(model) == identity(tiny_model)
