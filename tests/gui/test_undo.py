"""blender_undo and Blender's undo stack, in a GUI Blender."""

import time

import pytest
from support.helpers import get_cube_x, sculpt_with_dyntopo
from support.scripts import LIGHT_X, MEASURE_VOLUME, MOVE_LIGHT, build_move_script


def test_each_call_is_one_blender_undo_step(shared_gui_client, shared_gui_blender):
    for x in (1, 2, 3):
        shared_gui_client.run_script(
            build_move_script(x) + "\nbpy.ops.ed.undo_push(); bpy.ops.mesh.primitive_cone_add('EXEC_DEFAULT', True)"
        )
        shared_gui_client.call_tool("bounds", frame=5)
        shared_gui_client.get_object_names()
    assert shared_gui_blender.run_code("value = bpy.data.is_dirty")
    for x in (2, 1, 0):
        shared_gui_blender.run_code("bpy.ops.ed.undo()")
        assert (get_cube_x(shared_gui_client), len(shared_gui_client.get_object_names())) == (x, 3 + x)


def test_undo_keeps_state_that_changed_after_the_call(shared_gui_client, shared_gui_blender):
    shared_gui_client.run_script("bpy.app.handlers.save_pre.append(print); bpy.context.scene.cursor.location.x = 3")
    shared_gui_blender.run_code("bpy.app.handlers.save_pre.append(repr); bpy.app.driver_namespace['size'] = 2")
    assert "warnings" not in shared_gui_client.call_tool("undo")
    handlers_probe = "[handler.__name__ for handler in bpy.app.handlers.save_pre if handler in (print, repr)]"
    assert shared_gui_blender.eval_expression(handlers_probe) == ["repr"]
    assert shared_gui_blender.eval_expression("bpy.app.driver_namespace['size']") == 2
    assert shared_gui_blender.eval_expression("bpy.context.scene.cursor.location.x") == 0


def test_undo_preserves_dyntopo_sculpt(gui_client, gui_blender):
    sculpt_with_dyntopo(gui_client, gui_blender)
    gui_client.run_script(MOVE_LIGHT)
    assert "warnings" not in gui_client.call_tool("undo")
    gui_blender.run_operator("bpy.ops.object.mode_set(mode='OBJECT')")
    assert gui_blender.eval_expression("len(bpy.data.objects['Sphere'].data.vertices)") > 400
    assert gui_blender.eval_expression(LIGHT_X) != 1


def test_user_edit_is_detected_after_script_clears_handlers(gui_client, gui_blender):
    gui_client.run_script(
        "bpy.data.objects['Cube'].modifiers.new('B', 'BEVEL')\nbpy.app.handlers.depsgraph_update_post.clear()"
    )
    gui_client.run_script(MOVE_LIGHT)
    gui_blender.apply_edit("bpy.data.objects['Cube'].modifiers[0].width = 2")
    assert "the user has edited" in gui_client.expect_tool_error("undo")
    assert gui_blender.eval_expression("bpy.data.objects['Cube'].modifiers[0].width") == 2


def test_undo_is_refused_after_user_sets_fake_user(shared_gui_client, shared_gui_blender):
    shared_gui_client.run_script(MOVE_LIGHT)
    shared_gui_blender.apply_edit("bpy.data.materials['Material'].use_fake_user = True")
    assert "the user has edited" in shared_gui_client.expect_tool_error("undo")
    assert shared_gui_blender.eval_expression("bpy.data.materials['Material'].use_fake_user")


def test_undo_is_refused_after_edit_by_another_client(shared_gui_client, shared_gui_blender, start_client):
    shared_gui_client.run_script("bpy.ops.mesh.primitive_cone_add()")
    start_client("--port", shared_gui_blender.port).run_script("bpy.ops.mesh.primitive_torus_add()")
    assert "another agent" in shared_gui_client.expect_tool_error("undo")
    assert shared_gui_blender.eval_expression("'Torus' in bpy.data.objects")


def test_redo_succeeds_after_save(shared_gui_client, shared_gui_blender, tmp_path):
    shared_gui_client.run_script("bpy.ops.mesh.primitive_torus_add()")
    for tool, arguments in (("save", {"path": str(tmp_path / "a.blend")}), ("undo", {}), ("undo", {"redo": True})):
        assert shared_gui_client.call_tool(tool, **arguments)
        time.sleep(0.6)  # lets Blender's event loop run
    assert shared_gui_blender.eval_expression("'Torus' in bpy.data.objects")


def test_read_only_script_preserves_user_redo(gui_client, gui_blender):
    gui_client.call_tool("state")
    gui_blender.move_pointer_to_viewport()
    gui_blender.send_input("key g", "key x", "key 3", "key Return", "key ctrl+z")
    assert gui_client.eval_script(MEASURE_VOLUME) == pytest.approx(8)
    gui_blender.send_input("key ctrl+shift+z")
    assert gui_blender.eval_expression("bpy.data.objects['Cube'].location.x") == 3


def test_read_only_script_in_edit_mode_adds_no_step(gui_client, gui_blender):
    gui_blender.move_pointer_to_viewport()
    gui_blender.send_input("key Tab", "key g", "key z", "key 2", "key Return")
    assert (
        gui_client.eval_script("max(vertex.co.z for vertex in bmesh.from_edit_mesh(bpy.context.object.data).verts)")
        == 3
    )
    gui_blender.send_input("key ctrl+z")
    assert gui_client.get_bounds("Cube")[5] == 1 and gui_client.call_tool("state")["mode"] == "EDIT_MESH"
