"""The Responses API's kinds of tools as plain functions, which are all that chat templates know."""

import json
from dataclasses import dataclass, field

import msgspec
from msgspec import Struct

from rollout_service.episodes.agents.apis import api
from rollout_service.episodes.agents.apis.api import Json
from rollout_service.episodes.agents.exchange import ApiError, CallForm, unsupported
from rollout_service.model.tools import Tool, ToolCall

SEARCH = "tool_search"
_FREE_TEXT = {"type": "string", "description": "The tool's whole input, as plain text."}


class _Format(Struct):
    syntax: str = ""
    definition: str = ""


class _Schema(Struct):
    """The fields that a function's schema lacks, or that are read here."""

    type: str | None = None
    name: str = ""
    description: str | None = None
    defer_loading: bool | None = None
    tools: list[Json] = []  # a namespace's
    format: _Format | None = None  # a custom tool's
    execution: str = "server"  # a search's


@dataclass(slots=True)
class ResponsesTools:
    """One request's tools."""

    shown: list[Tool] = field(default_factory=list)
    deferred: list[Tool] = field(default_factory=list)
    forms: dict[str, CallForm] = field(default_factory=dict)  # by the name that the model knows

    def declare(self, schemas: list[Json]) -> None:
        for tool, is_deferred in self._read(schemas, None):
            (self.deferred if is_deferred else self.shown).append(tool)

    def load(self, schemas: list[Json]) -> str:
        """Takes the tools that a search has found, and gives the text in which the model reads of them."""
        tools = [tool for tool, _ in self._read(schemas, None)]
        self.deferred += tools
        return "\n".join(map(api.schema_text, tools)) or "No tools were found."

    def _read(self, schemas: list[Json], namespace: _Schema | None) -> list[tuple[Tool, bool]]:
        """Each tool, and whether it is deferred."""
        tools = []
        for schema in schemas:
            fields = msgspec.convert(schema, _Schema)
            if fields.type == "namespace" and not namespace:
                tools += self._read(fields.tools, fields)
                continue
            [tool] = api.tools_of([_as_a_function(schema, fields)], "function")
            function = tool["function"]
            form = CallForm(fields.type or "function", function["name"], namespace.name if namespace else None)
            function["name"] = flat_name(form.name, form.namespace)
            if namespace and namespace.description:
                function["description"] = f"{namespace.description}\n{function['description']}"
            if self.forms.setdefault(function["name"], form) != form:
                raise ApiError(f"tools: two would have the name {function['name']}.", param="tools")
            tools.append((tool, bool(fields.defer_loading)))
        return tools


def flat_name(name: str, namespace: str | None) -> str:
    """The name by which the model knows a tool."""
    return f"{namespace.rstrip('_')}__{name}" if namespace and namespace != "functions" else name


def item_of(call: ToolCall, form: CallForm | None) -> Json:
    """The output item that makes the client run this call."""
    name = call["function"]["name"]
    arguments = call["function"]["arguments"]
    form = form or CallForm("function", name, None)
    item = {"call_id": call["id"], "status": "completed"}
    if form.kind == SEARCH:
        searched = {"execution": "client", "arguments": json.loads(arguments)}
        return {"type": "tool_search_call", "id": f"tsc_{call['id']}", **item, **searched}
    item |= {"name": form.name} | ({"namespace": form.namespace} if form.namespace else {})
    if form.kind == "custom":
        return {"type": "custom_tool_call", "id": f"ctc_{call['id']}", **item, "input": json.loads(arguments)["input"]}
    return {"type": "function_call", "id": f"fc_{call['id']}", **item, "arguments": arguments}


def _as_a_function(schema: Json, fields: _Schema) -> Json:
    if fields.type == SEARCH:
        if fields.execution != "client":
            raise unsupported("tools", f" of the type {SEARCH!r} that the server runs")
        return schema | {"type": "function", "name": SEARCH}
    if fields.type != "custom":
        return schema
    description = fields.description or ""
    if fields.format and fields.format.definition:
        description += f"\nIts input follows this {fields.format.syntax} grammar:\n{fields.format.definition}"
    parameters = {"type": "object", "properties": {"input": _FREE_TEXT}, "required": ["input"]}
    return {"name": fields.name, "description": description, "parameters": parameters}
