"""Pause, Disconnect and Resume, and edits by the user. tests/gui/test_sidebar.py presses the buttons."""

import shutil

import pytest

pytestmark = pytest.mark.version_independent
MOVE_CUBE = "bpy.data.objects['Cube'].location.x += 1"
HANDLER_COUNT = "len(bpy.app.handlers.depsgraph_update_post) + len(bpy.app.handlers.load_post)"


def run_button_action(blender, action):
    return blender.run_code(f"import sys; value = sys.blender_mcp_user_control.{action}()")


def test_pause_refuses_changing_calls_of_every_server(start_client, start_patched_client, start_blender, tmp_path):
    blender = start_blender()
    client = start_client("--port", blender.port, "--paused", FAL_KEY="key", BLENDER_MCP_FAL="http://127.0.0.1:1")
    (tmp_path / "triangle.obj").write_text("v 0 0 0\nv 1 0 0\nv 0 1 0\nf 1 2 3\n")
    calls = [
        ("exec", {"code": "1 + 1"}),
        ("save", {"path": "~/scene.blend"}),
        ("undo", {}),
        ("look", {"show": True}),
        ("look", {"path": "~/view.png"}),
        ("history", {"mark": "first"}),
        ("render", {"path": "~/frame.png"}),
        ("import", {"source": "~/triangle.obj"}),
        ("generate", {"prompt": "a chair"}),
    ]
    for tool, arguments in calls:
        assert "the user has paused" in client.expect_tool_error(tool, **arguments)
    assert client.get_bounds("Cube") == [-1, -1, -1, 1, 1, 1]
    assert client.call_tool("history") == {"checkpoints": []}
    other_version = start_patched_client({"VERSION": "99.0.0"}, "--port", blender.port)
    assert "the user has paused" in other_version.expect_script_error(MOVE_CUBE)
    run_button_action(blender, "resume")
    client.run_script(MOVE_CUBE)
    other_version.run_script(MOVE_CUBE)
    assert blender.eval_expression("bpy.data.objects['Cube'].location.x") == 2


def test_resume_after_disconnect_assumes_that_anything_changed(start_client, start_blender, tmp_path):
    blender = start_blender()
    initial_handler_count = blender.eval_expression(HANDLER_COUNT)
    client = start_client("--port", blender.port)
    first_path = client.call_tool("save", path="~/first.blend")["file"]
    client.run_script(MOVE_CUBE)
    assert run_button_action(blender, "disconnect") == ""
    assert "disconnected" in start_client("--port", blender.port).expect_tool_error("state")
    assert blender.eval_expression(HANDLER_COUNT) == initial_handler_count
    assert blender.get_poll_interval() >= 0.25

    blender.run_code("bpy.data.meshes['Cube'].vertices[0].co.z = 9; bpy.context.view_layer.update()")
    run_button_action(blender, "resume")
    error = client.expect_tool_error("undo")
    assert "the user has edited" in error and "edits may be missing" in error
    assert "meanwhile" not in client.call_tool("state")
    assert blender.get_poll_interval() == 0.005
    client.expect_script_error(f"{MOVE_CUBE}; 1 / 0")
    assert client.get_bounds("Cube")[5] == 9

    run_button_action(blender, "disconnect")
    second_path = str(shutil.copy(first_path, tmp_path / "second.blend"))
    blender.run_code(f"bpy.ops.wm.open_mainfile(filepath={second_path!r})")
    run_button_action(blender, "resume")
    assert "Somebody has opened" in client.expect_script_error(MOVE_CUBE)


def test_new_frame_is_not_reported_as_an_edit(start_client, start_blender):
    blender = start_blender()
    client = start_client("--port", blender.port)
    client.run_script("""
        cube = bpy.data.objects['Cube']
        for frame in (11, 1):
            cube.location.x = frame - 1
            cube.keyframe_insert('location', frame=frame)
    """)
    blender.run_code("bpy.context.scene.frame_set(11)")
    assert client.call_tool("bounds")["meanwhile"] == {"frame": 11}
    blender.run_code("bpy.context.scene.frame_set(1); bpy.data.objects['Cube'].scale.z = 2")
    assert client.call_tool("bounds")["meanwhile"] == {"changed": ["Cube"], "frame": 1}


@pytest.mark.parametrize("options", [["--paused", "--headless"], ["--description", "text"]])
def test_option_without_its_prerequisite_is_rejected(run_cli, options):
    assert f"error: {options[0]} " in run_cli(2, *options)
