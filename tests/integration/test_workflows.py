"""Modeling, shading, animation and export workflows that span several tools."""

import json
import math
import struct

import pytest
from pytest import approx
from support.client import run_command
from support.helpers import get_object_state
from support.images import PngImage, is_red
from support.scenes import CLEAR_SCENE, build_scene_script

# Maps a file extension to (export operator, import operator).
FORMAT_OPERATORS = {
    "glb": ("export_scene.gltf", "import_scene.gltf"),
    "fbx": ("export_scene.fbx", "import_scene.fbx"),
    "obj": ("wm.obj_export", "wm.obj_import"),
    "stl": ("wm.stl_export", "wm.stl_import"),
    "usdc": ("wm.usd_export", "wm.usd_import"),
}


def get_volume(client, name):
    return client.call_tool("check", objects=name)["objects"][name]["volume"]


def get_face_count(client, name):
    return get_object_state(client, name)["evaluated"]["faces"]


def read_glb_triangle_counts(path):
    """Return a mapping from node name to the triangle count of the node's first primitive."""
    data = path.read_bytes()
    (json_length,) = struct.unpack("<I", data[12:16])
    gltf = json.loads(data[20 : 20 + json_length])
    triangle_counts = {}
    for node in gltf["nodes"]:
        primitive = gltf["meshes"][node["mesh"]]["primitives"][0]
        triangle_counts[node["name"]] = gltf["accessors"][primitive["indices"]]["count"] / 3
    return triangle_counts


def test_duplicate_array_scatter_and_join(client):
    client.run_script(CLEAR_SCENE)
    client.run_script("""
        import random
        bpy.ops.mesh.primitive_cube_add(); post = bpy.context.object; post.name, post.dimensions = 'Post', (0.2, 0.2, 1)
        bpy.ops.object.transform_apply()
        for index in range(8):
            bpy.ops.object.duplicate(linked=True); obj = bpy.context.object
            obj.name, obj.location = f'Ring{index}', Matrix.Rotation(index * math.pi / 4, 3, 'Z') @ Vector((3, 0, 0))
        post.modifiers.new('Row', 'ARRAY').count = 5
        random.seed(1)
        for y in range(30): bpy.ops.mesh.primitive_ico_sphere_add(radius=0.1, location=(random.uniform(5, 6), y, 0))
    """)
    assert client.get_bounds("Post") == approx([-0.1, -0.1, -0.5, 0.9, 0.1, 0.5])
    assert client.get_bounds("Ring*") == approx([-3.1, -3.1, -0.5, 3.1, 3.1, 0.5])
    assert len(client.call_tool("bounds", objects="Ico*")["objects"]) == 30
    result = client.run_script("""
        bpy.ops.object.select_pattern(pattern='Ring*', extend=False)
        bpy.context.view_layer.objects.active = bpy.data.objects['Ring0']
        bpy.ops.object.make_single_user(obdata=True); bpy.ops.object.join()
        fence = bpy.data.collections.new('Fence'); bpy.context.scene.collection.children.link(fence)
        fence.objects.link(bpy.context.object)
    """)
    assert len(result["changes"]["removed"]) == 7
    assert get_volume(client, "Ring0") == approx(8 * 0.04, abs=1e-5)
    assert client.get_bounds(collections="Fence")[3] == approx(3.1)
    assert client.call_tool("state")["selected"] == ["Ring0"]


def test_edit_mode_persists_across_calls(client):
    client.run_script("bpy.ops.object.mode_set(mode='EDIT'); bpy.ops.mesh.select_all(action='SELECT')")
    client.run_script("bpy.ops.mesh.bevel(offset=0.5, affect='VERTICES')")
    assert get_volume(client, "Cube") == approx(8 - 8 * 0.5**3 / 6)
    client.call_tool("undo")
    client.run_script("""
        bm = bmesh.from_edit_mesh(bpy.context.object.data)
        vertical_edges = [edge for edge in bm.edges if edge.verts[0].co.z != edge.verts[1].co.z]
        bmesh.ops.subdivide_edgering(bm, edges=vertical_edges, cuts=1)
        bpy.ops.mesh.select_all(action='DESELECT')
        max(bm.faces, key=lambda face: face.calc_center_median().z).select_set(True)
        bpy.ops.mesh.extrude_region_move(TRANSFORM_OT_translate={'value': (0, 0, 1)})
    """)
    assert get_volume(client, "Cube") == 12
    assert get_face_count(client, "Cube") == 14


