"""An MCP server: on its standard streams, or on the listening socket whose descriptor is given."""

import io
import json
import os
import subprocess
import sys
import time

from mcp.server.mcpserver import Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError

server = MCPServer("toy", log_level="ERROR")
notes = []


@server.tool()
def note(text: str) -> str:
    """Keeps a note, and gives all of them."""
    if not text:
        raise ToolError("a note needs text")
    notes.append(text)
    return ",".join(notes)


@server.tool()
def echo(text: str, number: int, others: list[int]) -> str:
    return json.dumps([text, number, others])


@server.tool()
def look() -> list:
    import PIL.Image

    PIL.Image.new("RGB", (64, 64), "red").save(png := io.BytesIO(), "PNG")
    return ["The screen:", Image(data=png.getvalue(), format="png")]


@server.tool()
def run(command: str) -> str:
    return subprocess.getoutput(command)


@server.tool()
def leave_a_child() -> str:
    return f"{os.getpid()} {subprocess.Popen(['sleep', '600']).pid}"


@server.tool()
def freeze() -> str:
    time.sleep(600)


@server.tool()
def die() -> str:
    print("My last words.", file=sys.stderr, flush=True)
    os._exit(1)


if sys.argv[1:]:
    import uvicorn

    uvicorn.run(server.streamable_http_app(), fd=int(sys.argv[1]), log_level="error")
else:
    server.run()
