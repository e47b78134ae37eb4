"""Every family's chat template, as TRL ships it."""

import json
import re

import numpy as np
import pytest

from rollout_service import rewards
from rollout_service.model.messages import tool_of
from rollout_service.model.rehearsal import rehearse
from rollout_service.model.template import EXAMPLE_ARGUMENTS, EXAMPLE_CALL, EXAMPLE_TOOL
from tests.support.chat_models import TEMPLATES, dialogue_of, save_chat_model

# The others are TRL's own variants, or take only lists of parts as content.
FAMILIES = [
    file.stem
    for file in sorted(TEMPLATES.glob("*.jinja"))
    if not re.search("training|idefics|llava|smolvlm", file.stem)
]
HAVE_NO_TOOL_ROLE = r"cohere2?|gemma3?|mistral(_v\d)?|olmo3_think.*|phi3.*|phi4"
PARSERS = {
    "deepseekv3_v4": "deepseek_v3",
    "deepseekv4_1_flash": "invoke",
    "gemma4": "gemma4",
    "glm5": "glm",
    "gptoss": "gpt_oss",
    "inkling": "inkling",
    "kimi_k2": "kimi_k2",
    "lfm2_2_5": "lfm2_unescaped",
    "lfm2_2_5_v4": "lfm2",
    "llama3_1": "llama3",
    "minimax": "invoke",
    "mistral_large_4": "mistral",
    "muse_spark": "muse",
    "nemotron_3_nano": "qwen3_coder",
    "olmo3_instruct": "olmo3",
    "qwen2_5": "hermes",
    "qwen3": "hermes",
    "qwen3_6": "qwen3_coder",
    "qwen3_coder": "qwen3_coder",
}
REASONING = r"That is the first\.|</?think>|<\|channel>thought|<channel\|>|analysis.*<\|channel\|>|\s"
OWN_ENDS = {("<|return|>", "<|end|>"), ("<|endoftext|>", "<|im_end|>")}  # the model's, and a history's


@pytest.mark.parametrize("family", FAMILIES)
def test_an_episode_differs_from_the_template_only_by_what_the_model_saw_or_wrote(family, tmp_path):
    with_a_result, with_a_message = rehearse(*dialogue_of(save_chat_model(tmp_path, family)))
    assert bool(with_a_result.failure) == bool(re.fullmatch(HAVE_NO_TOOL_ROLE, family))
    assert with_a_message.failure is None
    for each in (*with_a_result.differences, *with_a_message.differences):
        is_dropped_reasoning = not each.templates and not re.sub(REASONING, "", each.ours)
        assert is_dropped_reasoning or (each.ours, each.templates) in OWN_ENDS


@pytest.mark.parametrize(("family", "name"), PARSERS.items())
def test_a_familys_call_is_read_and_no_part_of_one_vanishes(family, name, tmp_path):
    dialogue, source = dialogue_of(save_chat_model(tmp_path, family))
    parser, text = dialogue.parser(source), dialogue.template(source).example_call()
    [call] = parser.parse(text, prompt_end="", tools=[EXAMPLE_TOOL]).calls
    assert (parser.name, call.name, json.loads(call.arguments)) == (name, "tide_table", EXAMPLE_ARGUMENTS)
    cut = parser.parse(text[: text.index("Havre") + 3], prompt_end="", tools=[EXAMPLE_TOOL])
    assert (cut.malformed, cut.calls, "Le Hav" in cut.content) == (True, [], True)


def test_a_parameter_that_a_schema_refers_to_is_read_by_its_type(tmp_path):
    dialogue, source = dialogue_of(save_chat_model(tmp_path, "qwen3_coder"))
    point = {"$ref": "#/$defs/Point"}
    properties = {"to": point, "via": {"anyOf": [point, {"type": "null"}]}}
    tool = tool_of({"name": "move", "parameters": {"$defs": {"Point": {"type": "object"}}, "properties": properties}})
    parameters = "".join(f'<parameter={name}>\n{{"x": 1}}\n</parameter>\n' for name in properties)
    text = f"<tool_call>\n<function=move>\n{parameters}</function>\n</tool_call>"
    [call] = dialogue.parser(source).parse(text, prompt_end="", tools=[tool]).calls
    assert json.loads(call.arguments) == {"to": {"x": 1}, "via": {"x": 1}}


