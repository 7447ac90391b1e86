"""MCP dispatch, version negotiation and option parsing, in process."""

import json
import threading

import pytest
from support.client import STATELESS_META
from support.helpers import get_tool_text

pytestmark = pytest.mark.version_independent


def test_host_tool_that_releases_its_queue_slot_does_not_block_other_calls(server_module, call_method):
    resume_event = threading.Event()

    @server_module.tool(20, "Download", target=server_module.ExecutionTarget.HOST)
    def blender_download(job):
        """Blocks until `resume_event` is set."""
        job.release_queue_slot()
        resume_event.wait(10)
        return job.call_in_blender(server_module.create_thumbnail_sheet, tiles=[])

    job_id = json.loads(get_tool_text(call_method, "blender_download"))["job"]
    assert get_tool_text(call_method, "blender_state") == '{"blender_state":{}}'
    resume_event.set()
    assert get_tool_text(call_method, "blender_job", job=job_id) == '{"create_thumbnail_sheet":{"tiles":[]}}'


def test_rejected_version_is_not_listed_as_supported(call_method):
    legacy_meta = {**STATELESS_META, "io.modelcontextprotocol/protocolVersion": "2025-11-25"}
    assert "tools" in call_method("tools/list", _meta=legacy_meta)["result"]
    supported = call_method("server/discover", _meta=legacy_meta)["error"]["data"]["supported"]
    assert supported == ["2026-07-28", "2025-06-18", "2025-03-26", "2024-11-05"]


def test_session_metadata_is_ignored_outside_a_session(server_module):
    class RecordingService(server_module.ToolService):
        def submit_call(self, client, name, arguments, cancel_event, *extra_args):
            return lambda on_status: server_module.RpcResponse(server_module.ToolResult({"extra_args": extra_args}))

    meta = {server_module.SESSION_CALL_KEY: {"timeout": 1, "options": {"working_directory": "elsewhere"}}}
    request = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "blender_state", "_meta": meta}}
    session = server_module.McpSession(RecordingService(), server_module.Client())
    result = session.handle_message(request, lambda notification: None)()["result"]
    assert result == {"content": [{"type": "text", "text": '{"extra_args":[]}'}], "isError": False}


def test_only_server_options_are_stored(server_module):
    args = "install --name other --force --bind ::1 --wait 2.0 --assets /a --assets /b --assets /a --offline --port 5"
    expected = "--port 5 --wait 2 --offline --assets /a --assets /b"
    assert server_module.parse_options(args.split()).to_server_args() == expected.split()


def test_line_range_is_inclusive_and_may_be_open(server_module):
    ranges = [server_module.parse_line_range(text) for text in ("3", "3-5", "-5", "3-")]
    assert ranges == [range(3, 4), range(3, 6), range(1, 6), range(3, 10**9 + 1)]


@pytest.mark.parametrize(
    ("flag", "value", "valid_range"),
    [
        ("--port", "65536", "between 0 and 65535"),
        ("--http", "x", "between 0 and 65535"),
        ("--wait", "0", "more than 0"),
        ("--wait", "nan", "more than 0"),
        ("--lines", "5-3", "FROM at most TO"),
        ("--lines", "", "FROM at most TO"),
        ("--session", "../a", "1 to 50"),
    ],
)
def test_option_error_names_flag_value_and_range(server_module, capsys, flag, value, valid_range):
    with pytest.raises(SystemExit):
        server_module.parse_options([flag, value])
    message = capsys.readouterr().err.splitlines()[-1]
    assert flag in message
    assert valid_range in message
    assert message.endswith(f"got {value!r}")
