"""Calls and headers as models write them, which is not always as their templates do."""

import json

import pytest

from rollout_service.model.messages import tool_of
from rollout_service.model.parsing import Parser, configured_parser
from rollout_service.model.reasoning import after_reasoning

DSML = "\uff5cDSML\uff5c"
BIG = 1234567890123456789
TEXT = {"type": "string"}
POINT = {"$ref": "#/$defs/Point"}


def read(parser, text, **properties):
    """The arguments of each call of the tool `f`, or None if the turn is malformed."""
    definitions = {"Point": {"type": "object"}, "Loop": {"anyOf": [{"$ref": "#/$defs/Loop"}, {"type": "integer"}]}}
    tool = tool_of({"name": "f", "parameters": {"type": "object", "properties": properties, "$defs": definitions}})
    parsed = configured_parser(parser).parse(text, prompt_end="", tools=[tool])
    assert parsed.content == (text if parsed.malformed else parsed.content)
    return None if parsed.malformed else [json.loads(call.arguments) for call in parsed.calls]


def qwen(body):
    return f"<tool_call>\n<function=f>\n{body}\n</function>\n</tool_call>"


def parameter(key, value):
    return f"<parameter={key}>\n{value}\n</parameter>"


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "number"}, str(BIG), BIG),
        ({"type": "number"}, f"{BIG}.0", BIG),
        ({"type": "number"}, "-.5", -0.5),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "integer"}, "3.0", 3),
        ({"type": "integer"}, "1e23", 10**23),
        ({"type": "integer"}, " +007 ", 7),
        ({"type": "integer"}, "0", 0),
        ({"type": "integer"}, "3.5", "3.5"),
        ({"type": "integer"}, "", ""),
        ({"type": "integer"}, "None", None),
        ({"type": "boolean"}, "TRUE", True),
        ({"type": "boolean"}, "0", False),
        ({"type": "array"}, "['Oslo', \"it's\", None, true,]", ["Oslo", "it's", None, True]),
        ({"type": "array"}, "(1, (2), (3,))", [1, 2, [3]]),
        ({"type": "array"}, r"['\d\x41\/', '\ud83c\udf0a']", ["\\dA/", "\U0001f30a"]),
        ({"type": "array"}, "[1, 2", "[1, 2"),
        ({"type": "array"}, "[1] + [2]", "[1] + [2]"),
        ({"type": "object"}, f"{{'a': [{BIG}], 1: False}}", {"a": [BIG], "1": False}),
        ({"allOf": [POINT]}, "{'x': 1}", {"x": 1}),
        ({"$ref": "#/$defs/Loop"}, "4", 4),
        ({"enum": [1, 2]}, "2", 2),
        ({"enum": ["1", "null", None]}, "null", "null"),
        ({"type": "STRING"}, "123", "123"),
        ({"type": "str, optional"}, "true", "true"),
        ({"type": "float"}, "1.50", 1.5),
        ({"type": "List[int]"}, "(1, 2)", [1, 2]),
        (TEXT, "[1]", "[1]"),
        (TEXT, "null", "null"),
        ({"type": ["string", "null"]}, "null", None),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"type": ["string", "integer"]}, "007", "007"),
        ({}, "2", 2),
        ({}, "['a', 1]", ["a", 1]),
        ({}, "1.10", "1.10"),
        ({}, '"quoted"', '"quoted"'),
        ({}, '{\n  "a": 1\n}', '{\n  "a": 1\n}'),
        ({"default": ""}, "2", "2"),
        ({"type": 7, "anyOf": "x", "$ref": "#/a/b"}, "2", 2),
    ],
)
def test_a_bare_value_gets_the_type_of_its_parameter(schema, text, value):
    assert repr(read("qwen3_coder", qwen(parameter("a", text)), a=schema)) == repr([{"a": value}])


@pytest.mark.parametrize("schema", [{}, {"type": ["string", "integer"]}])
def test_deepseeks_mark_says_whether_a_value_is_text(schema):
    values = "".join(
        f'<{DSML}parameter name="{key}" string="{mark}">2</{DSML}parameter>\n'
        for key, mark in (("a", "true"), ("b", "false"))
    )
    text = f'<{DSML}tool_calls>\n<{DSML}invoke name="f">\n{values}</{DSML}invoke>\n</{DSML}tool_calls>'
    assert read("invoke", text, a=schema, b=schema) == [{"a": "2", "b": 2}]


def test_minimaxs_tags_are_text_in_a_call_of_deepseeks():
    value = '<invoke name="f"><parameter name="b">1</parameter>\n</invoke></parameter>\n</invoke>'
    text = (
        f'<{DSML}invoke name="f">\n<{DSML}parameter name="a" string="true">{value}</{DSML}parameter>\n</{DSML}invoke>'
    )
    assert read("invoke", text, a=TEXT, b=TEXT) == [{"a": value}]


def test_a_quoted_value_is_converted_only_if_its_parameter_takes_no_text():
    text = f'<tool_call>{{"name": "f", "arguments": {{"a": "{BIG}", "b": "[\'x\']", "c": "2"}}}}</tool_call>'
    assert read("hermes", text, a={"type": "number"}, b={"type": "array"}, c={}) == [{"a": BIG, "b": ["x"], "c": "2"}]


