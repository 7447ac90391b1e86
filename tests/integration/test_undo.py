"""blender_undo and Blender's undo stack."""

from pathlib import Path

import pytest
from support.constants import ROLLBACK_MESSAGE
from support.helpers import get_cube_x
from support.scripts import BIND_CUBE, LIGHT_ENERGY, LIGHT_X, MOVE_LIGHT, build_move_script

READ_ONLY_SCRIPTS = [
    "output = {'items': []}\nfor obj in bpy.data.objects: output['items'].append({'name': obj.name, 'location': obj.location})",
    "groups = {}\nfor obj in bpy.data.objects: groups.setdefault(obj.type, []).append(obj)",
    "import collections; counts = collections.defaultdict(int)\nfor obj in bpy.data.objects: counts[obj.type] += 1",
    "def list_names(item, lines, depth=0):\n lines.append(item.name)\n for child in item.children: list_names(child, lines, depth + 1)\n"
    "list_names(bpy.context.scene.collection, [])",
    "import numpy as np; points = np.empty(24); bpy.data.meshes[0].vertices.foreach_get('co', points); points[0] = 1",
    BIND_CUBE
    + "mesh = cube.evaluated_get(bpy.context.evaluated_depsgraph_get()).to_mesh(); mesh.calc_loop_triangles()",
    BIND_CUBE + "corner = cube.location.copy(); corner.z += 1; corner.normalize()",
    "from mathutils.bvhtree import BVHTree; bm = bmesh.new(); bm.from_mesh(bpy.data.meshes[0]); BVHTree.FromBMesh(bm); bm.free()",
    "[getattr(obj.data, 'lens', None) for obj in bpy.data.objects], dir(bpy.ops.mesh), bpy.ops.mesh.bevel.poll()",
    "count_objects()",
    "for frame in (5, 1): bpy.context.scene.frame_set(frame)",
    "bpy.ops.export_scene.gltf(filepath='scene.glb')",
]


def test_undo_and_redo_apply_requested_steps(client):
    assert "have 0 to undo" in client.expect_tool_error("undo")
    for x in (1, 2, 3):
        client.run_script(build_move_script(x))
    result = client.call_tool("undo", steps=2)
    assert result == {"undone": ["Agent: Move to 3", "Agent: Move to 2"], "changes": {"changed": ["Cube"]}}
    assert get_cube_x(client) == 1
    assert client.call_tool("undo", redo=True)["redone"] == ["Agent: Move to 2"] and get_cube_x(client) == 2
    assert "`steps` is 3, and since the user's last edit you have 2 to undo" in client.expect_tool_error(
        "undo", steps=3
    )
    client.run_script(build_move_script(7))
    assert "have 0 to redo" in client.expect_tool_error("undo", redo=True)
    client.call_tool("undo", steps=3)
    assert get_cube_x(client) == 0


def test_undetected_change_is_an_undo_step(headless_client):
    headless_client.run_script("bpy.data.meshes.new('Unused').from_pydata([(0, 0, 0)], [], [])")
    result = headless_client.run_script("bpy.data.meshes['Unused'].vertices[0].co.x = 1")
    assert list(result["changes"]) == ["undetected"]
    headless_client.call_tool("undo")
    assert headless_client.eval_script("bpy.data.meshes['Unused'].vertices[0].co.x") == 0


def test_read_only_scripts_add_no_step_and_keep_redo(headless_client):
    headless_client.run_script("def count_objects(): return len(bpy.data.objects)")
    headless_client.run_script(f"{LIGHT_ENERGY} = 5")
    headless_client.call_tool("undo")
    for code in READ_ONLY_SCRIPTS:
        assert "changes" not in headless_client.run_script(code), code
        assert ROLLBACK_MESSAGE in headless_client.expect_script_error(code + "\n1 / 0"), code
    headless_client.call_tool("undo", redo=True)
    assert headless_client.eval_script(LIGHT_ENERGY) == 5


@pytest.mark.version_independent
def test_pixel_edits_share_memory_in_the_undo_history(headless_client):
    process_id = headless_client.eval_script("import os; os.getpid()")
    headless_client.run_script("bpy.data.images.new('Paint', 2048, 2048).use_fake_user = True")
    mebibytes = []
    for index in range(8):
        headless_client.run_script(f"bpy.data.images['Paint'].pixels[{4 * index}] = 1")
        mebibytes.append(int(Path(f"/proc/{process_id}/statm").read_text().split()[1]) / 256)
    assert mebibytes[7] - mebibytes[2] < 5 * 16  # less than one 8-bit copy for each edit
    headless_client.call_tool("undo", steps=7)
    assert headless_client.eval_script("bpy.data.images['Paint'].pixels[:12][::4]") == [1, 0, 0]


@pytest.mark.parametrize(
    ("code", "probe"),
    [
        ("bpy.context.scene.tool_settings.use_snap = True", "bpy.context.scene.tool_settings.use_snap"),
        ("bpy.context.scene.cursor.location.x = 4", "bpy.context.scene.cursor.location.x"),
        ("bpy.app.handlers.render_pre.append(print)", "len(bpy.app.handlers.render_pre)"),
        ("bpy.data.images['Paint'].pixels[0] = 0.0", "bpy.data.images['Paint'].pixels[0]"),
    ],
)
def test_undo_and_redo_restore_state_outside_blender_undo(headless_client, code, probe):
    headless_client.run_script(
        "image = bpy.data.images.new('Paint', 1, 1); image.pixels = 1, 1, 1, 1; image.use_fake_user = True"
    )
    initial = headless_client.eval_script(probe)
    headless_client.run_script(code)
    edited = headless_client.eval_script(probe)
    assert edited != initial
    assert "warnings" not in headless_client.call_tool("undo")
    assert headless_client.eval_script(probe) == initial
    assert "warnings" not in headless_client.call_tool("undo", redo=True)
    assert headless_client.eval_script(probe) == edited


def test_rollback_and_undo_preserve_fluid_domain(headless_client):
    headless_client.run_script(
        "bpy.ops.object.quick_liquid(); bpy.context.object.modifiers[0].domain_settings.resolution_max = 8"
    )
    headless_client.run_script(MOVE_LIGHT)
    assert ROLLBACK_MESSAGE in headless_client.expect_script_error("bpy.ops.mesh.primitive_cone_add(); 1 / 0")
    headless_client.call_tool("undo")
    assert headless_client.eval_script(LIGHT_X) != 1
    assert "Liquid Domain" in headless_client.get_object_names()
