"""blender_bounds."""

import math

import pytest
from data.bounds_cases import CASES
from pytest import approx
from support.scenes import BOX_SCENE_PRELUDE, CLEAR_SCENE, build_scene_script

# Blender 4 has another name for grease pencil data, and cannot resize a point cloud.
BLENDER5_CASE_NAMES = {"point_cloud", "grease_pencil"}
# name: (setup script, expected bounds of the object A)
OBJECT_CASES = {
    "hide_viewport": (
        "obj = add_box('A'); obj.hide_viewport = True; obj.modifiers.new('M', 'ARRAY').count = 2; obj.location.z = 3",
        [-1, -1, 2, 3, 1, 4],
    ),
    "unlinked": ("bpy.data.objects.new('A', cube()).location = 5, 0, 0", [4, -1, -1, 6, 1, 1]),
    "hidden_by_keyframes": (
        "obj = add_box('A'); obj.modifiers.new('M', 'ARRAY').count = 2; insert_keyframes(obj, 'hide_viewport', f1=True)",
        [-1, -1, -1, 3, 1, 1],
    ),
    "hidden_instancer": (
        """
        collection = bpy.data.collections.new('Parts'); add('Part', cube(), collection)
        add('A', location=(0, 4, 0), instance_type='COLLECTION', instance_collection=collection).hide_set(True)
        """,
        [-1, 3, -1, 1, 5, 1],
    ),
    "vertex_instances": (
        "add_box('Child', parent=add('A', mesh([(0, 0, 0), (5, 0, 0)]), instance_type='VERTS'))",
        [-1, -1, -1, 6, 1, 1],
    ),
    "object_and_collection_instances": (
        """
        collection = bpy.data.collections.new('Parts'); add('Part', cube(), collection, location=(0, 0, 7))
        tree, _, output_socket = node_tree(add('A', mesh([])))
        object_info, collection_info, join = (tree.nodes.new('GeometryNode' + n) for n in ('ObjectInfo', 'CollectionInfo', 'JoinGeometry'))
        object_info.inputs[0].default_value = add_box('B', size=(6, 2, 2))
        object_info.inputs['As Instance'].default_value = True
        collection_info.inputs[0].default_value = collection
        tree.links.new(object_info.outputs['Geometry'], join.inputs[0]); tree.links.new(collection_info.outputs[0], join.inputs[0])
        tree.links.new(join.outputs[0], output_socket)
        """,
        [-3, -1, -1, 3, 1, 8],
    ),
    # The middle of a cubic Bezier arc is at 3/4 of its handles' height.
    "bezier_without_faces": (
        """
        curve = bpy.data.curves.new('C', 'CURVE'); curve.dimensions = '3D'
        points = curve.splines.new('BEZIER').bezier_points; points.add(1)
        points[0].handle_right, points[1].handle_left, points[1].co = (0, 0, 4), (2, 0, 4), (2, 0, 0)
        add('A', curve)
        """,
        [0, 0, 0, 2, 0, 3],
    ),
    "generated_curve": (
        """
        tree, _, output_socket = node_tree(add('A', mesh([])))
        tree.links.new(tree.nodes.new('GeometryNodeCurvePrimitiveCircle').outputs[0], output_socket)
        """,
        [-1, -1, 0, 1, 1, 0],
    ),
    "generated_points": (
        """
        tree, input_socket, output_socket = node_tree(add_box('A'))
        points = tree.nodes.new('GeometryNodeMeshToPoints'); points.inputs['Radius'].default_value = 0.5
        tree.links.new(input_socket, points.inputs[0]); tree.links.new(points.outputs[0], output_socket)
        """,
        [-1.5] * 3 + [1.5] * 3,
    ),
    "posed": (
        """
        bpy.ops.object.armature_add(); armature = bpy.context.object
        obj = add_box('A'); obj.vertex_groups.new(name='Bone').add(range(8), 1, 'REPLACE')
        obj.modifiers.new('M', 'ARMATURE').object = armature
        armature.pose.bones[0].location.y = 2  # along the bone, which points up
        """,
        [-1, -1, 1, 1, 1, 3],
    ),
    "shared_mesh_in_edit_mode": (
        """
        edited = add_box('B'); add('A', edited.data, location=(9, 0, 0))
        bpy.context.view_layer.objects.active = edited; bpy.ops.object.mode_set(mode='EDIT')
        for vertex in bmesh.from_edit_mesh(edited.data).verts: vertex.co.z *= 2
        bmesh.update_edit_mesh(edited.data)
        """,
        [8, -1, -2, 10, 1, 2],
    ),
}


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, id=case["name"], marks=pytest.mark.blender5 if case["name"] in BLENDER5_CASE_NAMES else ())
        for case in CASES
    ],
)
def test_bounds_match_reference_scene(client, case):
    client.run_script(CLEAR_SCENE + case["setup"])
    actual = client.get_bounds(*case.get("objects", ()), collections=case.get("collections", ()))
    assert actual == approx(case["min"] + case["max"], abs=case["tolerance"])


