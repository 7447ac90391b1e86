"""blender_exec: depsgraph evaluation and data validity during a script."""

import pytest
from pytest import approx
from support.scripts import BIND_CUBE

DEFINE_GET_KEYFRAME_VALUES = """
def get_keyframe_values(obj): return [key.co.y for key in obj.animation_data.action.layers[0].strips[0].channelbags[0].fcurves[0].keyframe_points]
"""
ANIMATE_CUBE = (
    BIND_CUBE + "for frame in (1, 11): cube.location.x = frame - 1; cube.keyframe_insert('location', frame=frame)\n"
)
PARENT_CUBE = (
    BIND_CUBE
    + "root = bpy.data.objects.new('Root', None); bpy.context.collection.objects.link(root); cube.parent = root\n"
)


@pytest.mark.parametrize("set_frame", ["scene.frame_current = frame", "scene.frame_set(frame)", "pass"])
@pytest.mark.parametrize(
    "setup, read",
    [
        ("", "cube.dimensions"),
        ("cube.modifiers.new('Bevel', 'BEVEL')", "cube.bound_box"),
        ("cube.constraints.new('TRACK_TO').target = scene.camera", "cube.matrix_world"),
        ("bpy.ops.object.armature_add()", "bpy.context.object.pose.bones[0].head"),
    ],
)
def test_transform_read_keeps_unkeyed_values(headless_client, set_frame, setup, read):
    code = f"""{BIND_CUBE}{DEFINE_GET_KEYFRAME_VALUES}scene = bpy.context.scene; {setup}
for step, frame in enumerate((1, 11, 21, 31)):
    {set_frame}
    cube.location.x = 2 * step
    {read}
    cube.keyframe_insert('location', frame=frame)
get_keyframe_values(cube)"""
    assert headless_client.eval_script(code) == [0, 2, 4, 6]


# A script whose last expression reads a transform after a change, and the expected value.
TRANSFORM_READS = {
    "location": (BIND_CUBE + "cube.location.x = 5\ncube.matrix_world.translation.x", 5),
    "scale": (BIND_CUBE + "cube.scale.z = 2\ncube.dimensions.z", 4),
    "modifier": (BIND_CUBE + "cube.modifiers.new('Array', 'ARRAY').count = 3\ncube.dimensions.x", 6),
    "translation_assignment": (
        BIND_CUBE + "cube.rotation_euler.z = 1\ncube.matrix_world.translation = 0, 0, 3\ncube.rotation_euler.z",
        1,
    ),
    "dimensions_assignment": (BIND_CUBE + "cube.scale.z = 4; cube.dimensions.x = 6\ncube.dimensions.z", 8),
    "getattr": (BIND_CUBE + "cube.location.x = 5\ngetattr(cube, 'matrix_' + 'world')[0][3]", 5),
    "eval": (BIND_CUBE + "cube.location.x = 5; eval('cube.matrix_' + 'world')[0][3]", 5),
    "disabled_object": (BIND_CUBE + "cube.hide_viewport = True; cube.location.x = 5\ncube.matrix_world[0][3]", 5),
    "unlinked_object": ("obj = bpy.data.objects.new('Unlinked', None); obj.location.x = 5\nobj.matrix_world[0][3]", 5),
    "vertex_loop": (BIND_CUBE + "for vertex in cube.data.vertices: vertex.co.z *= 3\ncube.dimensions.z", 6),
    "foreach_set": (BIND_CUBE + "cube.data.vertices.foreach_set('co', range(24))\ncube.bound_box[6][0]", 21),
    "after_depsgraph_access": (
        BIND_CUBE + "bpy.context.evaluated_depsgraph_get(); cube.location.x = 5; cube.matrix_world[0][3]",
        5,
    ),
    "pose_bone": (
        "bpy.ops.object.armature_add()\nbone = bpy.context.object.pose.bones[0]\nbone.location.y = 2\nbone.tail.z",
        3,
    ),
    "frame_assignment": (ANIMATE_CUBE + "bpy.context.scene.frame_current = 6\ncube.matrix_world[0][3]", 5),
    "write_after_frame_assignment": (
        ANIMATE_CUBE + "bpy.context.scene.frame_current = 6\ncube.location.x = 7\ncube.matrix_world[0][3]",
        7,
    ),
    "parent_location_view": (
        PARENT_CUBE + "location = root.location; cube.matrix_world; location.x = 3; cube.matrix_world[0][3]",
        3,
    ),
    "parent_scale": (PARENT_CUBE + "root.scale.x = 3; cube.dimensions.x", 6),
    "parent_cleared": (
        PARENT_CUBE + "root.location.x = 3; cube.matrix_world; cube.parent = None; cube.matrix_world[0][3]",
        0,
    ),
    "parent_removed": (
        PARENT_CUBE + "root.location.x = 3; cube.matrix_world; bpy.data.objects.remove(root); cube.matrix_world[0][3]",
        0,
    ),
    "child_matrix_assignment": (
        PARENT_CUBE + "root.location.x = 3; cube.matrix_world = Matrix.Translation((5, 0, 0)); cube.location.x",
        2,
    ),
    "matrix_view_assignment": (
        BIND_CUBE + "matrix = cube.matrix_world; cube.parent = bpy.data.objects['Light']; cube.matrix_world = matrix\n"
        "cube.matrix_world[2][3] + 1",
        1,
    ),
    "constraint": (
        PARENT_CUBE + "cube.parent = None; root.location.x = 3; cube.matrix_world\n"
        "cube.constraints.new('COPY_LOCATION').target = root; cube.matrix_world[0][3]",
        3,
    ),
}