@pytest.mark.parametrize(
    ("body", "arguments"),
    [
        ("<parameter=a>1</parameter><parameter=b>2</parameter>", {"a": "1", "b": "2"}),
        ("<parameter=a>\n</parameter>\n<parameter=b>\n2</parameter>", {"a": "", "b": "2"}),
        (parameter("a", "1") + "\n" + parameter("unknown", "x"), {"a": "1", "unknown": "x"}),
        (parameter("a", "1</parameter><parameter=unknown>x"), {"a": "1</parameter><parameter=unknown>x"}),
        (parameter("a", qwen(parameter("x", 1)) * 2), {"a": qwen(parameter("x", 1)) * 2}),
        (
            parameter("a", "\n</parameter>\n</function>\n</tool_call>"),
            {"a": "\n</parameter>\n</function>\n</tool_call>"},
        ),
    ],
)
def test_tags_with_one_reading_are_read(body, arguments):
    assert read("qwen3_coder", qwen(body), a=TEXT, b=TEXT) == [arguments]


@pytest.mark.parametrize(
    ("parser", "text"),
    [
        ("qwen3_coder", qwen("<parameter=a>\n1\n" + parameter("b", 2))),
        ("qwen3_coder", qwen(parameter("a", 1) + " and " + parameter("b", 2))),
        ("qwen3_coder", qwen(parameter("a", 1) + "\n" + parameter("a", 2))),
        ("qwen3_coder", qwen(parameter("a", "1</parameter><parameter=b>2"))),
        ("qwen3_coder", qwen("<parameter=a>\n1") + qwen(parameter("a", 2))),
        ("glm", "<tool_call>f<arg_key>a</arg_key><arg_value>1<arg_key>b</arg_key><arg_value>2</arg_value></tool_call>"),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"a": "1", "a": "2"}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"a": 1e400}}</tool_call>'),
        ("gemma4", '<|tool_call>call:f{a:<|"|>1,b:<|"|>2<|"|>}<tool_call|>'),
        ("gemma4", "<|tool_call>call:f{a:{ x:1}}<tool_call|>"),
        ("lfm2_unescaped", r"<|tool_call_start|>[f(a='C:\new')]<|tool_call_end|>"),
        ("lfm2", "<|tool_call_start|>[f('1')]<|tool_call_end|>"),
        ("kimi_k2", "<|tool_call_begin|>0<|tool_call_argument_begin|>{}<|tool_call_end|>"),
    ],
)
def test_a_call_with_two_readings_or_none_is_malformed(parser, text):
    assert read(parser, text, a=TEXT, b=TEXT) is None


def test_a_response_template_keeps_digits_and_reads_python_literals():
    calls = {
        "open_pattern": r"<call (?P<name>\w+)>",
        "close": "</call>",
        "repeats": True,
        "content": "kv-lines",
        "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
    }
    spec = {"start_anchor": "<model>", "fields": {"tool_calls": calls, "content": {}}}
    text = f"<call f>a: {BIG}\nb: ['x']</call>"
    assert read(spec, text, a={"type": "number"}, b={"type": "array"}) == [{"a": BIG, "b": ["x"]}]


def test_kimis_reasoning_content_and_calls_are_read():
    calls = "".join(
        f"<|tool_call_begin|>{name}<|tool_call_argument_begin|>{{}}<|tool_call_end|>\n"
        for name in ("functions.a.b-c:4", "d:5")
    )
    text = f"<think>Hm.</think>Wait.<|tool_calls_section_begin|>\n{calls}<|tool_calls_section_end|>"
    parsed = Parser("kimi_k2").parse(text, prompt_end="", tools=None)
    assert (parsed.reasoning, parsed.content.strip()) == ("Hm.", "Wait.")
    assert (parsed.calls, parsed.call_numbers) == ([("a.b-c", "{}"), ("d", "{}")], ["4", "5"])


@pytest.mark.parametrize(
    "kind", ["", " ", " json", " <|constrain|>json", "<|constrain|>json", " <|constrain|> JSON", " code", "json"]
)
def test_no_header_of_gpt_oss_is_content(kind):
    thought = f"<|channel|>analysis{kind}<|message|>Is it 8?<|end|><|start|>assistant"
    answer = f'<|channel|>final{kind}<|message|>{{"sum": 7}}'
    for find_calls in (True, False):
        parsed = Parser("gpt_oss").parse(thought + answer, prompt_end="", tools=None, find_calls=find_calls)
        assert (parsed.reasoning, parsed.content, parsed.malformed) == ("Is it 8?", '{"sum": 7}', False)
    assert after_reasoning(thought + answer) == after_reasoning(answer) == '{"sum": 7}'


@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>commentary to=functions.f <|constrain|>json",
        "<|channel|>commentary to=functions.f",
        "<|channel|>analysis to=functions.f code",
        "<|channel|>commentary json to=functions.f",
        " to=functions.f<|channel|>commentary <|constrain|>json",
    ],
)
def test_gpt_oss_may_name_the_tool_anywhere_in_a_header(header):
    text = f'<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant{header}<|message|>{{"a": "<|end|>"}}'
    parsed = Parser("gpt_oss").parse(text, prompt_end="", tools=None)
    assert (parsed.content, parsed.calls) == ("Wait.", [("f", '{"a": "<|end|>"}')])


def test_a_call_with_an_argument_beside_its_arguments_is_malformed():
    def parsed(extra):
        text = f'<tool_call>{{"name": "f", "arguments": {{"a": 1}}, {extra}}}</tool_call>'
        return Parser("hermes").parse(text, prompt_end="", tools=None)

    assert (parsed('"b": 2').malformed, parsed('"b": 2').calls) == (True, [])
    assert parsed('"id": "call_0"').calls == [("f", '{"a": 1}')]
