"""blender_exec: preconditions and blocked operations, in a GUI Blender."""

import json
import shutil
import time

from support.client import run_command
from support.helpers import get_cube_x
from support.scripts import MOVE_LIGHT, build_move_script


def open_other_file(gui_blender):
    """Open a copy of the scene as the user would, and return its path."""
    other_path = gui_blender.home_directory / "other.blend"
    gui_blender.run_code(f"bpy.ops.wm.save_as_mainfile(filepath={str(other_path)!r}, copy=True)")
    gui_blender.run_code(f"bpy.ops.wm.open_mainfile(filepath={str(other_path)!r})")
    time.sleep(0.5)
    return other_path


def test_externally_opened_file_blocks_the_next_edit(shared_gui_client, shared_gui_blender, tmp_path):
    original_path = str(tmp_path / "original.blend")
    shared_gui_client.call_tool("save", path=original_path)
    other_path = shutil.copy(original_path, str(tmp_path / "other.blend"))
    shared_gui_blender.run_code(f"bpy.ops.wm.open_mainfile(filepath={other_path!r})")
    assert "other.blend" in shared_gui_client.call_tool("bounds")["warnings"][0]
    text = shared_gui_client.expect_script_error(build_move_script(1))
    assert original_path in text and other_path in text
    assert get_cube_x(shared_gui_client) == 0
    shared_gui_client.run_script(build_move_script(1))
    shared_gui_blender.run_code(f"bpy.ops.wm.open_mainfile(filepath={original_path!r})")
    assert shared_gui_client.call_tool("state")["file"] == original_path
    shared_gui_client.run_script(build_move_script(2))
    shared_gui_blender.run_code("bpy.ops.wm.read_homefile()")
    assert "untitled" in shared_gui_client.expect_tool_error("save", path=original_path, overwrite=True)


def test_externally_opened_file_blocks_all_pipelined_calls(shared_gui_client, shared_gui_blender):
    shared_gui_client.call_tool("save", path=str(shared_gui_client.home_directory / "original.blend"))
    other_path = open_other_file(shared_gui_blender)
    original_bytes = other_path.read_bytes()
    calls = [
        ("blender_exec", {"code": MOVE_LIGHT}),
        ("blender_exec", {"code": "bpy.data.objects.remove(bpy.data.objects['Cube'])"}),
        ("blender_save", {}),
    ]
    messages = [
        {"jsonrpc": "2.0", "id": request_id, "method": "tools/call", "params": {"name": name, "arguments": arguments}}
        for request_id, (name, arguments) in enumerate(calls)
    ]
    shared_gui_client.write_message("\n".join(map(json.dumps, messages)).encode())
    for request_id in range(len(calls)):
        is_error, text = shared_gui_client.wait_for_tool_result(request_id)
        assert is_error and "other.blend" in text, text
    assert other_path.read_bytes() == original_bytes


def test_externally_opened_file_blocks_a_cli_call(shared_gui_blender, tmp_path):
    call_command = ("--port", shared_gui_blender.port, "call")
    completed = run_command(tmp_path, *call_command, "save", json.dumps({"path": str(tmp_path / "original.blend")}))
    assert completed.returncode == 0, completed.stdout
    open_other_file(shared_gui_blender)
    completed = run_command(tmp_path, *call_command, "exec", "-", stdin=MOVE_LIGHT)
    assert completed.returncode == 1 and "other.blend" in completed.stdout