@pytest.mark.parametrize("code, expected", TRANSFORM_READS.values(), ids=TRANSFORM_READS)
def test_transform_read_is_current(headless_client, code, expected):
    response = headless_client.run_script(code)
    assert response["result"] == approx(expected)
    assert "stale" not in str(response.get("warnings"))


def test_read_only_script_gets_current_matrix_of_disabled_object(headless_client):
    headless_client.run_script(BIND_CUBE + "cube.hide_viewport = True; cube.location.x = 5")
    assert headless_client.run_script(BIND_CUBE + "cube.matrix_world[0][3]") == {"result": 5}


def test_explicit_update_evaluates_frozen_animation(headless_client):
    headless_client.run_script(ANIMATE_CUBE + "cube.modifiers.new('Bevel', 'BEVEL')")
    code = "bpy.context.scene.frame_current = 6; cube.dimensions; cube.scale.y = 2; bpy.context.view_layer.update()"
    assert headless_client.eval_script(f"{BIND_CUBE}{code}; cube.location.x") == approx(5)


def test_evaluated_vertices_stay_valid_and_stale_read_is_reported(headless_client):
    headless_client.run_script(BIND_CUBE + "cube.modifiers.new('Subdivision', 'SUBSURF').levels = 5")
    response = headless_client.run_script(f"""{BIND_CUBE}
vertices = bpy.context.evaluated_depsgraph_get().objects['Cube'].data.vertices[:200]
expected = [vertex.co.length for vertex in vertices]
for vertex in vertices:
    cube.modifiers[0].levels = 2 + vertex.index % 2
    cube.dimensions
expected == [vertex.co.length for vertex in vertices]""")
    assert response["result"] is True
    assert "stale" in response["warnings"][0]


def test_write_through_retained_vertex_is_not_lost(headless_client):
    code = """
retained = cube.data.vertices[0]; retained.co.x = 5
cube.dimensions
cube.data.vertices[1].co.x = 3
retained.co.x = 9
cube.data.vertices[0].co.x"""
    assert headless_client.eval_script(BIND_CUBE + code) == 9


def test_vertices_retained_in_edit_mode_stay_valid(client):
    client.run_script("bpy.ops.object.mode_set(mode='EDIT')")
    code = "retained = bpy.context.object.data.vertices[:]\nbpy.data.materials.new('Paint')\n[v.co.z for v in retained]"
    assert client.eval_script(code) == [1, -1] * 4


def test_objects_can_be_created_while_iterating_depsgraph_instances(headless_client):
    headless_client.run_script(
        BIND_CUBE
        + """cube.instance_type = 'VERTS'
bpy.ops.mesh.primitive_cone_add(); bpy.context.object.parent = cube
for instance in bpy.context.evaluated_depsgraph_get().object_instances:
    if instance.is_instance:
        copy = bpy.data.objects.new('Copy', instance.object.original.data)
        bpy.context.scene.collection.objects.link(copy)
        copy.matrix_world = instance.matrix_world"""
    )
    locations = "{obj.location[:] for obj in bpy.data.objects if obj.name.startswith('Copy')}"
    assert headless_client.eval_script(f"len({locations})") == 8
