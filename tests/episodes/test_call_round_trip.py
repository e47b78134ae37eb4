"""Any arguments that a family's own template writes are read back as they were."""

import itertools
import json
import random
import re

import pytest

from rollout_service.model.control_tokens import control_tokens_of
from rollout_service.model.messages import assistant_message, tool_call, tool_of
from tests.episodes.test_templates import PARSERS
from tests.support.chat_models import dialogue_of, save_chat_model

# With these, every way in which one of TRL's templates writes a call is covered.
VARIANTS = [
    "deepseekv3_v5",
    "gemma4_v5",
    "glm4moe",
    "laguna_v3",
    "lfm2_2_5_vl_v2",
    "qwen3_coder_next",
    "qwen3_coder_v2",
]
FAMILIES = [*PARSERS, *VARIANTS]
QUESTION = {"role": "user", "content": "Go."}
ONE_CALL_A_TURN = ("gptoss", "llama3_1")
ESCAPE_EVERYTHING = ("hermes", "deepseek_v3", "kimi_k2", "gpt_oss", "mistral", "llama3", "inkling", "lfm2", "olmo3")
TYPES = {"text": "string", "path": "string", "count": "integer", "size": "number", "force": "boolean"}
TYPES |= {"items": "array", "table": "object"}
TOOLS = [
    tool_of({"name": name, "parameters": {"type": "object", "properties": {k: {"type": t} for k, t in TYPES.items()}}})
    for name in ("save", "my-files.load_2")
]
WORDS = [
    "a",
    "b c",
    "007",
    "3",
    "1.10",
    "true",
    "None",
    "null",
    "é\U0001f30a",
    "\x01",
    "\u2028",
    "&amp;",
    "<b>",
    "</b>",
]
SIGNS = [*" \n\t\r,:=()[]{}<>", "\n\n", "<think>", "</think>", "```"]
QUOTES = ["'", '"', "\\", "\\n", "\\u0041"]
NUMBERS = [0, -1, 7, 2**53 + 1, 1234567890123456789, -(2**63) - 1, 2**64, 10**40 + 1]
REALS = [0.1, -2.5, 3.0, 1e-07, 1e23, 5e-324, 1.7976931348623157e308, 0.30000000000000004]
KEYS = ["a", "b", "k y", "é", "xml:lang", "a.b-c", "1", "name", "it's"]


class Family:
    def __init__(self, name, folder):
        dialogue, source = dialogue_of(save_chat_model(folder, name))
        self.template = dialogue.template(source)
        self.parser = dialogue.parser(source)
        self.most_calls = 1 if name in ONE_CALL_A_TURN else 3
        self.example = self.written([("save", {"text": "x", "count": 1})])
        self.tags = sorted(set(re.findall(r"<[^<>]+>|\[[A-Z_]+\]", self.example)))

    def written(self, calls):
        """What the model writes to make these calls, up to the token that ends its turn."""
        made = [tool_call(f"call{n:05}", name, json.dumps(arguments)) for n, (name, arguments) in enumerate(calls)]
        prompt = self.template.render([QUESTION], TOOLS)
        whole = self.template.render([QUESTION, assistant_message("", "", made)], TOOLS, go_on=False)
        text = whole.removeprefix(prompt) if whole.startswith(prompt) else whole.partition(QUESTION["content"])[2]
        end = self.template.first_end(text, text.find(calls[0][0]))
        return control_tokens_of(self.template.tokenizer).shown(text[: end.start() if end else None])

    def read(self, text):
        """The calls, or None if they are malformed."""
        parsed = self.parser.parse(text, prompt_end="", tools=TOOLS)
        assert parsed.malformed != bool(parsed.calls), text
        return None if parsed.malformed else [(call.name, json.loads(call.arguments)) for call in parsed.calls]

    def read_back(self, calls):
        return self.read(self.written(calls))


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, tmp_path_factory):
    return Family(request.param, tmp_path_factory.mktemp(request.param))


def exactly(calls):
    """Tells 1 from 1.0 and from true, and ignores the order of keys."""
    return json.dumps(calls, sort_keys=True)


