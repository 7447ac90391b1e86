"""blender_save, and saves made by scripts, in a GUI Blender."""

from support.blender import wait_until
from support.helpers import get_cube_x
from support.scripts import build_move_script


def test_edit_after_save_in_same_script_sets_dirty_flag(shared_gui_client, shared_gui_blender, tmp_path):
    shared_gui_client.run_script(
        "bpy.ops.wm.save_as_mainfile(filepath=args['path'])\n" + build_move_script(2),
        args={"path": str(tmp_path / "a.blend")},
    )
    wait_until(lambda: shared_gui_blender.run_code("value = bpy.data.is_dirty"))
    shared_gui_client.call_tool("undo")
    assert get_cube_x(shared_gui_client) == 0
