"""Recovery copies and crash handling, in a GUI Blender."""

import re
import stat

from support.blender import wait_until
from support.helpers import list_recovery_copies, read_object_names
from support.scripts import ADD_CONE, BIND_CUBE, KILL_BLENDER, build_move_script


def test_crash_error_names_the_newest_recovery_copy(
    start_client, start_blender, display_env, headless_options, tmp_path
):
    client = start_client("--port", start_blender(display_env).port)
    client.call_tool("save", path="~/room.blend")
    client.run_script(ADD_CONE)
    (copy_path,) = wait_until(lambda: list_recovery_copies(tmp_path))
    state = client.call_tool("state")
    assert (state["file"], state["unsaved"]) == (str(tmp_path / "room.blend"), True)
    assert client.call_tool("undo")["changes"]["removed"] == ["Cone"]
    assert client.call_tool("undo", redo=True)["changes"]["added"] == ["Cone"]
    error = client.expect_script_error(KILL_BLENDER)
    assert "died" in error
    assert re.search(r"written \d+ s ago", error)
    assert str(list_recovery_copies(tmp_path)[-1]) in error
    assert "Cone" in read_object_names(start_client, headless_options, copy_path)
    assert stat.S_IMODE(copy_path.parent.stat().st_mode) == 0o700


def test_recovery_copy_in_edit_mode_includes_the_edit_and_preserves_undo(
    shared_gui_client, shared_gui_blender, start_client, headless_options
):
    old_paths = set(list_recovery_copies(shared_gui_blender.home_directory))
    shared_gui_client.run_script("bpy.ops.object.mode_set(mode='EDIT'); bpy.ops.transform.resize(value=(1, 1, 3))")
    copy_path = max(wait_until(lambda: set(list_recovery_copies(shared_gui_blender.home_directory)) - old_paths))
    assert start_client(*headless_options, "--open", copy_path).get_bounds()[5] == 3
    shared_gui_client.call_tool("undo")
    assert shared_gui_client.get_bounds()[5] == 1


def test_revert_writes_a_recovery_copy_of_an_edit_that_is_dirty_misses(shared_gui_client, shared_gui_blender, tmp_path):
    shared_gui_client.run_script(build_move_script(1))
    shared_gui_client.call_tool("save", path=str(tmp_path / "a.blend"))
    shared_gui_blender.run_code(BIND_CUBE + "cube['note'] = 5")
    copy_path = shared_gui_client.run_script("bpy.ops.wm.revert_mainfile()")["recovery"]
    script = f"bpy.ops.wm.open_mainfile(filepath={copy_path!r}); bpy.data.objects['Cube']['note']"
    assert shared_gui_client.eval_script(script) == 5
