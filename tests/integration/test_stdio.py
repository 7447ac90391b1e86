"""The MCP protocol over stdio."""

import asyncio
import json
import random
import socket

import pytest
from support.blender import build_environment, wait_until
from support.client import SERVER_PYTHON, STATELESS_META
from support.constants import TOOL_NAMES
from support.paths import SERVER_SCRIPT
from support.scripts import INFINITE_LOOP

PARSE_ERROR = -32700
INVALID_REQUEST = -32600
METHOD_NOT_FOUND = -32601
INVALID_PARAMS = -32602
UNSUPPORTED_VERSION = -32022
FUZZ_SCALARS = [None, True, 0, -1, 2**70, 1e308, 0.5]
FUZZ_SCALARS += ["", "*", "Cube", "[", "1-3", "\udc80", "\0", "x" * 5000, "a,b", "1e999"]


def generate_json_value(rng, depth=0):
    if depth > 2 or rng.random() < 0.7:
        return rng.choice(FUZZ_SCALARS)
    items = [generate_json_value(rng, depth + 1) for _ in range(rng.randrange(3))]
    return items if rng.random() < 0.6 else dict(zip(rng.sample(["name", "_meta", "arguments", "id"], 3), items))


@pytest.mark.version_independent
def test_progress_is_sent_only_with_a_progress_token(headless_client):
    params = {"name": "blender_exec", "arguments": {"code": "import time; time.sleep(1.3)"}}
    headless_client.call_method("tools/call", **params)
    assert headless_client.notifications == []
    headless_client.call_method("tools/call", **params, _meta={"progressToken": 0})
    updates = [notification["params"] for notification in headless_client.notifications]
    assert {update["progressToken"] for update in updates} == {0}
    progress_values = [update["progress"] for update in updates]
    assert len(progress_values) > 1
    assert progress_values == sorted(set(progress_values))


def test_closing_stdin_cancels_the_running_call_and_responds(client, marker_path):
    request_id = client.start_tool_call("exec", code=INFINITE_LOOP, args={"mark": str(marker_path)})
    wait_until(marker_path.exists)
    assert client.close() == 0
    assert "Rolled back" in client.wait_for_tool_result(request_id)[1]


@pytest.mark.version_independent
def test_initialize_negotiates_a_legacy_version(start_client):
    client = start_client()
    for requested in ["2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25", "2026-07-28", "1999"]:
        result = client.call_method("initialize", protocolVersion=requested)["result"]
        assert result["protocolVersion"] == (requested if requested.startswith(("2024", "2025")) else "2025-11-25")
        assert result["capabilities"] == {"tools": {}}
        assert "resultType" not in result


@pytest.mark.version_independent
def test_stateless_requests_are_validated_and_get_cache_fields(start_client):
    client = start_client()
    for method in ("server/discover", "tools/list"):
        result = client.call_method(method, _meta=STATELESS_META)["result"]
        assert (result["resultType"], result["ttlMs"], result["cacheScope"]) == ("complete", 0, "private")
    assert client.call_method("ping", _meta=STATELESS_META)["error"]["code"] == METHOD_NOT_FOUND
    assert client.call_method("server/discover")["error"]["code"] == INVALID_PARAMS
    future_meta = {**STATELESS_META, "io.modelcontextprotocol/protocolVersion": "2031"}
    error = client.call_method("tools/list", _meta=future_meta)["error"]
    assert (error["code"], error["data"]["requested"]) == (UNSUPPORTED_VERSION, "2031")


@pytest.mark.version_independent
def test_startup_neither_connects_to_blender_nor_writes_files(start_client):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        client = start_client("--port", listener.getsockname()[1])
        client.call_method("initialize")
        client.call_method("tools/list")
        assert client.close() == 0
        assert not (client.home_directory / ".blender-mcp").exists()
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.mark.version_independent
def test_invalid_lines_get_errors_and_the_server_continues(start_client):
    client = start_client()
    prefix = b'{"jsonrpc":"2.0","id":0,'
    for line, expected_code, expected_id in [
        (b"{oops", PARSE_ERROR, "absent"),
        (b"\xff\xfe\xfd", PARSE_ERROR, "absent"),
        (prefix + b'"method":"ping","params":{"a":NaN}}', PARSE_ERROR, "absent"),
        (b"[" * 100_000, PARSE_ERROR, "absent"),
        (b"[" * 65 + b"]" * 65, PARSE_ERROR, "absent"),
        (b"1" * 2**22, PARSE_ERROR, "absent"),
        (b" " * 2**23 + b"1", INVALID_REQUEST, "absent"),
        (b"[]", INVALID_REQUEST, "absent"),
        (b"7", INVALID_REQUEST, "absent"),
        (b'{"id":0,"method":"ping"}', INVALID_REQUEST, 0),
        (b'{"jsonrpc":"2.0","id":true,"method":"ping"}', INVALID_REQUEST, "absent"),
        (prefix + b'"method":"resources/list"}', METHOD_NOT_FOUND, 0),
        (prefix + b'"method":"tools/call","params":[]}', INVALID_PARAMS, 0),
        (prefix + b'"method":"tools/call","params":{"name":"unknown"}}', INVALID_PARAMS, 0),
        (prefix + b'"method":"tools/call","params":{"name":"blender_state","arguments":3}}', INVALID_PARAMS, 0),
    ]:
        client.write_message(line)
        response = client.read_message()
        assert (response["error"]["code"], response.get("id", "absent")) == (expected_code, expected_id), line[:80]
    client.write_message(b'\r\n{"jsonrpc":"2.0","method":"unknown"}\r\n\xef\xbb\xbf' + prefix + b'"method":"ping"}\r')
    assert client.read_message() == {"jsonrpc": "2.0", "id": 0, "result": {}}