def test_curve_and_text_bounds(client):
    client.run_script("""
        bpy.ops.curve.primitive_bezier_circle_add(radius=2); bpy.context.object.name = 'Hoop'
        bpy.context.object.data.bevel_depth = 0.1
        bpy.ops.object.text_add(); bpy.context.object.data.body, bpy.context.object.data.extrude = 'Shop', 0.05
    """)
    assert client.get_bounds("Hoop") == approx([-2.1, -2.1, -0.1, 2.1, 2.1, 0.1], abs=2e-3)
    assert client.get_bounds("Text")[2::3] == approx([-0.05, 0.05])
    assert get_object_state(client, "Text")["settings"]["body"] == "Shop"


def test_boolean_modifiers_cut_door_and_window(client):
    script = """
        walls = add_box('Walls', (0, 0, 1.25), (4.4, 3.4, 2.5))
        for operand in (add_box('Interior', (0, 0, 1), (4, 3, 5)), add_box('Door', (0, -1.6, 0.5), (1, 1, 3)),
                        add_box('Window', (2.1, 0, 1.5), (1, 1.2, 1))):
            walls.modifiers.new(operand.name, 'BOOLEAN').object = operand
            operand.hide_set(True)
    """
    client.run_script(build_scene_script(script))
    assert client.call_tool("check") == {"checked": 1, "summary": {"intersecting": 0, "floating": 0, "coplanar": 0}}
    assert get_volume(client, "Walls") == approx((4.4 * 3.4 - 12) * 2.5 - 0.2 * (2 + 1.2), abs=1e-4)


def test_one_script_builds_tower_of_100_objects(client):
    script = """
        for level in range(20):
            add_box(f'Slab{level}', (0, 0, 3 * level + 2.85), (10, 10, 0.3))
            for x, y in ((-4, -4), (-4, 4), (4, -4), (4, 4)):
                add_box('Column', (x, y, 3 * level + 1.35), (0.5, 0.5, 2.7))
    """
    client.run_script(build_scene_script(script))
    assert len(client.get_object_names()) == 100
    assert client.get_bounds() == approx([-5, -5, 0, 5, 5, 60], abs=1e-5)
    result = client.call_tool("check")
    assert result["checked"] == 100
    assert result.keys().isdisjoint({"pairs", "floating", "floating_groups"})


def test_shader_nodes_uv_unwrap_and_bake(client, tmp_path):
    image_path = tmp_path / "baked.png"
    script = """
        tree = bpy.context.object.active_material.node_tree; shader = tree.nodes['Principled BSDF']
        shader.inputs['Base Color'].default_value, shader.inputs['Roughness'].default_value = (1, 0, 0, 1), 0.25
        tree.links.new(tree.nodes.new('ShaderNodeTexNoise').outputs[0], shader.inputs['Coat Weight'])
        bpy.ops.object.mode_set(mode='EDIT'); bpy.ops.uv.smart_project(); bpy.ops.object.mode_set(mode='OBJECT')
        target = tree.nodes.active = tree.nodes.new('ShaderNodeTexImage')
        target.image = bpy.data.images.new('Baked', 16, 16)
        bpy.context.scene.render.engine, bpy.context.scene.cycles.samples = 'CYCLES', 1
        bpy.ops.object.bake(type='DIFFUSE', pass_filter={'COLOR'})
        target.image.save(filepath=args['path'])
    """
    client.run_script(script, args={"path": str(image_path)})
    source = client.call_tool("state", objects="Cube")["materials"]["Material"]["source"]
    assert "'Roughness': 0.25" in source and "image=bpy.data.images['Baked']" in source and "'Coat Weight': " in source
    assert is_red(PngImage(image_path.read_bytes()).get_pixel(0.2, 0.8))


def test_camera_constraint_and_sun_light(client):
    client.run_script("bpy.data.objects['Cube'].location = 30, 30, 0")
    assert client.call_tool("look", objects="Cube", views="camera", size=64)["views"][0]["out_of_frame"] == 1
    client.run_script("""
        bpy.context.scene.camera.constraints.new('TRACK_TO').target = bpy.data.objects['Cube']
        bpy.ops.object.light_add(type='SUN'); bpy.context.object.data.energy = 3
    """)
    assert client.call_tool("look", objects="Cube", views="camera", size=64)["views"][0]["visible"] == 1
    assert get_object_state(client, "Sun")["settings"]["energy"] == 3


