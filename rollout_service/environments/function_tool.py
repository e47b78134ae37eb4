"""A plain Python function as a model's tool."""

import asyncio
import functools
import inspect
import json
from typing import Any

from pydantic import PydanticUserError, TypeAdapter, validate_call
from pydantic.json_schema import GenerateJsonSchema

from rollout_service.errors import ConfigError
from rollout_service.images.sources import is_pillow_image
from rollout_service.model.image_parts import Part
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
        parameters.pop("additionalProperties", None)
        self.schema = tool_of({"name": name, "description": inspect.getdoc(function), "parameters": parameters})
        self._validated = validate_call(for_the_model)

    async def call(self, arguments: dict[str, Any], workspace: Workspace | None) -> str | list[Part]:
        """The result of the model's call. Raises pydantic's `ValidationError`, or what the function does."""
        keywords = self._validated(**arguments) | ({"workspace": workspace} if self.takes_workspace else {})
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


def _content_of(result: object) -> str | list[Part]:
    items = result if isinstance(result, list | tuple) else [result]
    if any(map(is_pillow_image, items)):
        return list(map(_part_of, items))
    return _text_of(result)


def _part_of(item: object) -> Part:
    if is_pillow_image(item):
        return {"type": "image", "image": item}
    if isinstance(item, dict) and item.get("type") == "text":
        return item
    return {"type": "text", "text": _text_of(item)}


def _text_of(result: object) -> str:
    return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)