@pytest.mark.version_independent
def test_batch_has_no_response_for_notifications(start_client):
    client = start_client()
    notification = {"jsonrpc": "2.0", "method": "ping"}
    client.write_message([notification])
    client.write_message([{**notification, "id": "a"}, notification, 3])
    assert [response.get("id") for response in client.read_message()] == ["a", None]


@pytest.mark.version_independent
def test_arguments_are_coerced_to_the_schema(headless_client):
    expected = headless_client.call_tool("bounds", objects=["Cube"], children=True, frame=2)
    stringified = {"objects": '["Cube"]', "children": "true", "frame": "2", "collections": None}
    assert headless_client.call_tool("bounds", **stringified) == expected
    injected_by_n8n = {"sessionId": "s", "action": "a", "chatInput": "", "toolCallId": 1, "id": 2}
    assert headless_client.call_tool("bounds", objects="Cube", **injected_by_n8n) == expected
    assert "Did you mean `objects`" in headless_client.expect_tool_error("bounds", object="Cube")
    assert "`limit` must be an integer" in headless_client.expect_tool_error("state", limit=1.5)
    assert "solid, material" in headless_client.expect_tool_error("look", shading="flat")


@pytest.mark.version_independent
def test_calls_run_in_order_and_do_not_block_ping(headless_client):
    code = (
        "import time; time.sleep(args['delay']); bpy.app.driver_namespace.setdefault('order', []).append(args['delay'])"
    )
    delays = [0.5, 0, 0.1]
    request_ids = [headless_client.start_tool_call("exec", code=code, args={"delay": delay}) for delay in delays]
    ping_id = headless_client.send_request("ping")
    assert headless_client.read_message()["id"] == ping_id
    assert [headless_client.wait_for_tool_result(request_id)[0] for request_id in request_ids] == [False] * 3
    assert headless_client.eval_script("bpy.app.driver_namespace['order']") == delays
    assert (headless_client.home_directory / "server.log").read_text().count("blender_exec done in") == 4


@pytest.mark.version_independent
def test_fuzzed_messages_get_one_response_each(start_client):
    client = start_client()
    rng = random.Random(1)
    methods = ["initialize", "ping", "tools/list", "tools/call", "server/discover", "notifications/cancelled"]
    param_names = ["name", "arguments", "_meta", "protocolVersion", "requestId"]
    for request_id in range(1500):
        params = {name: generate_json_value(rng) for name in rng.sample(param_names, 2)}
        message = {"jsonrpc": "2.0", "id": request_id, "method": rng.choice(methods), "params": params}
        message[rng.choice(["jsonrpc", "method", "params", "other", "other"])] = generate_json_value(rng)
        line = json.dumps(message).encode()
        is_truncated = rng.random() < 0.2
        client.write_message(line[: rng.randrange(1, len(line))] if is_truncated else line)
        response = client.read_message(10)
        if is_truncated:
            assert response["error"]["code"] == PARSE_ERROR
            assert "id" not in response
            continue
        assert response["id"] == request_id
        assert ("result" in response) != ("error" in response)
        if message["jsonrpc"] != "2.0" or not isinstance(message["method"], str):
            assert response["error"]["code"] == INVALID_REQUEST
        elif not isinstance(message["params"], (dict, type(None))):
            assert response["error"]["code"] == INVALID_PARAMS
    assert client.close() == 0
    assert client.stdout_queue.empty()


@pytest.mark.version_independent
def test_fuzzed_arguments_cause_no_internal_error(headless_client):
    tools = headless_client.call_method("tools/list")["result"]["tools"]
    rng = random.Random(2)
    headless_client.run_script("bpy.context.scene.camera = None")  # so that no render starts
    for _ in range(600):
        tool = rng.choice(tools)
        names = list(tool["inputSchema"]["properties"])
        arguments = {name: generate_json_value(rng) for name in rng.sample(names, min(2, len(names)))}
        if "shading" in names:
            arguments |= {"size": 64, "shading": "wireframe"}
        request_id = headless_client.start_tool_call(tool["name"].removeprefix("blender_"), **arguments)
        _, text = headless_client.wait_for_tool_result(request_id)
        assert "failed inside Blender" not in text, arguments
        assert "server failed" not in text, arguments
        text.encode()  # raises for a lone surrogate


@pytest.mark.version_independent
@pytest.mark.parametrize(("mode", "revision"), [("auto", "2026-07-28"), ("legacy", "2025-11-25")])
def test_official_client_edits_saves_previews_and_measures(headless_options, tmp_path, mode, revision):
    mcp = pytest.importorskip("mcp")
    args = [str(arg) for arg in (SERVER_SCRIPT, *headless_options)]
    parameters = mcp.StdioServerParameters(command=SERVER_PYTHON, args=args, env=build_environment(tmp_path))

    async def run_client():
        async with mcp.Client(parameters, mode=mode) as client:
            assert client.protocol_version == revision
            assert len((await client.list_tools()).tools) == len(TOOL_NAMES)
            await client.call_tool("blender_exec", {"code": "bpy.data.objects['Cube'].scale.z = 3"})
            assert not (await client.call_tool("blender_save", {"path": str(tmp_path / "a")})).is_error
            assert (await client.call_tool("blender_look", {})).content[1].mime_type == "image/png"
            return json.loads((await client.call_tool("blender_bounds", {})).content[0].text)

    assert asyncio.run(run_client())["total"]["size"] == [2, 2, 6]
    assert (tmp_path / "a.blend").exists()