def test_an_environment_may_write_a_call_flat(tmp_path):
    dialogue, source = dialogue_of(save_chat_model(tmp_path))
    turn = {"role": "assistant", "content": "", "tool_calls": [{"name": "add", "arguments": {"a": 1}}]}
    ids = dialogue.opening([{"role": "user", "content": "Hi"}, turn, {"role": "tool", "content": "1"}], source, [])
    assert '{"name": "add", "arguments": {"a": 1}}' in dialogue.decode(ids)


def test_the_config_may_name_the_parser(tmp_path):
    dialogue, source = dialogue_of(save_chat_model(tmp_path, "qwen3"), parser="glm")
    text = "<tool_call>tide_table<arg_key>days</arg_key><arg_value>3</arg_value></tool_call>"
    assert dialogue.parser(source).parse(text, prompt_end="", tools=[EXAMPLE_TOOL]).calls == [
        ("tide_table", '{"days": 3}')
    ]


@pytest.mark.parametrize(
    ("family", "ending", "role", "expected"),
    [
        ("llama3_1", "<|eom_id|>", "tool", '<|start_header_id|>ipython<|end_header_id|>\n\n"6"<|eot_id|>'),
        ("llama3_1", "<|eot_id|>", "user", "<|start_header_id|>user<|end_header_id|>\n\n6<|eot_id|>"),
        ("llama3_1", "x", "user", "<|eot_id|><|start_header_id|>user"),
        ("gptoss", "<|call|>", "tool", "<|start|>functions.tide_table to=assistant<|channel|>commentary"),
        ("gptoss", "<|return|>", "user", "<|start|>user<|message|>6<|end|>"),
        ("cohere2", "<|END_OF_TURN_TOKEN|>", "user", "<|START_OF_TURN_TOKEN|><|USER_TOKEN|>6"),
        ("glm5", "<|observation|>", "tool", "<tool_response>6</tool_response><|assistant|>"),
        ("gemma4", "<turn|>", "tool", "<|tool_response>response:tide_table{"),
        ("gemma4", "<eos>", "user", "\n<|turn>user"),
        ("gemma4", "<|tool_response>", "tool", "response:tide_table{"),
    ],
)
def test_a_turn_is_closed_once(family, ending, role, expected, tmp_path):
    dialogue, source = dialogue_of(save_chat_model(tmp_path, family))
    tokenizer = dialogue.template(source).tokenizer
    ids = dialogue.continuation(
        [{"role": role, "content": "6"}],
        source,
        last_token=tokenizer.convert_tokens_to_ids(ending),
        calls=[EXAMPLE_CALL] * (role == "tool"),
        tools=[EXAMPLE_TOOL],
    )
    assert tokenizer.decode(ids)[: len(expected)] == expected


def test_reasoning_that_the_prompt_has_opened_is_not_content(tmp_path):
    dialogue, source = dialogue_of(save_chat_model(tmp_path, "qwen3_5_think"))
    context = dialogue.opening("Hi", source, [])
    ids = np.array(dialogue.template(source).tokenizer.encode("Hm.\n</think>\n\nSix.<|im_end|>"), np.int32)
    spelled = dialogue.spell(ids, dialogue._config.sampling)
    parsed = dialogue.parse(context, spelled, source, tools=[], find_calls=False)
    assert (parsed.reasoning, parsed.content) == ("Hm.", "Six.")


@pytest.mark.parametrize("reward", ["math", "code", "rollout_service.examples.code_tests:passes_tests"])
def test_a_reward_reads_what_follows_a_header_with_a_content_type(reward, tmp_path):
    model = save_chat_model(tmp_path, "gptoss")
    dialogue, source = dialogue_of(model, rewards=[{"function": reward}])
    turn = "<|channel|>analysis<|message|>8?<|end|><|start|>assistant<|channel|>final <|constrain|>json<|message|>7"
    ids = np.array(dialogue.template(source).tokenizer.encode(f"{turn}<|return|>"), np.int32)
    assert dialogue.tags_are_read(source)
    assert rewards.math(dialogue.with_tags(ids, dialogue._config.sampling), "7") == 1
