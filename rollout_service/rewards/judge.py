"""The built-in reward that asks a model, behind any OpenAI-compatible URL."""

import functools
import json
import os
import urllib.parse
from typing import Annotated, Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace
from pydantic import Field

from rollout_service.config.functions import FunctionConfig
from rollout_service.errors import ConfigError, shorten
from rollout_service.rewards.forms import native
from rollout_service.rewards.forms.form import Form, Scores
from rollout_service.rewards.judge_reply import verdict_in
from rollout_service.rewards.judge_template import JudgeTemplate
from rollout_service.rewards.posting import QUOTED_CHARACTERS, Tries, TrySeconds, Url, post
from rollout_service.usercode.job import JobError
from rollout_service.usercode.loading import Function

CONCURRENCY = 16
REASON_CHARACTERS = 2000  # that are kept
_ROUTE = "/chat/completions"
# Its example is not valid JSON, so that a model that repeats it has given no verdict.
_INSTRUCTION = (
    'Reply with one JSON object and nothing else: {{"reason": "one sentence", "score": a number from 0 to {:g}}}'
)
_OUR_KEYS = ("model", "messages", "stream", "n")  # of a request
_UNFINISHED = ("length", "content_filter", "abort")
_template = functools.cache(JudgeTemplate)


class _Message(Struct):
    content: str | None = None


class _Choice(Struct):
    message: _Message
    finish_reason: str | None = None


class _ChatCompletion(Struct):
    choices: Annotated[list[_Choice], msgspec.Meta(min_length=1)]


async def judge(
    completion: str,
    prompt: Any,
    metadata: dict[str, Any],
    url: Url,
    model: Annotated[str, Field(min_length=1)],
    template: str,
    answer: Any = None,
    max_score: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 1,
    request: dict[str, Any] | None = None,
    concurrency: Annotated[int, Field(ge=1, le=4096)] = CONCURRENCY,  # the scorer keeps to it, above all processes
    tries: Tries = 3,
    seconds: TrySeconds = 60,
    token_variable: str | None = None,
) -> Scores:
    """The model's score as a share of `max_score`, and its reason."""
    values = {"completion": completion, "prompt": prompt, "answer": answer, "metadata": metadata}
    question = f"{_template(template).fill(values).rstrip()}\n\n{_INSTRUCTION.format(max_score)}"
    body = {"model": model, "messages": [{"role": "user", "content": question}], **(request or {})}
    answered = await post(_chat_route(url), body, tries=tries, seconds=seconds, token_variable=token_variable)
    score, reason = verdict_in(_reply_in(answered), _template(template).quotable(values), max_score)
    return {"reward": score / max_score, "reason": shorten(reason, REASON_CHARACTERS)}


def form_of(function: Function, entry: FunctionConfig) -> Form | None:
    """None for any other function. Raises `ConfigError` for arguments that could never work."""
    if function is not judge:
        return None
    form = native.form_of(function, entry)
    template = _template(entry.args["template"])
    for key in _OUR_KEYS:
        if key in (entry.args.get("request") or {}):
            raise ConfigError(f"args.request: {key} is for the judge itself to set.")
    variable = entry.args.get("token_variable")
    if variable and not os.environ.get(variable):
        raise ConfigError(f"args.token_variable: the environment variable {variable} is not set.")
    concurrency = entry.args.get("concurrency", CONCURRENCY)
    return Form(
        form.call, form.read, replace(form.traits, needs_answer="answer" in template.fields, concurrency=concurrency)
    )


def _chat_route(url: str) -> str:
    parts = urllib.parse.urlsplit(url)
    return parts._replace(path=parts.path.rstrip("/").removesuffix(_ROUTE) + _ROUTE).geturl()


def _reply_in(answered: object) -> str:
    try:
        choice = msgspec.convert(answered, _ChatCompletion).choices[0]
    except msgspec.ValidationError:
        quoted = shorten(json.dumps(answered), QUOTED_CHARACTERS)
        raise JobError(f"got {quoted} from its server, where a chat completion is expected") from None
    if choice.finish_reason in _UNFINISHED:
        advice = ". Raise args.request.max_tokens" if choice.finish_reason == "length" else ""
        raise JobError(f"got a reply that was cut off, with the finish_reason {choice.finish_reason!r}{advice}")
    return choice.message.content or ""
