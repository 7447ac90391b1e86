"""Fixtures that load the server in process."""

import pytest
from support.server_import import import_server


@pytest.fixture
def server_module():
    """A separate import of the server module, so that the test can register tools and replace constants."""
    return import_server()


@pytest.fixture
def call_method(server_module):
    """Function that sends a request to an in-process MCP session whose Blender connection echoes each call."""

    class EchoConnection(server_module.BlenderConnection):
        def send_request(self, pending_request, request):
            pending_request.commit()
            return server_module.RpcResponse(server_module.ToolResult({request.operation: request.arguments}))

    settings = server_module.ServiceSettings(response_timeout=0.5, quiet=True)
    session = server_module.McpSession(server_module.JobScheduler(EchoConnection(), settings), server_module.Client())

    def send_request(method, **params):
        request = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        response = session.handle_message(request, lambda notification: None)
        return response() if callable(response) else response

    return send_request
