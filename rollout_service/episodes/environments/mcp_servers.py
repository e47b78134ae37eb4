"""Connects an episode to an MCP server, whose tools the model may call."""

import asyncio
import contextlib
import json
import os
import shlex
import sys
import tempfile
import urllib.parse
from typing import TYPE_CHECKING, Any

from rollout_service.config.players import McpConfig
from rollout_service.errors import ConfigError, InfrastructureError, describe, printable
from rollout_service.model.messages import Part, Tool, is_image_part, tool_of
from rollout_service.sandbox.workspace import Workspace, command_line

if TYPE_CHECKING:
    import mcp
    from mcp.types import CallToolResult, ContentBlock

LOGGED_BYTES = 2**14  # of what a command prints: the last
SHOWN_BYTES = 500  # of that, in the message that it did not start
# The client starts this in a process group of its own. So what the server leaves running is ended with it.
_THEN_END_THE_REST = ["/bin/sh", "-c", '"$@"; kill -s KILL 0', "sh"]
# The client gives this in place of the status, when the answer is an HTTP error and not the server's own.
_HTTP_ERROR = "Server returned an error response"


class ServerCrashed(Exception):
    """An MCP server's process ended during the episode. The message follows the words "the environment"."""

    def __init__(self, message: str, output: str) -> None:
        super().__init__(message)
        self.output = output


def import_mcp() -> None:
    """Raises `ConfigError` unless the client's package is installed."""
    try:
        from mcp import Client, ConnectionClosedError  # noqa: F401
    except ImportError:
        raise ConfigError("tools: an MCP server needs the package mcp: pip install 'rollout-service[mcp]'") from None


class McpSession:
    """One episode's connection to an MCP server, with a process of its own if the server is a command.

    A task of its own holds the client, whose cancel scopes would otherwise reach users' code when the server fails.
    """

    def __init__(self, entry: McpConfig, workspace: Workspace | None) -> None:
        """Begins to connect. A command runs in the sandbox of `workspace`, if there is one."""
        self._server = entry.mcp
        self._workspace = workspace
        self._output = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115  # `close` closes it
        self.is_remote = isinstance(entry.mcp, str)
        self.title = f"the MCP server {_shown(entry.mcp)}"
        self.schemas: list[Tool] = []
        self._opened = asyncio.get_running_loop().create_future()
        self._scope: Any = None
        self._holder = asyncio.create_task(self._hold())

    async def wait_until_open(self) -> None:
        """Waits until the server has listed its tools in `schemas`. Raises `InfrastructureError`."""
        await asyncio.wait([self._opened, self._holder], return_when=asyncio.FIRST_COMPLETED)
        if not self._opened.done():
            raise self._unavailable(self._holder.result())

    async def call(self, name: str, arguments: dict[str, Any]) -> str | list[Part]:
        """Returns a tool call's result. Raises `InfrastructureError` or `ServerCrashed` if the server is gone."""
        import mcp

        if self._holder.done():
            raise self._lost(self._holder.result())
        try:
            return _content_of(await self._client.call_tool(name, arguments))
        except (mcp.ConnectionClosedError, mcp.SessionNotFoundError) as error:
            raise self._lost(error) from None
        except mcp.MCPError as error:
            if self.is_remote and error.message == _HTTP_ERROR:
                raise self._lost(error) from None
            return f"Error: {error.message}"

    async def close(self) -> None:
        """Ends the connection, and the server's process."""
        if self._scope:
            self._scope.cancel()  # unlike the task's own `cancel`, this lets the client end the process
        else:
            self._holder.cancel()
        with self._output:
            await asyncio.wait([self._holder])
            if output := self._last_output(LOGGED_BYTES):
                print(printable(output), file=sys.stderr)

    async def _hold(self) -> Exception | None:
        """Keeps the client open, and returns the error that ended it."""
        import anyio

        try:
            async with contextlib.AsyncExitStack() as stack:
                self._scope = stack.enter_context(anyio.CancelScope())
                self._client = await stack.enter_async_context(self._new_client())
                await self._list_tools()
                with anyio.CancelScope() as self._scope:  # from here on, the client is left in the orderly way
                    self._opened.set_result(None)
                    await anyio.sleep_forever()
        except Exception as error:
            return error
        return None

    def _new_client(self) -> "mcp.Client":
        import mcp

        if isinstance(self._server, str):
            return mcp.Client(self._server, keep_open_on_network_error=True)
        words, variables = (
            command_line(self._workspace, self._server) if self._workspace else (self._server, os.environ)
        )
        shell, *arguments = _THEN_END_THE_REST + words
        folder = self._workspace.path if self._workspace else None
        server = mcp.StdioServerParameters(command=shell, args=arguments, env=dict(variables), cwd=folder)
        return mcp.Client(mcp.stdio_client(server, self._output))

    async def _list_tools(self) -> None:
        cursor = None
        while True:
            page = await self._client.list_tools(cursor=cursor)
            self.schemas += [tool_of(tool.model_dump()) for tool in page.tools]
            if not (cursor := page.next_cursor):
                return

    def _lost(self, error: BaseException | None) -> Exception:
        if self.is_remote:
            return self._unavailable(error)
        return ServerCrashed(f"lost {self.title}, whose process ended", self._last_output(LOGGED_BYTES))

    def _unavailable(self, error: BaseException | None) -> InfrastructureError:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        what = "cannot be reached" if self.is_remote else "did not start"
        cause = self._last_output(SHOWN_BYTES) or (describe(error) if error else "it was closed")
        return InfrastructureError(f"{self.title} {what}: {cause}")

    def _last_output(self, size: int) -> str:
        """Returns the end of what the server's command has printed to its standard error."""
        file = self._output.fileno()
        return os.pread(file, size, max(os.fstat(file).st_size - size, 0)).decode(errors="replace").strip()


def _shown(server: str | list[str]) -> str:
    """Names a server in a message. A URL's user and query are left out, since either may hold a key."""
    if isinstance(server, list):
        return f"`{shlex.join(server)}`"
    url = urllib.parse.urlsplit(server)
    return f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path}"


def _content_of(result: "CallToolResult") -> str | list[Part]:
    parts = list(map(_part_of, result.content))
    if not parts and result.structured_content is not None:
        parts = [{"type": "text", "text": json.dumps(result.structured_content, ensure_ascii=False)}]
    prefix = "Error: " if result.is_error else ""
    if any(map(is_image_part, parts)):
        return [{"type": "text", "text": prefix}, *parts] if prefix else parts
    return prefix + "\n".join(part["text"] for part in parts)


def _part_of(block: "ContentBlock") -> Part:
    """Converts a block of an MCP result. Text and images stay; any other becomes JSON, without its bytes."""
    fields = (block.resource if block.type == "resource" else block).model_dump(mode="json", exclude_none=True)
    encoded = fields.pop("data", None) or fields.pop("blob", None)
    if encoded and fields.get("mime_type", "").startswith("image/"):
        return {"type": "image", "image": f"data:{fields['mime_type']};base64,{encoded}"}
    return {"type": "text", "text": fields["text"] if "text" in fields else json.dumps(fields, ensure_ascii=False)}
