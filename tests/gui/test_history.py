"""blender_history: checkpoints, comparison and restore, in a GUI Blender."""

import time


def test_restore_start_recovers_unsaved_user_edits(shared_gui_client, shared_gui_blender, tmp_path):
    path = tmp_path / "a.blend"
    shared_gui_blender.run_code(f"bpy.ops.wm.save_as_mainfile(filepath={str(path)!r})")
    saved_bytes = path.read_bytes()
    shared_gui_blender.apply_edit("bpy.ops.mesh.primitive_cone_add(); bpy.context.object.name = 'UserWork'")
    shared_gui_client.run_script("bpy.data.batch_remove(list(bpy.data.objects))")
    shared_gui_blender.apply_edit("bpy.ops.mesh.primitive_torus_add()")
    assert shared_gui_client.call_tool("history", restore="start")["restored"] == "start"
    time.sleep(0.5)  # lets Blender's event loop run
    assert shared_gui_blender.eval_expression("'UserWork' in bpy.data.objects")
    assert shared_gui_blender.eval_expression("[bpy.data.filepath, bpy.data.is_dirty]") == [str(path), True]
    assert path.read_bytes() == saved_bytes
    shared_gui_client.call_tool("history", restore="before restore")
    assert shared_gui_blender.eval_expression("bpy.data.objects.keys()") == ["Torus"]
