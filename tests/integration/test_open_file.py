"""Which file a call changes: refusals, `expect_file`, and chats that share one server process."""

import json
import shutil

import pytest

pytestmark = pytest.mark.version_independent
MOVE_CUBE = "bpy.data.objects['Cube'].location.x += 1"


def parse_overview(error):
    return json.loads(error.partition("Its blender_state: ")[2].partition("\n")[0])


def test_refusal_has_the_overview_and_the_next_edit_runs(start_client, start_blender, tmp_path):
    blender = start_blender()
    client = start_client("--port", blender.port)
    first_path = client.call_tool("save", path="~/first.blend")["file"]
    second_path = str(shutil.copy(first_path, tmp_path / "second.blend"))
    blender.run_code(f"bpy.ops.wm.open_mainfile(filepath={second_path!r}); bpy.data.objects['Light'].name = 'Lamp'")
    assert "Somebody has opened" in client.expect_script_error("bpy.data.objects['Light'].name")
    calls = [{"name": "blender_exec", "arguments": {"code": MOVE_CUBE}}, {"name": "blender_save"}]
    messages = [{"jsonrpc": "2.0", "id": call["name"], "method": "tools/call", "params": call} for call in calls]
    client.write_message("\n".join(map(json.dumps, messages)).encode())
    first_error, second_error = (client.wait_for_tool_result(call["name"])[1] for call in calls)
    overview = parse_overview(first_error)
    assert "Sending the call again changes second.blend." in first_error
    assert overview["file"] == second_path and "Lamp" in json.dumps(overview)
    assert "Nothing ran" in second_error and "Lamp" not in second_error
    assert client.run_script(MOVE_CUBE)["changes"] == {"changed": ["Cube"]}
    assert overview.keys() == client.call_tool("state").keys()
    assert blender.eval_expression("bpy.data.objects['Cube'].location.x") == 1

    blender.run_code(f"bpy.ops.wm.open_mainfile(filepath={first_path!r})")
    assert "warnings" not in client.run_script(MOVE_CUBE, expect_file=first_path)


def test_chats_that_share_a_process_learn_which_file_they_change(start_client, headless_options, tmp_path):
    client = start_client(*headless_options, FAL_KEY="key", BLENDER_MCP_FAL="http://127.0.0.1:1")
    client.run_script(MOVE_CUBE)
    second_path = client.call_tool("save", path="~/second.blend")["file"]
    first_path = client.call_tool("save", path="~/first.blend")["file"]
    assert "open_file" not in client.run_script(MOVE_CUBE)  # Save As continues the same scene

    client.run_script(f"bpy.ops.wm.open_mainfile(filepath={second_path!r})")  # by another chat
    assert client.run_script(MOVE_CUBE)["open_file"] == second_path
    assert client.call_tool("undo")["open_file"] == second_path
    assert second_path in client.expect_script_error("bpy.data.objects['Missing'].location.x = 1")
    assert client.run_script("1 + 1") == {"result": 2}

    (tmp_path / "triangle.obj").write_text("v 0 0 0\nv 1 0 0\nv 0 1 0\nf 1 2 3\n")
    calls = {
        "exec": {"code": MOVE_CUBE},
        "save": {},
        "undo": {"redo": True},
        "history": {"restore": "start"},
        "render": {"path": "~/frame.png"},
        "import": {"source": "~/triangle.obj"},
        "generate": {"prompt": "a chair"},
    }
    errors = [client.expect_tool_error(tool, **arguments, expect_file=first_path) for tool, arguments in calls.items()]
    assert all(f"`expect_file` is {first_path}, but {second_path} is open" in error for error in errors)
    assert parse_overview(errors[0])["file"] == second_path
    assert client.call_tool("save", expect_file=second_path)["file"] == second_path
    assert "must be a string" in client.expect_tool_error("save", expect_file=[1])
