import json

import pytest

from rollout_service import ConfigError
from rollout_service.config.prompts import PromptsConfig
from rollout_service.config.sampling import SamplingConfig
from rollout_service.model.files import inspect_model
from rollout_service.prompts.prompt_set import PromptSet
from rollout_service.prompts.table import load_table
from tests.support.words import BOS, CONTEXT


@pytest.fixture
def prompts_of(tmp_path, tiny_model):
    def prompts_of(*prompts, **settings):
        rows = [{"prompt": prompt, "answer": "w9", "head": f"w{row + 4}"} for row, prompt in enumerate(prompts)]
        (tmp_path / "p.jsonl").write_text("\n".join(json.dumps(row) for row in rows))
        table = load_table([PromptsConfig(path=tmp_path / "p.jsonl", **settings)], lambda _: False, tmp_path)
        return PromptSet(table, inspect_model(str(tiny_model)), SamplingConfig(max_new_tokens=CONTEXT - 10))

    return prompts_of


@pytest.mark.parametrize(("prompt", "chat"), [("w1", None), ("w1", False), ("<s> w1", False)])
def test_there_is_exactly_one_bos(prompts_of, prompt, chat):
    ids = prompts_of(prompt, chat=chat).ids(0).tolist()
    assert (ids[0], ids.count(BOS)) == (BOS, 1)


def test_system_prompt_template_options_and_a_begun_turn(prompts_of):
    prompts = prompts_of("w1", system_prompt="w2", assistant_prefix="w3", chat_template_args={"think": True})
    assert prompts.text(0) == "<s> system w2 user w1 assistant think w3"


@pytest.mark.parametrize(
    ("prefix", "filled"),
    [
        ("{head}", "w5"),
        ("{prompt} {answer}", "w2 w9"),
        ('{"a": {"b": ', '{"a": {"b": '),
        *[(latex, latex) for latex in (r"\boxed{", r"\frac{a}{b}")],
    ],
)
def test_the_assistants_prefix_is_filled_in_as_a_template_is(prompts_of, prefix, filled):
    prompts = prompts_of("w1", [{"role": "user", "content": "w2"}], assistant_prefix=prefix, template="w3 {prompt}")
    assert prompts.text(1) == f"<s> user w3 w2 assistant {filled}"


def test_a_prefix_that_names_no_field_of_the_row_is_refused(prompts_of):
    with pytest.raises(ConfigError, match=r"no field 'haed'.*Check assistant_prefix"):
        prompts_of("w1", assistant_prefix="{haed}")


def test_a_system_prompt_is_sent_as_typed(prompts_of):
    prompts = prompts_of("w1", system_prompt="{head} {answer} {steps} {{head}}")
    assert prompts.text(0) == "<s> system {head} {answer} {steps} {{head}} user w1 assistant "


def test_a_last_assistant_message_is_continued(prompts_of):
    messages = [{"role": "user", "content": "w1"}, {"role": "assistant", "content": "w2"}]
    assert prompts_of(messages).text(0) == "<s> user w1 assistant w2"


def test_a_prompt_that_only_the_template_makes_too_long_is_skipped_and_named(prompts_of, caplog):
    assert prompts_of("w1 " * 8, chat=False).length(0) == 9
    prompts = prompts_of("w1", "w1 " * 8)
    assert [prompts.length(0), prompts.length(1)] == [4, None]
    assert "Skipping the prompt p:2: too long: 11 tokens" in caplog.text


def test_an_id_outside_the_models_vocabulary_is_never_sent(prompts_of):
    with pytest.raises(ConfigError, match=r"none of the 1 can be used.*outside the model's vocabulary"):
        prompts_of("beyond").first_usable()


def test_a_prompt_is_tokenized_once(prompts_of):
    prompts = prompts_of("w1")
    assert prompts.ids(0) is prompts.ids(0)
