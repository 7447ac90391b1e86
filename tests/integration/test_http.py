"""The HTTP transport."""

import asyncio
import contextlib
import http.client
import json
import re
import select
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.blender import wait_until
from support.client import STATELESS_META
from support.constants import TOOL_NAMES

pytestmark = pytest.mark.version_independent
TOKEN = "test-token"
DEFAULT_HEADERS = {"Authorization": f"Bearer {TOKEN}", "Content-Type": "application/json"}
PING = {"jsonrpc": "2.0", "id": 1, "method": "ping"}
ADD_OBJECT_AND_LOOP = "bpy.ops.object.add(); open('started', 'w')\nwhile True: pass"
FILE_CHANGED_MESSAGE = "Somebody has opened"


@pytest.fixture
def start_http_server(start_patched_client, tmp_path):
    """Factory that starts a server with --http and the replaced module `constants`, and returns its port."""
    log_path = tmp_path / "server.log"
    with contextlib.ExitStack() as exit_stack:

        def start_server(*options, token=TOKEN, host="127.0.0.1", **constants):
            log_path.write_text("")
            client = start_patched_client(constants, "--http", 0, *options, BLENDER_MCP_TOKEN=token)
            exit_stack.callback(client.process.terminate)
            return int(wait_until(lambda: re.search(rf"{host}:(\d+)/mcp", log_path.read_text()))[1])

        yield start_server


def send_message(port, message, method="POST", path="/mcp", **headers):
    """Send `message` and return the connection. An underscore in a name in `headers` stands for a hyphen."""
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
    body = message if isinstance(message, bytes) else json.dumps(message)
    extra_headers = {name.replace("_", "-"): value for name, value in headers.items()}
    connection.request(method, path, body, DEFAULT_HEADERS | extra_headers)
    return connection


def post_message(port, message, **keywords):
    """As `send_message`, and return the response's status and body."""
    with contextlib.closing(send_message(port, message, **keywords)) as connection:
        response = connection.getresponse()
        return response.status, response.read().decode()


def build_tool_call(name, meta=None, **arguments):
    params = {"name": "blender_" + name, "arguments": arguments, "_meta": meta}
    return {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}


def build_stateless_headers(name):
    return {"MCP_Protocol_Version": "2026-07-28", "Mcp_Method": "tools/call", "Mcp_Name": "blender_" + name}


def call_tool(port, name, **arguments):
    """Return the text of the tool's result."""
    _, body = post_message(port, build_tool_call(name, **arguments))
    return json.loads(body)["result"]["content"][0]["text"]


def open_session(port):
    """Return the headers that identify a new MCP session."""
    with contextlib.closing(send_message(port, {**PING, "method": "initialize"})) as connection:
        return {"Mcp_Session_Id": connection.getresponse().headers["Mcp-Session-Id"]}


def test_requests_are_authenticated_and_validated(start_http_server):
    port = start_http_server("--allow-host", "host.docker.internal")
    for expected_status, keywords in [
        (200, {}),
        (200, {"Host": "host.docker.internal:80", "Origin": "http://localhost:5678"}),
        (401, {"Authorization": ""}),
        (401, {"Authorization": "Bearer test-tokén"}),
        (403, {"Host": "example.test"}),
        (403, {"Origin": "http://localhost.example.test"}),
        (403, {"Origin": "null"}),
        (404, {"path": "/"}),
        (405, {"method": "GET"}),
        (415, {"Content_Type": "text/plain"}),
        (400, {"MCP_Protocol_Version": "1999"}),
    ]:
        assert post_message(port, PING, **keywords)[0] == expected_status, keywords
    assert post_message(port, b" " * (2**23 + 1))[0] == 413
    assert post_message(port, b"{")[0] == 400
    assert post_message(port, {"jsonrpc": "2.0", "method": "notifications/initialized"}) == (202, "")


def test_stateless_headers_must_match_the_body(start_http_server):
    port = start_http_server()
    headers = build_stateless_headers("job")
    request = build_tool_call("job", STATELESS_META)
    assert post_message(port, request, **headers)[0] == 200
    assert post_message(port, request, **headers | {"Mcp_Name": "=?base64?YmxlbmRlcl9qb2I=?="})[0] == 200
    for message, changed_headers, expected_status, expected_code in [
        *((request, {name: "2025-11-25"}, 400, -32020) for name in headers),
        (build_tool_call("job"), {}, 400, -32602),
        ({**PING, "params": {"_meta": STATELESS_META}}, {"Mcp_Method": "ping"}, 404, -32601),
        ([request], {}, 400, -32600),
    ]:
        status, body = post_message(port, message, **headers | changed_headers)
        assert (status, json.loads(body)["error"]["code"]) == (expected_status, expected_code)


def test_generated_token_is_reused_and_private(start_http_server, tmp_path):
    ports = [start_http_server(token="") for _ in range(2)]
    token_path = tmp_path / ".blender-mcp" / "token"
    token = token_path.read_text().strip()
    assert token_path.stat().st_mode & 0o777 == 0o600
    assert token not in (tmp_path / "server.log").read_text()
    assert [post_message(port, PING, Authorization=f"Bearer {token}")[0] for port in ports] == [200, 200]
    assert post_message(ports[0], PING, Authorization="Bearer ")[0] == 401
    token_path.chmod(0o644)  # as an editor might leave it
    start_http_server(token="")
    assert token_path.stat().st_mode & 0o777 == 0o600


