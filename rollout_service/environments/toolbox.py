"""Plain Python functions as a model's tools."""

import asyncio
import functools
import inspect
import json
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from pydantic import PydanticUserError, TypeAdapter, ValidationError, validate_call
from pydantic.json_schema import GenerateJsonSchema

from rollout_service.errors import ConfigError, describe
from rollout_service.images.sources import is_pillow_image
from rollout_service.model.image_parts import Part
from rollout_service.model.tools import Tool, ToolCall, tool_of
from rollout_service.records import Message
from rollout_service.usercode.loading import Function, find, is_async


class _WithoutTitles(GenerateJsonSchema):
    """They repeat the parameters' names, in every prompt."""

    def field_title_should_be_set(self, schema: object) -> bool:
        return False


class Toolbox:
    """Each name is that of a function, or of a list of them. Making one imports them, and raises `ConfigError`."""

    def __init__(self, names: list[str]) -> None:
        self.schemas: list[Tool] = []
        self._functions: dict[str, Function] = {}
        for name in names:
            found = find(name)
            for function in found if isinstance(found, list | tuple) else [found]:
                if not inspect.isroutine(function):
                    raise ConfigError(f"tools: {name} is not a function, or a list of functions.")
                self._add(function)

    async def run(self, calls: list[ToolCall]) -> list[Message]:
        """One after another, since a call may need what the one before it did."""
        return [{"role": "tool", "tool_call_id": call["id"], "content": await self._result(call)} for call in calls]

    def _add(self, function: Any) -> None:
        name = function.__name__
        if name in self._functions:
            raise ConfigError(f"tools: two are called {name}.")
        try:
            parameters = TypeAdapter(function).json_schema(schema_generator=_WithoutTitles)
        except (PydanticUserError, NameError) as error:
            cause = str(error).splitlines()[0]
            raise ConfigError(f"tools: the parameters of {name} have no JSON schema: {cause}") from None
        parameters.pop("additionalProperties", None)
        self.schemas.append(tool_of({"name": name, "description": inspect.getdoc(function), "parameters": parameters}))
        self._functions[name] = validate_call(function)

    async def _result(self, call: ToolCall) -> str | list[Part]:
        """An error is a result too: the model caused it, and may learn from it."""
        name = call["function"]["name"]
        arguments = json.loads(call["function"]["arguments"])
        if not (function := self._functions.get(name)):
            return f"Error: there is no tool {name}."
        try:
            result = await (function(**arguments) if is_async(function) else _in_a_thread(function, arguments))
            return _content_of(result)
        except ValidationError as error:
            return "Error: " + "; ".join(f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
        except (Exception, SystemExit) as error:
            return f"Error: {describe(error)}"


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


async def _in_a_thread(function: Function, arguments: dict[str, object]) -> object:
    """One of its own: in a pool, calls would wait behind slow ones, and those that hang would use it up."""
    thread = ThreadPoolExecutor(1)
    try:
        return await asyncio.get_running_loop().run_in_executor(thread, functools.partial(function, **arguments))
    finally:
        thread.shutdown(wait=False)