def test_armature_and_shape_key_animation(client):
    client.run_script("""
        cube = bpy.data.objects['Cube']; cube.shape_key_add(); shape_key = cube.shape_key_add(name='Wide')
        for point in shape_key.data: point.co.x *= 3
        bpy.ops.object.armature_add(); rig = bpy.context.object
        cube.select_set(True); bpy.ops.object.parent_set(type='ARMATURE_AUTO')
        bpy.ops.object.mode_set(mode='POSE'); bone = rig.pose.bones[0]
        for frame, factor in ((20, 1), (1, 0)):
            bone.location.y, shape_key.value = 2 * factor, factor
            bone.keyframe_insert('location', frame=frame); shape_key.keyframe_insert('value', frame=frame)
    """)
    assert client.get_bounds("Cube", frame=20) == approx([-3, -1, 1, 3, 1, 3])
    assert client.get_bounds("Cube")[5] == approx(1)
    cube = get_object_state(client, "Cube")
    assert (cube["vertex_groups"], cube["shape_keys"]["Wide"]) == (["Bone"], 0)
    assert list(cube["animation"]["key_counts"].values()) == [2]


def test_geometry_nodes_instancing(client):
    script = """
        tree, input_socket, output_socket = node_tree(add('Lawn', create_plane_mesh(4)))
        instancer, cube_node = tree.nodes.new('GeometryNodeInstanceOnPoints'), tree.nodes.new('GeometryNodeMeshCube')
        tree.interface.new_socket('Size', socket_type='NodeSocketFloat')
        tree.links.new(input_socket, instancer.inputs[0])
        tree.links.new(cube_node.outputs[0], instancer.inputs['Instance'])
        tree.links.new(instancer.outputs[0], output_socket)
    """
    client.run_script(build_scene_script(script))
    state = client.call_tool("state", objects="Lawn")
    assert state["objects"]["Lawn"]["evaluated"]["instances"] == 4
    assert "Instance on Points" in state["node_groups"]["Nodes"]["source"]
    assert list(state["objects"]["Lawn"]["modifiers"][0]["inputs"].values()) == [0]
    assert get_volume(client, "Lawn") == 4


def test_sculpt_remesh_supports_rollback_and_undo(client):
    client.run_script("bpy.ops.object.mode_set(mode='SCULPT')")
    remesh_script = "bpy.context.object.data.remesh_voxel_size = 0.1; bpy.ops.object.voxel_remesh()"
    assert "ZeroDivisionError" in client.expect_script_error(remesh_script + "; 1 / 0")
    assert get_face_count(client, "Cube") == 6
    client.run_script(remesh_script)
    assert get_face_count(client, "Cube") > 2000
    assert get_volume(client, "Cube") == approx(8, rel=0.03)
    client.call_tool("undo")
    assert get_face_count(client, "Cube") == 6
    assert client.call_tool("state")["mode"] == "SCULPT"


def test_physics_bake_continues_as_job(start_client, blender_options):
    client = start_client(*blender_options, "--wait", 1.5)

    def measure_min_z(name, **arguments):
        return client.wait_for_job(client.call_tool("bounds", objects=name, **arguments))["total"]["min"][2]

    client.wait_for_job(client.call_tool("state"))
    script = """
        bpy.ops.mesh.primitive_plane_add(size=30); bpy.ops.rigidbody.object_add(type='PASSIVE')
        bpy.ops.object.modifier_add(type='COLLISION')
        bpy.ops.mesh.primitive_cube_add(location=(0, 0, 4)); bpy.ops.rigidbody.object_add()
        bpy.ops.mesh.primitive_grid_add(location=(5, 0, 1)); cloth = bpy.context.object.modifiers.new('Cloth', 'CLOTH')
        cloth.point_cache.frame_end = bpy.context.scene.rigidbody_world.point_cache.frame_end = 60
    """
    client.wait_for_job(client.run_script(build_scene_script(script)))
    unbaked_bounds = client.wait_for_job(client.call_tool("bounds", objects=["Cube", "Grid"], frame=60))["objects"]
    assert [bounds["min"][2] for bounds in unbaked_bounds.values()] == approx([0, 0], abs=0.06)
    # The sleep makes the call exceed --wait even if the bake is fast.
    result = client.run_script("import time; time.sleep(1.6); result = bpy.ops.ptcache.bake_all()")
    assert result["status"] == "running"
    assert client.wait_for_job(result)["result"] == ["FINISHED"]
    assert [measure_min_z(name, frame=60) for name in ("Cube", "Grid")] == approx([0, 0], abs=0.06)
    assert measure_min_z("Cube") == approx(3)


