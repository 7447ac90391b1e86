"""blender_exec: rollback of failed scripts, in a GUI Blender."""

import time

import pytest
from support.constants import ROLLBACK_MESSAGE
from support.helpers import paint_image_red, sculpt_with_dyntopo
from support.scripts import MOVE_LIGHT

BONE_OFFSET = "round(bpy.data.objects['Armature'].pose.bones[0].location.length, 3)"


def test_rollback_preserves_dyntopo(gui_client, gui_blender):
    sculpt_with_dyntopo(gui_client, gui_blender)
    gui_client.expect_script_error("bpy.data.objects['Cube'].modifiers.new('B', 'BEVEL')\n1/0")
    assert gui_blender.eval_expression("len(bpy.data.objects['Cube'].modifiers)") == 0
    assert gui_blender.eval_expression("bpy.data.objects['Sphere'].use_dynamic_topology_sculpting")


def test_rollback_preserves_edits_of_script_that_opened_and_saved(shared_gui_client, shared_gui_blender, tmp_path):
    path = shared_gui_client.call_tool("save", path=str(tmp_path / "a.blend"))["file"]
    shared_gui_client.run_script(
        f"bpy.ops.wm.open_mainfile(filepath={path!r})\n"
        "bpy.data.objects['Cube'].modifiers.new('B', 'BEVEL')\nbpy.ops.wm.save_mainfile()"
    )
    time.sleep(1)  # lets Blender's event loop run
    shared_gui_client.expect_script_error(MOVE_LIGHT + "\n1/0")
    assert shared_gui_blender.eval_expression("len(bpy.data.objects['Cube'].modifiers)") == 1


def test_preview_and_rollback_preserve_unkeyed_pose(gui_client, gui_blender):
    gui_client.run_script(
        "bpy.ops.object.armature_add(); bpy.context.object.pose.bones[0].keyframe_insert('location', frame=1)\n"
        "bpy.ops.object.mode_set(mode='POSE'); bpy.ops.pose.select_all(action='SELECT')"
    )
    gui_blender.move_pointer_to_viewport()
    gui_blender.send_input("key g", "key z", "key 3", "key Return")
    gui_client.run_script(MOVE_LIGHT)
    gui_client.call_tool("look", objects=["Cube"], isolate=True)
    assert gui_blender.eval_expression(BONE_OFFSET) == 3
    gui_client.expect_script_error("bpy.data.objects['Light'].location.y += 1\n1/0")
    time.sleep(0.3)
    assert gui_blender.eval_expression(BONE_OFFSET) == 3


@pytest.mark.parametrize(
    "code, probe",
    [
        ("bpy.context.scene.cursor.location = 5, 5, 5", "bpy.context.scene.cursor.location[:]"),
        ("bpy.app.handlers.frame_change_pre.append(lambda *_: None)", "len(bpy.app.handlers.frame_change_pre)"),
        (
            "bpy.app.timers.register(lambda: setattr(bpy.data.objects['Cube'].location, 'z', 42), first_interval=0.2)",
            "bpy.data.objects['Cube'].location.z",
        ),
    ],
    ids=["cursor", "handler", "timer"],
)
def test_rollback_restores_state_outside_blender_undo(shared_gui_client, shared_gui_blender, code, probe):
    shared_gui_client.call_tool("state")
    initial = shared_gui_blender.eval_expression(probe)
    assert ROLLBACK_MESSAGE in shared_gui_client.expect_script_error(code + "\n1/0")
    time.sleep(0.6)  # longer than the interval of the timer
    assert shared_gui_blender.eval_expression(probe) == initial


def test_failure_after_save_as_reports_new_path_and_rebases_images(gui_client, gui_blender):
    paint_image_red(gui_client, gui_blender)
    gui_client.run_script("image = bpy.data.images['t.png']; image.filepath = '//tex/t.png'; image.reload()")
    gui_client.call_tool("save")
    (gui_blender.home_directory / "out").mkdir()
    text = gui_client.expect_script_error(
        f"{MOVE_LIGHT}\nbpy.ops.wm.save_as_mainfile(filepath='{gui_blender.home_directory}/out/b.blend')\n1/0"
    )
    state = gui_client.call_tool("state")
    assert "Missing" not in str(state.get("warnings"))
    assert state["file"].endswith("b.blend") and "b.blend" in text.partition("ZeroDivisionError")[2]
