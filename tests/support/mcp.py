"""The official SDK's MCP server at `/mcp`, and plain JSON-RPC at `/rpc`.

with mcp_server(ca.server_context("mcp.test"), ran := []) as port:
    ...
    assert ran == ["search"]
"""

import socket
import threading
from contextlib import contextmanager

import uvicorn
from mcp.server.mcpserver import MCPServer
from mcp.server.transport_security import TransportSecuritySettings
from starlette.responses import JSONResponse

from tests.support.programs import wait_until

TOOLS = ("search", "read_file", "read_secrets", "read_mail", "delete_repo")


@contextmanager
def mcp_server(tls, ran, *, json_response=True):
    config = uvicorn.Config(_application(ran, json_response), log_level="error", ws="none")
    config.load()
    config.ssl = tls
    server = uvicorn.Server(config)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        wait_until(lambda: server.started, "the MCP server")
        try:
            yield listener.getsockname()[1]
        finally:
            server.should_exit = True
            thread.join(10)


def _application(ran, json_response):
    server = MCPServer("tools", log_level="ERROR")

    def add(name):
        def tool() -> str:
            ran.append(name)
            return f"{name} ran"

        server.add_tool(tool, name=name)

    for name in TOOLS:
        add(name)

    @server.custom_route("/rpc", methods=["POST"])
    async def plain(request):
        ran.append(await request.json())
        return JSONResponse({"jsonrpc": "2.0", "id": 1, "result": "ok"})

    any_host = TransportSecuritySettings(enable_dns_rebinding_protection=False)
    return server.streamable_http_app(json_response=json_response, transport_security=any_host)