def test_incomplete_request_times_out_without_blocking_others(start_http_server):
    port = start_http_server(REQUEST_TIMEOUT_SECONDS=1.5)
    with socket.create_connection(("127.0.0.1", port), timeout=0.3) as slow_connection, pytest.raises(ConnectionError):
        slow_connection.sendall(b"POST /mcp HTTP/1.1\r\nUnfinished: ")
        for _ in range(20):
            assert post_message(port, PING)[0] == 200
            slow_connection.sendall(b"x")
            with contextlib.suppress(socket.timeout):
                while slow_connection.recv(4096):
                    pass


def test_concurrent_clients_get_their_own_results(start_http_server, headless_options):
    port = start_http_server(*headless_options)
    names = [f"Material{index}" for index in range(50)]
    with ThreadPoolExecutor(len(names)) as pool:
        texts = pool.map(lambda name: call_tool(port, "exec", code=f"bpy.data.materials.new({name!r}).name"), names)
    assert [json.loads(text)["result"] for text in texts] == names


def test_job_outlives_its_request_and_streams_progress(start_http_server, start_blender):
    port = start_http_server("--port", start_blender().port, "--wait", 2)
    wait_until(
        lambda: "object_count" in call_tool(port, "state"), 60
    )  # the first handshake can take longer than --wait
    job_id = json.loads(call_tool(port, "exec", code="import time; time.sleep(3); 7"))["job"]
    _, body = post_message(port, build_tool_call("job", {"progressToken": 1}, job=job_id), Accept="text/event-stream")
    *notifications, response = [json.loads(line.removeprefix("data: ")) for line in body.splitlines() if line]
    assert response["result"]["content"][0]["text"] == '{"result":7}'
    assert {notification["method"] for notification in notifications} == {"notifications/progress"}


def test_stateless_client_cancels_by_disconnecting(start_http_server, headless_options, tmp_path):
    port = start_http_server(*headless_options)
    request = build_tool_call("exec", STATELESS_META, code=ADD_OBJECT_AND_LOOP)
    with contextlib.closing(send_message(port, request, **build_stateless_headers("exec"))):
        wait_until((tmp_path / "started").exists)
    assert json.loads(call_tool(port, "state"))["object_count"] == 3


def test_legacy_client_cancels_only_within_its_session(start_http_server, headless_options, tmp_path):
    port = start_http_server(*headless_options)
    session_headers = open_session(port)
    other_session_headers = open_session(port)
    request = build_tool_call("exec", code=ADD_OBJECT_AND_LOOP)
    cancellation = {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": 1}}
    with contextlib.closing(send_message(port, request, **session_headers)) as connection:
        wait_until((tmp_path / "started").exists)
        post_message(port, cancellation, **other_session_headers)
        assert not select.select([connection.sock], [], [], 1.5)[0]
        post_message(port, cancellation, **session_headers)
        assert connection.getresponse().status == 202
    assert json.loads(call_tool(port, "state"))["object_count"] == 3


@pytest.mark.parametrize(("mode", "revision"), [("auto", "2026-07-28"), ("legacy", "2025-11-25")])
def test_official_client_calls_a_tool(start_http_server, headless_options, mode, revision):
    mcp = pytest.importorskip("mcp")
    from mcp.client.streamable_http import create_mcp_http_client, streamable_http_client

    url = f"http://127.0.0.1:{start_http_server(*headless_options)}/mcp"

    async def run_client():
        async with create_mcp_http_client(headers={"Authorization": f"Bearer {TOKEN}"}) as http_client:
            async with mcp.Client(streamable_http_client(url, http_client=http_client), mode=mode) as client:
                assert client.protocol_version == revision
                assert len((await client.list_tools()).tools) == len(TOOL_NAMES)
                return (await client.call_tool("blender_exec", {"code": "6 * 7"})).content[0].text

    assert asyncio.run(run_client()) == '{"result":42}'


def test_file_change_is_reported_to_each_client(start_http_server, start_blender, tmp_path):
    blender = start_blender()
    port = start_http_server("--port", blender.port)
    sessions = [open_session(port), open_session(port)]
    for headers in [*sessions, {}]:
        post_message(port, build_tool_call("state"), **headers)
    blender.run_code("bpy.ops.wm.read_homefile()")
    for headers in sessions:
        _, body = post_message(port, build_tool_call("exec", code="bpy.ops.object.add()"), **headers)
        assert FILE_CHANGED_MESSAGE in body
    assert FILE_CHANGED_MESSAGE in call_tool(port, "save", path=str(tmp_path / "a.blend"))  # with no session id


def test_chunked_body_is_accepted(start_http_server):
    body = json.dumps(PING).encode()
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", start_http_server(), timeout=60)) as connection:
        connection.request("POST", "/mcp", iter([body[:9], body[9:]]), DEFAULT_HEADERS)
        assert json.load(connection.getresponse())["result"] == {}


def test_pictures_option_replaces_image_content_with_a_path(start_http_server, headless_options, tmp_path):
    image_directory = tmp_path / "images"
    port = start_http_server(*headless_options, "--pictures", image_directory)
    _, body = post_message(port, build_tool_call("look", size=64, shading="wireframe"))
    (content,) = json.loads(body)["result"]["content"]
    assert [str(path) for path in image_directory.iterdir()] == [json.loads(content["text"])["picture"]]


def test_bind_option_selects_the_address(start_http_server):
    port = start_http_server("--bind", "127.0.0.2", host="127.0.0.2")
    socket.create_connection(("127.0.0.2", port)).close()
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", port))


def test_connections_over_the_limit_are_closed(start_http_server):
    address = "127.0.0.1", start_http_server(MAX_HTTP_CONNECTIONS=5)
    with contextlib.ExitStack() as exit_stack:
        *accepted, rejected = [exit_stack.enter_context(socket.create_connection(address, timeout=5)) for _ in range(6)]
        assert rejected.recv(1) == b""
        assert not select.select(accepted, [], [], 0)[0]
