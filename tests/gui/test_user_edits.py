"""Detection and preservation of the user's edits, in a GUI Blender."""

import json

import pytest
from support.constants import ROLLBACK_MESSAGE
from support.scripts import BIND_CUBE, build_move_script


def test_meanwhile_reports_every_edit_made_during_a_render(shared_gui_client, shared_gui_blender):
    shared_gui_client.run_script("bpy.context.scene.render.engine = 'BLENDER_WORKBENCH'")
    shared_gui_blender.apply_edit("bpy.data.objects['Camera'].location.x += 1")
    request_id = shared_gui_client.start_tool_call(
        "render", percent=2, path=str(shared_gui_client.home_directory / "render.png")
    )
    for name in ("Cube", "Light"):
        shared_gui_blender.apply_edit(f"bpy.data.objects['{name}'].location.x += 1")
    _, text = shared_gui_client.wait_for_tool_result(request_id)
    responses = [shared_gui_client.wait_for_job(json.loads(text)), shared_gui_client.call_tool("state")]
    moved = [name for response in responses for name in response.get("meanwhile", {}).get("moved", ())]
    assert sorted(moved) == ["Camera", "Cube", "Light"]


@pytest.mark.parametrize("undo_push", ["", "\nbpy.ops.ed.undo_push()"])
@pytest.mark.parametrize(
    ("edit", "query"),
    [
        ("cube.location.y = 5", "cube.location.y"),
        ("cube['note'] = 5", "cube['note']"),
        ("cube.data.vertices[0].co.x = 5", "cube.data.vertices[0].co.x"),
        ("cube.data.vertices[0].co.x = 5; bpy.context.view_layer.update()", "cube.data.vertices[0].co.x"),
        ("bpy.context.scene['note'] = 5", "bpy.context.scene['note']"),
        ("bpy.data.materials.new('UserMaterial').pass_index = 5", "bpy.data.materials['UserMaterial'].pass_index"),
    ],
)
def test_user_edit_survives_undo_and_rollback(shared_gui_client, shared_gui_blender, edit, query, undo_push):
    shared_gui_client.run_script(build_move_script(1))
    shared_gui_blender.run_code(BIND_CUBE + edit + undo_push)
    assert "the user" in shared_gui_client.expect_tool_error("undo")
    shared_gui_client.expect_script_error(build_move_script(2) + "\n1 / 0")
    assert shared_gui_client.eval_script(f"{BIND_CUBE}[cube.location.x, {query}]") == [1, 5]


@pytest.mark.parametrize(("path", "value"), [("frame_current", 10), ("render.engine", "CYCLES")])
def test_deferred_update_is_not_attributed_to_the_user(shared_gui_client, path, value):
    original_value = shared_gui_client.eval_script(f"bpy.context.scene.{path}")
    shared_gui_client.run_script(f"bpy.context.scene.{path} = {value!r}")
    shared_gui_client.call_tool("undo")
    assert shared_gui_client.eval_script(f"bpy.context.scene.{path}") == original_value != value


def test_user_edit_is_reported_once(gui_client, gui_blender):
    gui_client.call_tool("state")
    gui_blender.apply_edit(
        "bpy.data.objects['Cube'].location.z = 2; bpy.data.objects.remove(bpy.data.objects['Camera'])"
    )
    meanwhile = gui_client.call_tool("bounds")["meanwhile"]
    assert meanwhile["removed"] == ["Camera"]
    assert meanwhile["moved"] == {"Cube": [0, 0, 2]}
    assert "meanwhile" not in gui_client.call_tool("state")


def test_user_edit_in_edit_mode_survives_rollback(gui_client, gui_blender):
    gui_blender.move_pointer_to_viewport()
    gui_blender.send_input("key Tab", "key g", "key z", "key 2", "key Return")
    code = "for vertex in bmesh.from_edit_mesh(bpy.context.object.data).verts: vertex.co.z = 0\n1 / 0"
    assert ROLLBACK_MESSAGE in gui_client.expect_script_error(code)
    assert gui_client.get_bounds("Cube")[5] == 3
    assert gui_client.call_tool("state")["mode"] == "EDIT_MESH"