def draw_calls(draw, pieces, most):
    def value(kind, depth=0):
        match kind:
            case "string":
                return "".join(draw.choices(pieces, k=draw.randrange(6)))
            case "array":
                return [inner(depth) for _ in range(draw.randrange(3))]
            case "object":
                return {key: inner(depth) for key in draw.sample(KEYS, draw.randrange(3))}
        return draw.choice(
            {"integer": NUMBERS, "number": NUMBERS + REALS, "boolean": [True, False], None: [None]}[kind]
        )

    def inner(depth):
        return value(draw.choice(["string", "number", "boolean", None, *["array", "object"] * (depth < 3)]), depth + 1)

    def call():
        keys = draw.sample(list(TYPES), draw.randrange(5))
        return draw.choice(TOOLS)["function"]["name"], {key: value(TYPES[key]) for key in keys}

    return [call() for _ in range(draw.randint(1, most))]


def test_quotes_numbers_white_space_and_nesting_are_read_back(family):
    draw = random.Random(0)
    pieces = WORDS + SIGNS + ([] if family.parser.name == "lfm2_unescaped" else QUOTES)
    for _ in range(150):
        calls = draw_calls(draw, pieces, family.most_calls)
        assert exactly(family.read_back(calls)) == exactly(calls)


def test_the_formats_own_tags_are_read_back_or_malformed_and_never_give_other_arguments(family):
    draw = random.Random(1)
    pieces = [*WORDS[:3], "\n", " ", *QUOTES, *family.tags, *family.tags, family.example]
    right = 0
    for _ in range(300):
        calls = draw_calls(draw, pieces, family.most_calls)
        read = family.read_back(calls)
        right += exactly(read) == exactly(calls)
        if read is not None and exactly(read) != exactly(calls):
            # No parser can tell apart two calls that are written with the very same characters.
            assert family.written(read) == family.written(calls)
    assert right >= (300 if family.parser.name in ESCAPE_EVERYTHING else 150)


@pytest.mark.parametrize("around", ["{}", "End with {}.", "a\n{}\nb", "{0}{0}"])
def test_a_text_may_hold_any_one_of_the_formats_tags(family, around):
    for tag in family.tags:
        calls = [("save", {"path": "a", "text": around.format(tag), "count": 2})] * min(2, family.most_calls)
        assert family.read_back(calls) == calls


@pytest.mark.parametrize("gap", ["", " ", "\n"])
@pytest.mark.parametrize("key", ["text", "unknown", "path"])
def test_a_text_that_spells_another_argument_with_other_white_space_is_not_that_argument(family, key, gap):
    written = family.written([("save", {"text": "FIRST", "path": "SECOND"})])
    first, last = sorted(map(written.index, ("FIRST", "SECOND")))
    between = re.sub("text|path", key, written[first:last])
    calls = [("save", {"path": re.sub(r"\n|(?<=>)(?=<)", gap, between) + "2"})]
    read = family.read_back(calls)
    assert read in (None, calls) or family.written(read) == family.written(calls)


def test_a_text_may_hold_a_whole_call(family):
    calls = [("save", {"text": f"Write:\n{family.example}\nThen stop.", "count": 2, "path": "a.md"})]
    is_ambiguous = family.parser.name in ("gemma4", "lfm2_unescaped")  # their strings end with what they begin with
    assert family.read_back(calls) == (None if is_ambiguous else calls)


def test_a_call_that_is_cut_off_never_runs_with_less(family):
    calls = [("save", {"text": "a b", "count": 123, "items": [1, 2]})]
    text = family.written(calls)
    for length in range(len(text)):
        parsed = family.parser.parse(text[:length], prompt_end="", tools=TOOLS)
        assert [(call.name, json.loads(call.arguments)) for call in parsed.calls] in ([], calls)


def test_a_long_turn_of_any_repeated_part_is_parsed(family):
    """Were the time quadratic, any of these would take minutes."""
    text = family.written([("save", {"text": "x", "items": [1]})])
    cuts = [match.start() for match in re.finditer(r"[<\[{(]|x|\Z", text)]
    for start, end in itertools.pairwise(cuts):
        for part in (text[start:end], text[start : end - 1], " "):
            turn = text[:end] + part * (100_000 // max(len(part), 1)) + text[end:]
            parsed = family.parser.parse(turn, prompt_end="", tools=TOOLS)
            assert parsed.calls or parsed.content