def test_annotation_is_reported_as_change(client):
    result = client.run_script("""
        annotation = (bpy.data.annotations if bpy.app.version >= (5, 0) else bpy.data.grease_pencils).new('Notes')
        setattr(bpy.context.scene, 'annotation' if bpy.app.version >= (5, 0) else 'grease_pencil', annotation)
        annotation.layers.new('Move this').frames.new(1)
    """)
    assert list(result["changes"]["data"].values()) == [{"added": 1}, {"changed": 1}]
    assert client.call_tool("state")["unsaved"]


@pytest.mark.parametrize("extension", FORMAT_OPERATORS)
def test_export_import_round_trip_preserves_bounds(shared_headless_client, tmp_path, extension):
    client = shared_headless_client
    client.run_script(build_scene_script("add_box('Crate', (1, 2, 3), (2, 2, 4), rotation_euler=(0, 0, radians(45)))"))
    radius = math.sqrt(2)
    expected_bounds = [1 - radius, 2 - radius, 1, 1 + radius, 2 + radius, 5]
    for operator in FORMAT_OPERATORS[extension]:
        client.run_script(f"bpy.ops.{operator}(filepath=args['path'])", args={"path": str(tmp_path / f"a.{extension}")})
        assert client.get_bounds() == approx(expected_bounds, abs=1e-4), operator
        client.run_script(CLEAR_SCENE)


def test_game_asset_export_with_lods_and_collision_mesh(client, tmp_path):
    glb_path = tmp_path / "rock.glb"
    script = """
        for level, ratio in enumerate((1, 0.5, 0.25)):
            add(f'Rock_LOD{level}', create_sphere_mesh()).modifiers.new('M', 'DECIMATE').ratio = ratio
        add('UCX_Rock', primitive(bmesh.ops.create_icosphere, subdivisions=1, radius=1.3))
        bpy.ops.export_scene.gltf(filepath=args['path'], export_apply=True)
    """
    client.run_script(build_scene_script(script), args={"path": str(glb_path)})
    assert read_glb_triangle_counts(glb_path) == {"Rock_LOD0": 960, "Rock_LOD1": 480, "Rock_LOD2": 240, "UCX_Rock": 20}
    assert client.call_tool("check", objects=["Rock_LOD0", "UCX_Rock"])["pairs"][0]["relation"] == "inside"


def test_glb_inspection_leaves_file_unchanged(headless_client, headless_options, tmp_path):
    export_script = build_scene_script("""
        add_box('Engine_valve', color=(1, 0, 0)); add_box('Hood', size=(4, 4, 4))
        bpy.ops.export_scene.gltf(filepath='car.glb')
    """)
    run_command(tmp_path, *headless_options, "call", "exec", "-", stdin=export_script)
    original_bytes = (tmp_path / "car.glb").read_bytes()
    headless_client.run_script(CLEAR_SCENE + "bpy.ops.import_scene.gltf(filepath='car.glb')")
    result = headless_client.call_tool("look", objects="*valve*", size=128)
    assert result["views"] == [{"view": "iso", "visible": 0, "blockers": ["Hood"]}]
    headless_client.call_tool("look", objects="*valve*", isolate=True, size=128)
    assert is_red(PngImage(headless_client.image).get_pixel(0.45, 0.5))
    assert (tmp_path / "car.glb").read_bytes() == original_bytes


def test_check_finding_supplies_arguments_for_fix(client):
    script = """
        add('Floor', create_plane_mesh(3)); add_box('Top', (0, 0, 0.725), (1.6, 0.8, 0.05))
        add_box('Vase', (0, 0, 1.65), (0.2, 0.2, 0.3))
        for x, y in ((-0.7, -0.3), (-0.7, 0.3), (0.7, -0.3), (0.7, 0.3)): add_box('Leg', (x, y, 0.35), (0.06, 0.06, 0.7))
    """
    client.run_script(build_scene_script(script))
    assert client.call_tool("look", objects="Vase", views="bottom", size=128)["views"][0]["blockers"] == ["Floor"]
    (finding,) = client.call_tool("check")["floating"]
    assert finding == {
        "object": "Vase",
        "gap": approx(0.75),
        "below": "Top",
        "nearest": "Top",
        "distance": approx(0.75),
        "at": approx([0, 0, 1.125], abs=0.1),
    }
    client.run_script("bpy.data.objects[args['object']].location.z -= args['gap']", args=finding)
    assert client.call_tool("check").keys().isdisjoint({"floating", "pairs"})
