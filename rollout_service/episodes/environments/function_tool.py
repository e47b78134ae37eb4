"""A plain Python function as a model's tool."""

import asyncio
import functools
import inspect
import json
from typing import Any

from pydantic import PydanticUserError, TypeAdapter, validate_call
from pydantic.json_schema import GenerateJsonSchema

from rollout_service.errors import ConfigError
from rollout_service.images import sources
from rollout_service.model.image_parts import Part, is_image_part
from rollout_service.model.tools import tool_of
from rollout_service.sandbox.workspace import Workspace
from rollout_service.usercode.loading import Function, is_async


class _WithoutTitles(GenerateJsonSchema):
    """Leaves out titles, which would repeat the parameters' names in every prompt."""

    def field_title_should_be_set(self, schema: object) -> bool:
        return False


class FunctionTool:
    """A function, with the schema that the model is shown. Making one raises `ConfigError` if it has none."""

    def __init__(self, function: Function) -> None:
        self._function = function
        self.takes_workspace = "workspace" in inspect.signature(function).parameters
        name = function.__name__
        for_the_model = _models_parameters_of(function)
        try:
            parameters = TypeAdapter(for_the_model).json_schema(schema_generator=_WithoutTitles)
        except (PydanticUserError, NameError) as error:
            cause = str(error).splitlines()[0]
            raise ConfigError(f"tools: the parameters of {name} have no JSON schema: {cause}") from None
        if not parameters.get("additionalProperties"):  # it stays for `**keywords`
            parameters.pop("additionalProperties", None)
        self.schema = tool_of({"name": name, "description": inspect.getdoc(function), "parameters": parameters})
        self._validated = validate_call(for_the_model)

    async def call(self, arguments: dict[str, Any], workspace: Workspace | None) -> str | list[Part]:
        """The result of the model's call. Raises pydantic's `ValidationError`, or what the function does."""
        keywords = _with_exact_integers(self._validated(**arguments), arguments)
        keywords |= {"workspace": workspace} if self.takes_workspace else {}
        if is_async(self._function):
            return _content_of(await self._function(**keywords))
        return _content_of(await asyncio.to_thread(_call_plain, self._function, keywords))


def _models_parameters_of(function: Function) -> Any:
    """A function with the same parameters, less `workspace`, that gives its keywords back."""

    @functools.wraps(function)
    def keywords_of(**keywords: object) -> dict[str, object]:
        return keywords

    parameters = [each for name, each in inspect.signature(function).parameters.items() if name != "workspace"]
    keywords_of.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    keywords_of.__annotations__ = {
        each.name: each.annotation for each in parameters if each.annotation is not each.empty
    }
    return keywords_of


def _call_plain(function: Function, arguments: dict[str, Any]) -> object:
    try:
        return function(**arguments)
    except StopIteration as error:  # a future cannot carry one, so the call would never end
        raise RuntimeError("the tool raised StopIteration") from error


def _with_exact_integers(validated: Any, given: Any) -> Any:
    """The validated value, with each whole number that `float` has rounded as the model gave it."""
    if isinstance(validated, float) and isinstance(given, int) and validated != given:
        return given
    if type(validated) is dict and isinstance(given, dict):
        return {key: _with_exact_integers(each, given.get(key)) for key, each in validated.items()}
    if type(validated) in (list, tuple) and isinstance(given, list) and len(given) == len(validated):
        return type(validated)(map(_with_exact_integers, validated, given))
    return validated


def _content_of(result: object) -> str | list[Part]:
    items = result if isinstance(result, list | tuple) else [result]
    parts = [part for item in items for part in _parts_of(item)] if any(map(_is_image, items)) else _in_json(result)
    return parts if any(map(is_image_part, parts)) else str(parts[0]["text"])


def _parts_of(item: object) -> list[Part]:
    return [item] if isinstance(item, dict) and item.get("type") == "text" else _in_json(item)


def _in_json(value: object) -> list[Part]:
    """A value as JSON text, followed by the images in it. Text and an image stay as they are."""
    images: list[Part] = []

    def plain(each: Any) -> object:
        if _is_image(each):
            images.append({"type": "image", "image": each})
            return f"<image {len(images)}>"
        return each.tolist() if sources.is_array(each) else str(each)  # `str` would leave most of an array out

    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=plain)
    return images if _is_image(value) else [{"type": "text", "text": text}, *images]


def _is_image(value: object) -> bool:
    return sources.is_pillow_image(value) or sources.is_array_of_pixels(value)