@pytest.mark.parametrize(("setup", "expected"), OBJECT_CASES.values(), ids=OBJECT_CASES)
def test_bounds_of_hidden_or_generated_geometry(client, setup, expected):
    client.run_script(build_scene_script(setup))
    assert client.get_bounds("A") == approx(expected, abs=1e-4)


def test_random_instances_match_depsgraph_iteration(headless_client):
    script = build_scene_script("""
        import random
        random.seed(args['seed'])
        def create_points(count, half_size):
            return mesh([[random.uniform(-limit, limit) for limit in half_size] for _ in range(count)])
        tree, input_socket, output_socket = node_tree(add('A', create_points(2000, (9, 9, 0)), scale=(1, 2, -1)))
        scatter = tree.nodes.new('GeometryNodeInstanceOnPoints')
        rotation = tree.nodes.new('FunctionNodeRandomValue')
        rotation.data_type = 'FLOAT_VECTOR'
        rotation.inputs['Max'].default_value = 6, 6, 6
        object_info = tree.nodes.new('GeometryNodeObjectInfo')
        object_info.inputs[0].default_value = bpy.data.objects.new('Part', create_points(30, (1, 2, 3)))
        tree.links.new(input_socket, scatter.inputs['Points'])
        tree.links.new(object_info.outputs['Geometry'], scatter.inputs['Instance'])
        tree.links.new(rotation.outputs[0], scatter.inputs['Rotation'])
        tree.links.new(scatter.outputs[0], output_socket)
        """)
    for seed in range(3):
        headless_client.run_script(script, args={"seed": seed})
        expected = headless_client.eval_script("""
            instances = bpy.context.evaluated_depsgraph_get().object_instances
            points = [item.matrix_world @ vertex.co for item in instances for vertex in item.object.data.vertices]
            [extreme(point[axis] for point in points) for extreme in (min, max) for axis in range(3)]
        """)
        assert headless_client.get_bounds() == approx(expected, abs=1e-4), seed


def test_bounds_of_rotated_mesh_with_several_chunks(headless_client):
    headless_client.run_script(
        "bpy.ops.mesh.primitive_grid_add(x_subdivisions=300, y_subdivisions=300, rotation=(0, 0, math.pi / 4))"
    )
    extent = math.sqrt(2)
    assert headless_client.get_bounds("Grid") == approx([-extent, -extent, 0, extent, extent, 0], abs=1e-5)


def test_empty_reports_location_and_child_count(client):
    client.run_script(
        build_scene_script("add_box('Child', (0, 0, 5), parent=add('Root', location=(50, 0, 0))); add_box('Other')")
    )
    result = client.call_tool("bounds", objects=["Root", "Other"])
    assert result["objects"]["Root"] == {"no_geometry": True, "children": 1, "location": [50, 0, 0]}
    assert result["total"] == {"min": [-1, -1, -1], "max": [1, 1, 1], "size": [2, 2, 2], "center": [0, 0, 0]}
    assert client.get_bounds("Root", children=True) == [49, -1, 4, 51, 1, 6]


def test_default_is_objects_visible_at_frame(client):
    client.run_script(
        build_scene_script("""
        add_box('A'); add_box('Hidden', (9, 0, 0)).hide_set(True)
        insert_keyframes(add_box('Late', (0, 0, 9)), 'hide_viewport', f10=False, f1=True)
        """)
    )
    assert client.get_bounds() == [-1, -1, -1, 1, 1, 1]
    assert client.get_bounds(frame=10) == [-1, -1, -1, 1, 1, 10]


