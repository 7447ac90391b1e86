"""Calls during a modal operator or text input, in a GUI Blender."""

import pytest
from support.helpers import get_cube_x
from support.scripts import ADD_CONE, MOVE_LIGHT, build_move_script


def test_edit_is_refused_during_a_transform(start_client, start_blender, display_env):
    blender = start_blender(display_env)
    client = start_client("--port", blender.port)
    blender.run_code("""
area = next(area for area in bpy.context.screen.areas if area.type == 'VIEW_3D')
with bpy.context.temp_override(area=area, region=area.regions[-1]): bpy.ops.transform.translate('INVOKE_DEFAULT')
""")
    assert "in the middle of 'Move'" in client.expect_script_error(build_move_script(1))
    assert get_cube_x(client) == 0


def test_edit_is_refused_during_a_bone_extrusion(gui_client, gui_blender):
    gui_client.run_script(
        "bpy.ops.object.armature_add(enter_editmode=True); bpy.ops.armature.select_all(action='SELECT')"
    )
    gui_blender.move_pointer_to_viewport()
    gui_blender.send_input("key e", "mousemove_relative 30 0")
    assert gui_blender.eval_expression("len(bpy.context.window_manager.windows[0].modal_operators)")
    assert "in the middle of" in gui_client.expect_script_error(ADD_CONE)
    gui_blender.send_input("mousemove_relative 30 0", "key Return")
    assert gui_blender.eval_expression("'Cone' not in bpy.data.objects")


def test_idle_python_modal_operator_does_not_block_a_save(gui_client, gui_blender):
    gui_client.run_script("""
class Preview(bpy.types.Operator):
    bl_idname, bl_label = 'mesh.live_preview', 'Live preview'
    def modal(self, context, event): return {'PASS_THROUGH'}
    def invoke(self, context, event):
        context.window_manager.modal_handler_add(self)
        return {'RUNNING_MODAL'}
bpy.utils.register_class(Preview)
bpy.ops.mesh.live_preview('INVOKE_DEFAULT')""")
    assert gui_blender.eval_expression("len(bpy.context.window_manager.windows[0].modal_operators)") == 1
    assert gui_client.call_tool("save", path="~/a.blend")["bytes"]


def test_edit_is_refused_during_a_number_field_drag(gui_client, gui_blender):
    gui_client.call_tool("state")
    gui_blender.move_pointer_to_viewport()
    gui_blender.send_input("key n", "at 340 149", "at 342 150", "mousedown 1", *["mousemove_relative 15 0"] * 3)
    assert "dragging location" in gui_client.expect_script_error(MOVE_LIGHT)
    gui_blender.send_input("mouseup 1")
    assert gui_client.run_script(MOVE_LIGHT)["changes"] == {"changed": ["Light"]}
    assert gui_client.get_bounds("Cube")[0] > -1


@pytest.mark.parametrize(
    "focus_commands",
    [("key F2",), ("key F3",), ("key n", "at 340 149", "at 342 150", "click 1")],
    ids=["rename", "search", "number field"],
)
def test_edit_is_refused_during_text_input(gui_client, gui_blender, focus_commands):
    gui_client.call_tool("state")
    gui_blender.move_pointer_to_viewport()
    gui_blender.send_input(*focus_commands, "key 7")
    assert "typing in a field" in gui_client.expect_script_error(MOVE_LIGHT)
    assert gui_client.eval_script("len(bpy.data.objects)") == 3
    gui_blender.send_input("key Escape")
    assert gui_client.run_script(MOVE_LIGHT)["changes"] == {"changed": ["Light"]}


def test_hovering_over_a_field_or_text_editor_does_not_block_edits(gui_client, gui_blender):
    gui_blender.move_pointer_to_viewport()
    gui_blender.send_input("key n", "at 340 149", "at 342 150")
    assert gui_client.run_script(MOVE_LIGHT)["changes"] == {"changed": ["Light"]}
    gui_blender.move_pointer_to_viewport()
    gui_blender.send_input("key shift+F11", "mousemove_relative 5 5")
    assert gui_client.run_script("bpy.data.objects['Light'].location.y += 1")["changes"] == {"changed": ["Light"]}
