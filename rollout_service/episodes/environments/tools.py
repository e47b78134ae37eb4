"""The tools that the service calls for the model: plain Python functions, and those of MCP servers."""

import asyncio
import functools
import inspect
import json
from typing import Any

from pydantic import PydanticUserError, TypeAdapter, ValidationError, validate_call
from pydantic.json_schema import GenerateJsonSchema

from rollout_service import clock
from rollout_service.config.players import EnvironmentConfig, McpConfig
from rollout_service.episodes.environments.mcp_servers import McpSession, ServerCrashed, import_mcp
from rollout_service.errors import ConfigError, InfrastructureError, describe, is_infrastructure
from rollout_service.images import sources
from rollout_service.model.messages import Part, ToolCall, is_image_part, tool_of
from rollout_service.records import Message
from rollout_service.sandbox.workspace import Workspace
from rollout_service.usercode.loading import Function, find, is_async

TRY_SECONDS = 60  # the most that a server gets to list its tools at the start of a run


class Toolbox:
    """The functions and MCP servers of the config's `tools`. The constructor imports them, or raises `ConfigError`."""

    def __init__(self, entry: EnvironmentConfig) -> None:
        self.functions: dict[str, FunctionTool] = {}
        self.servers = [each for each in entry.tools if isinstance(each, McpConfig)]
        self.confines_servers = bool(entry.workspace)
        if self.servers:
            import_mcp()
        for name in (each for each in entry.tools if isinstance(each, str)):
            found = find(name)
            for function in found if isinstance(found, list | tuple) else [found]:
                if not inspect.isroutine(function):
                    raise ConfigError(f"tools: {name} is not a function, or a list of functions.")
                if function.__name__ in self.functions:
                    raise ConfigError(f"tools: two are called {function.__name__}.")
                self.functions[function.__name__] = FunctionTool(function)
        self.takes_workspace = any(function.takes_workspace for function in self.functions.values())

    async def try_servers(self, seconds: float, workspace: Workspace | None, *, must_reach_urls: bool) -> None:
        """Lists each server's tools once. Raises `ConfigError` if that fails, or if two tools have one name."""
        tools = EpisodeTools(self, workspace)
        seconds = min(seconds, TRY_SECONDS)
        try:
            for server in self.servers:
                if self.confines_servers and not workspace and not isinstance(server.mcp, str):
                    continue
                session = tools.connect(server)
                try:
                    async with clock.timeout(seconds):
                        await tools.add(session)
                except (InfrastructureError, TimeoutError) as error:
                    if must_reach_urls or not session.is_remote:
                        cause = str(error) or f"{session.title} did not list its tools within {seconds:g} s"
                        raise ConfigError(f"tools: {cause}.") from None
        finally:
            await tools.close()


class EpisodeTools:
    """One episode's tools: the toolbox's functions, and a connection of its own to each MCP server."""

    def __init__(self, toolbox: Toolbox, workspace: Workspace | None) -> None:
        self._toolbox = toolbox
        self._workspace = workspace
        self._sessions: list[McpSession] = []
        self._session_of: dict[str, McpSession] = {}  # by the tool's name
        self.schemas = [function.schema for function in toolbox.functions.values()]

    async def open(self) -> None:
        """Connects to all the MCP servers at once, and waits for their tools."""
        for session in list(map(self.connect, self._toolbox.servers)):
            await self.add(session)

    def connect(self, server: McpConfig) -> McpSession:
        """Opens a connection to an MCP server, which lasts until `close`."""
        self._sessions.append(McpSession(server, self._workspace if self._toolbox.confines_servers else None))
        return self._sessions[-1]

    async def add(self, session: McpSession) -> None:
        """Waits for a server's tools. Raises `InfrastructureError`, or `ConfigError` if they cannot be offered."""
        await session.wait_until_open()
        if not session.schemas:
            raise ConfigError(f"tools: {session.title} has none.")
        for schema in session.schemas:
            name = schema["function"]["name"]
            if name in self._session_of or name in self._toolbox.functions:
                raise ConfigError(f"tools: two are called {name}, and one is from {session.title}.")
            self._session_of[name] = session
            self.schemas.append(schema)

    async def run(self, calls: list[ToolCall]) -> list[Message]:
        """Makes the calls one after another, since a call may need what the one before it did."""
        return [{"role": "tool", "tool_call_id": call["id"], "content": await self._result(call)} for call in calls]

    async def close(self) -> None:
        await asyncio.gather(*(session.close() for session in self._sessions))

    async def _result(self, call: ToolCall) -> str | list[Part]:
        """Makes one tool call. An error is returned as its result, since the model caused it and may learn from it."""
        name = call["function"]["name"]
        try:
            arguments = json.loads(call["function"]["arguments"])
            if session := self._session_of.get(name):
                return await session.call(name, arguments)
            if function := self._toolbox.functions.get(name):
                return await function.call(arguments, self._workspace)
            return f"Error: there is no tool {name}."
        except ValidationError as error:
            return "Error: " + "; ".join(f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
        except (Exception, SystemExit) as error:
            if is_infrastructure(error) or isinstance(error, ServerCrashed):
                raise
            return f"Error: {describe(error)}"


class _WithoutTitles(GenerateJsonSchema):
    """A schema generator that leaves out titles, which would repeat the parameters' names in every prompt."""

    def field_title_should_be_set(self, schema: object) -> bool:
        return False


class FunctionTool:
    """A Python function as a tool, with its JSON schema. The constructor raises `ConfigError` if it can have none."""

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
        """Calls the function with the model's arguments. Raises pydantic's `ValidationError`, or what it raises."""
        keywords = _with_exact_integers(self._validated(**arguments), arguments)
        keywords |= {"workspace": workspace} if self.takes_workspace else {}
        if is_async(self._function):
            return _content_of(await self._function(**keywords))
        return _content_of(await asyncio.to_thread(_call_plain, self._function, keywords))


def _models_parameters_of(function: Function) -> Any:
    """Returns a stand-in for validation: it has the function's parameters but `workspace`, and returns its keywords."""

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
    """Restores each of the model's integers that validation has rounded by turning it into a float."""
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
    """Writes a tool's result as JSON text, followed by the images in it. A string or a lone image stays as it is."""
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