def test_bounds_preserves_scene_and_unkeyed_values(client, tmp_path):
    client.run_script(
        build_scene_script("""
        obj = add_box('A'); insert_keyframes(obj, 'location', f11=(10, 0, 0), f1=(0, 0, 0))
        obj['width'] = 1.0; obj.keyframe_insert('["width"]', frame=1)
        add_box('Hidden', (0, 0, 1), parent=obj).hide_viewport = True
        """)
    )
    client.run_script("obj = bpy.data.objects['A']; obj.location.y = 7; obj['width'] = 2.0")  # not keyed
    client.call_tool("save", path=str(tmp_path / "a.blend"))
    assert client.get_bounds("A", frame=11) == [9, -1, -1, 11, 1, 1]
    assert client.get_bounds("Hidden") == [-1, 6, 0, 1, 8, 2]
    assert client.get_bounds("A") == [-1, 6, -1, 1, 8, 1]
    probe = "data = bpy.data; [data.objects['A']['width'], data.objects['Hidden'].hide_viewport, len(data.scenes), len(data.actions)]"
    assert client.eval_script(probe) == [2, True, 1, 1]
    state = client.call_tool("state")
    assert (state["frame"], state["unsaved"]) == (1, False)
    assert client.call_tool("undo")["undone"]


def test_unknown_name_lists_close_matches(client):
    assert "Nearest names: 'Cube'" in client.expect_tool_error("bounds", objects="cube")
    assert "'Collection'" in client.expect_tool_error("bounds", collections="Colection")
    assert list(client.call_tool("bounds", objects="C*e")["objects"]) == ["Cube"]


def test_total_includes_truncated_objects(headless_client):
    headless_client.run_script(
        build_scene_script(
            "data = cube()\nfor index in range(1000): add(f'Box{index}', data, location=(3 * index, 0, 0))"
        )
    )
    result = headless_client.call_tool("bounds")
    assert result["total"]["max"] == [2998, 1, 1]
    assert result["cut"]["objects"] == f"{len(result['objects'])} of 1000 shown"


@pytest.mark.version_independent
def test_frame_out_of_range_is_rejected(headless_client):
    text = headless_client.expect_tool_error("bounds", frame=1_000_001)
    assert "`frame` must be between -1,000,000 and 1,000,000, got 1000001" in text


def test_glob_follows_parenting(headless_client):
    headless_client.run_script("bpy.data.objects['Cube'].parent = bpy.data.objects['Light']")
    assert list(headless_client.call_tool("bounds", objects="Light/*")["objects"]) == ["Cube"]
    assert headless_client.call_tool("state")["parents"] == {"Cube": "Light"}


def test_frame_accepts_string_without_leading_zero(headless_client):
    headless_client.run_script("bpy.data.objects['Cube'].driver_add('location', 0).driver.expression = 'frame'")
    assert headless_client.get_bounds("Cube", frame=".5")[0] == -0.5


def test_armature_bounds_include_bones(headless_client):
    headless_client.run_script("bpy.ops.object.armature_add(location=(0, 0, 1))")
    assert headless_client.call_tool("bounds", objects=["Armature"])["total"]["max"][2] == approx(2)


def test_unbaked_physics_is_simulated_to_frame(headless_client):
    headless_client.run_script(
        BOX_SCENE_PRELUDE + "bpy.ops.mesh.primitive_plane_add(size=10); bpy.ops.rigidbody.object_add(type='PASSIVE')\n"
        "bpy.ops.mesh.primitive_cube_add(size=1, location=(0, 0, 5)); bpy.ops.rigidbody.object_add()"
    )
    simulated = headless_client.call_tool("bounds", objects=["Cube"], frame=100)
    assert simulated["total"]["center"][2] == approx(0.5, abs=0.1)
    assert headless_client.call_tool("bounds", objects=["Cube"])["total"]["center"][2] == 5


def test_frame_handler_edits_are_reverted(headless_client):
    headless_client.run_script(
        "def move_cube(scene, *_): bpy.data.objects['Cube'].location.x = scene.frame_current\n"
        "bpy.app.handlers.frame_change_pre.append(move_cube); bpy.context.scene.frame_set(1)"
    )
    assert headless_client.call_tool("bounds", objects=["Cube"], frame=77)["total"]["center"][0] == 77
    assert headless_client.eval_script("bpy.data.objects['Cube'].location.x") == 1
