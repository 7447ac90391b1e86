"""blender_history: changed values, and `restore` with `objects` or `own_edits`."""

import json

import pytest
from support.paths import TESTS_DIRECTORY

DUMP_PATH = str(TESTS_DIRECTORY / "support" / "scene_dump.py")
BINDINGS = "objects = bpy.data.objects; scene = bpy.context.scene\n"
ADD_FURNITURE = """
for name, x in (('Chair', 3), ('Cutter', 3.5)):
    bpy.ops.mesh.primitive_cube_add(location=(x, 0, 0))
    bpy.context.object.name = bpy.context.object.data.name = name
objects['Chair'].data.materials.append(bpy.data.materials['Material'])
objects['Chair'].modifiers.new('Cut', 'BOOLEAN').object = objects['Cutter']
shelf = bpy.data.collections.new('Shelf'); scene.collection.children.link(shelf)
shelf.objects.link(objects['Cutter']); bpy.data.collections['Collection'].objects.unlink(objects['Cutter'])
objects['Cutter'].hide_set(True)
"""


def run_edit(client, code):
    return client.eval_script(BINDINGS + code)


def dump_scene(client):
    """Return the values of the independent scene dump. They exceed a response, so they pass through a file."""
    path = client.home_directory / "dump.json"
    code = "import json, pathlib, runpy\ntext = json.dumps(runpy.run_path(args['module'])['dump_scene']())\n"
    client.run_script(
        code + "pathlib.Path(args['path']).write_text(text)", args={"module": DUMP_PATH, "path": str(path)}
    )
    values = json.loads(path.read_text())
    return {key: value for key, value in values.items() if not key.endswith(".enabled")}  # 4.5 updates these at undo


def test_compare_lists_old_and_new_values(shared_headless_client):
    client = shared_headless_client
    client.call_tool("history", mark="values")
    run_edit(
        client,
        """
objects['Cube'].location.x = 2.5
objects['Cube'].modifiers.new('Round', 'BEVEL')
objects['Cube'].data.vertices[0].co.z = 4
objects['Light'].hide_set(True)
bpy.data.cameras['Camera'].lens = 35
bpy.data.materials['Material'].node_tree.nodes['Principled BSDF'].inputs['Roughness'].default_value = 0.1
tree = bpy.data.materials['Material'].node_tree
tree.links.new(tree.nodes.new('ShaderNodeValue').outputs[0], tree.nodes['Principled BSDF'].inputs['Metallic'])
for name in 'ABCDE': objects['Camera'].constraints.new('LIMIT_SCALE').name = name
bpy.ops.object.empty_add()""",
    )
    values = client.call_tool("history", compare="values")["values"]
    roughness_path = 'node_tree.nodes["Principled BSDF"].inputs["Roughness"].default_value'
    old_nodes, old_link = ["Material Output", "Principled BSDF"], "Principled BSDF.BSDF -> Material Output.Surface"
    assert values.pop(0) == {"type": "objects", "name": "Camera", "property": "constraints", "added": list("ABCDE")}
    assert [list(entry.values()) for entry in values] == [
        ["objects", "Cube", "location", [0, 0, 0], [2.5, 0, 0]],
        ["objects", "Cube", "modifiers", [], ["Round"]],
        ["objects", "Light", "hidden_in", [], [["Scene", "ViewLayer"]]],
        ["cameras", "Camera", "lens", 50, 35],
        ["materials", "Material", "node_tree.nodes", old_nodes, [*old_nodes, "Value"]],
        ["materials", "Material", "node_tree.links", [old_link], [old_link, "Value.Value -> Principled BSDF.Metallic"]],
        ["materials", "Material", roughness_path, 0.5, 0.1],
        ["meshes", "Cube", "geometry"],
    ]


def test_restored_object_keeps_its_links_and_is_one_undo_step(shared_headless_client):
    client = shared_headless_client
    client.call_tool("history", mark="links")
    run_edit(
        client,
        """
cube = objects['Cube']
cube.name, cube.location.x, cube.data.vertices[0].co.z = 'Crate', 5, 9
cube.data.materials[0].metallic = 1
cube.data.materials.append(bpy.data.materials.new('Extra'))
objects['Light'].parent = cube
objects['Camera'].constraints.new('TRACK_TO').target = cube
props = bpy.data.collections.new('Props'); scene.collection.children.link(props); props.objects.link(cube)""",
    )
    edited_values = dump_scene(client)
    result = client.call_tool("history", restore="links", objects=["Crate"])
    assert result["restored"] == "links" and "warnings" not in result
    assert (result["changes"]["changed"], result["changes"]["renamed"]) == (["Cube"], {"Crate": "Cube"})
    assert client.get_bounds("Cube") == [-1, -1, -1, 1, 1, 1]
    probe = """
cube = objects['Cube']
[objects['Light'].parent.name, objects['Camera'].constraints[0].target.name, [item.name for item in cube.users_collection],
 cube.select_get(), bpy.context.object.name, bpy.data.materials['Material'].metallic, bpy.data.meshes.keys(),
 [name for name in bpy.data.materials.keys() if name != 'Dots Stroke'], len(bpy.data.libraries)]"""
    assert run_edit(client, probe) == [
        "Cube",
        "Cube",
        ["Collection"],
        True,
        "Cube",
        0,
        ["Cube"],
        ["Material"],
        0,
    ]
    assert "warnings" not in client.call_tool("undo")
    assert dump_scene(client) == edited_values


def test_deleted_objects_return_and_added_objects_are_removed(shared_headless_client):
    client = shared_headless_client
    run_edit(client, ADD_FURNITURE)
    client.call_tool("save", path="~/room.blend", overwrite=True)
    run_edit(
        client,
        """
bpy.data.batch_remove([objects['Chair'], objects['Cutter'], bpy.data.meshes['Chair'], bpy.data.collections['Shelf']])
bpy.ops.mesh.primitive_cone_add(location=(0, 0, 7))
objects['Light'].parent, objects['Light'].location = objects['Cone'], (1, 0, 0)""",
    )
    result = client.call_tool("history", restore="saved", objects=["Ch*", "Cone"])
    assert result["restored"] == "saved"
    assert (result["changes"]["added"], result["changes"]["removed"]) == (["Chair", "Cutter"], ["Cone"])
    assert result["warnings"] == ["These referred to a removed object: 'Light'"]
    assert client.get_bounds("Chair") == [2, -1, -1, 2.5, 1, 1]
    probe = """[objects['Light'].matrix_world.translation, scene.collection.children['Shelf'].objects.keys(),
 objects['Cutter'].hide_get(), bpy.data.meshes.keys(), bpy.data.materials['Material'].users]"""
    assert run_edit(client, probe) == [[1, 0, 7], ["Cutter"], True, ["Chair", "Cube", "Cutter"], 2]


def test_references_to_a_returned_object_are_restored(shared_headless_client):
    client = shared_headless_client
    run_edit(
        client,
        ADD_FURNITURE
        + """
objects['Cutter'].rotation_euler.x = math.pi / 2
for name in ('Cube', 'Light'):
    objects[name].parent = objects['Cutter']
objects['Cube'].matrix_parent_inverse = mathutils.Matrix.Translation((0, 5, 0))""",
    )
    client.call_tool("history", mark="references")
    run_edit(
        client, "bpy.data.batch_remove([objects['Cutter'], objects['Camera']]); objects['Light'].location = 1, 2, 3"
    )
    result = client.call_tool("history", restore="references", objects=["Cutter", "Camera"])
    assert result["restored"] == "references"
    assert client.get_bounds("Cube") == pytest.approx([2.5, -1, 4, 4.5, 1, 6], abs=1e-5)
    probe = "[scene.camera.name, objects['Chair'].modifiers[0].object.name, objects['Light'].parent.name]"
    assert run_edit(client, probe) == ["Camera", "Cutter", "Cutter"]
    assert run_edit(client, "objects['Light'].matrix_world.translation") == pytest.approx([1, 2, 3], abs=1e-5)


def test_object_is_restored_in_edit_mode(shared_headless_client):
    client = shared_headless_client
    client.call_tool("history", mark="edit mode")
    run_edit(client, "bpy.ops.object.mode_set(mode='EDIT'); bpy.ops.mesh.subdivide()")
    assert client.call_tool("history", restore="edit mode", objects=["Cube"])["restored"] == "edit mode"
    assert run_edit(client, "[bpy.context.mode, len(bmesh.from_edit_mesh(objects['Cube'].data).faces)]") == [
        "EDIT_MESH",
        6,
    ]


def test_shared_data_is_restored_only_with_all_its_users(shared_headless_client):
    client = shared_headless_client
    run_edit(client, ADD_FURNITURE)
    client.call_tool("history", mark="shared")
    run_edit(client, "bpy.data.materials['Material'].metallic = 1; objects['Cube'].location.x = 1")
    result = client.call_tool("history", restore="shared", objects=["Cube"])
    assert "restored" not in result and result["changes"] == {"changed": ["Cube"]}
    assert result["warnings"] == ["Material 'Material' was kept, because `objects` omits its users 'Chair'."]
    assert [list(entry.values()) for entry in result["values"]] == [["materials", "Material", "metallic", 0, 1]]
    assert client.call_tool("history", restore="shared", objects=["Cube", "Chair"])["restored"] == "shared"
    assert client.call_tool("history", compare="shared")["changes"] == {}


def test_shape_keys_drivers_and_actions_are_restored_at_another_frame(shared_headless_client):
    client = shared_headless_client
    run_edit(
        client,
        """
cube = objects['Cube']; cube.shape_key_add(); key = cube.shape_key_add(name='Wide')
for frame, value in ((1, 0), (11, 1)):
    key.value = cube.location.x = value
    key.keyframe_insert('value', frame=frame); cube.keyframe_insert('location', frame=frame)
driver = objects['Light'].driver_add('location', 2).driver; driver.type = 'SUM'
target = driver.variables.new().targets[0]
target.id_type = 'KEY'; target.id = key.id_data; target.data_path = 'key_blocks["Wide"].value'
scene.frame_set(1)""",
    )
    client.call_tool("history", mark="animated")
    run_edit(
        client,
        """
cube = objects['Cube']; cube.data.shape_keys.key_blocks['Wide'].data[0].co.z = 9
cube.location.x = 30; cube.keyframe_insert('location', frame=11); scene.frame_set(11)
objects['Camera'].keyframe_insert('scale'); objects['Camera'].constraints.new('TRACK_TO').target = cube""",
    )
    run_edit(client, "objects['Camera'].scale.x = 3")
    assert client.call_tool("history", restore="animated", objects=["Cube"])["restored"] == "animated"
    assert client.get_bounds("Cube") == [0, -1, -1, 2, 1, 1]
    assert run_edit(client, "objects['Camera'].scale.x") == 3  # the unkeyed edit of another object
    probe = "scene.frame_set(6); [objects['Light'].location.z, bpy.data.shape_keys.keys()]"
    assert run_edit(client, probe) == [pytest.approx(0.5), ["Key"]]


@pytest.mark.version_independent
def test_invalid_partial_restore_changes_nothing(shared_headless_client):
    client = shared_headless_client
    run_edit(client, "objects['Cube'].parent = objects['Light']")
    client.call_tool("history", mark="invalid")
    run_edit(client, "objects['Cube'].parent = None; objects['Light'].parent = objects['Cube']")
    client.call_tool("save", path="~/invalid.blend", overwrite=True)
    client.call_tool("history", mark="unchanged")
    values = dump_scene(client)
    for arguments, phrase in (
        ({"restore": "invalid", "objects": ["Cube"]}, "its own ancestor"),
        ({"restore": "invalid", "objects": ["Cub"]}, "Nearest names: 'Cube'"),
        ({"restore": "invalid", "objects": ["Cube"], "own_edits": True}, "only one of"),
        ({"restore": "invalid", "objects": []}, "must not be empty"),
        ({"compare": "invalid", "objects": ["Cube"]}, "only with `restore`"),
        ({"restore": "unchanged", "own_edits": True}, "has made no edit"),
        ({"restore": "saved", "own_edits": True}, "created since the file was loaded"),
    ):
        assert phrase in client.expect_tool_error("history", **arguments)
    assert dump_scene(client) == values


def test_own_edits_are_reverted_beside_a_user(shared_gui_client, shared_gui_blender):
    client, user = shared_gui_client, shared_gui_blender
    run_edit(
        client,
        """
furniture = bpy.data.collections.new('Furniture'); scene.collection.children.link(furniture)
for name in ('Table', 'Lamp'):
    obj = objects.new(name, objects['Cube'].data.copy()); furniture.objects.link(obj)
    obj.data.materials[0] = bpy.data.materials.new(name)
furniture.objects.link(objects['Camera']); bpy.data.collections['Collection'].objects.unlink(objects['Camera'])
scene.camera = objects.new('Shot', bpy.data.cameras.new('Shot')); scene.collection.objects.link(scene.camera)
scene.render.resolution_x = 640
bpy.data.cameras['Camera'].lens = 20""",
    )
    user.apply_edit("bpy.ops.mesh.primitive_cone_add(); bpy.data.objects['Lamp'].location.x = 4")
    run_edit(client, "objects['Cube'].data.vertices[0].co.z = 9; bpy.data.materials['Material'].metallic = 1")
    user.apply_edit("bpy.data.lights['Light'].energy = 5")
    assert client.call_tool("history", compare="start")["edited_by_others"] == ["Light", "Cone", "Lamp"]
    result = client.call_tool("history", restore="start", own_edits=True)
    assert result["warnings"] == ["Kept, because others may have edited them too: 'Lamp'"]
    assert (result["remaining"]["added"], result["remaining"]["changed"]) == (["Cone", "Lamp"], ["Light"])
    probe = """[bpy.data.objects['Cube'].data.vertices[0].co.z, bpy.data.lights['Light'].energy, bpy.data.cameras[0].lens,
        bpy.context.scene.camera.name, bpy.context.scene.render.resolution_x, bpy.data.materials['Material'].metallic,
        'Table' in bpy.data.materials, bpy.data.collections['Furniture'].objects.keys()]"""
    assert user.eval_expression(probe) == [1, 5, 50, "Camera", 1920, 0, False, ["Lamp"]]


def test_own_collection_edits_are_reverted_beside_a_user(shared_gui_client, shared_gui_blender):
    client, user = shared_gui_client, shared_gui_blender
    bindings = (
        BINDINGS + "collections = bpy.data.collections; layers = bpy.context.view_layer.layer_collection.children\n"
    )
    user.apply_edit(
        bindings
        + "for name in 'ABC': scene.collection.children.link(collections.new(name))\nlayers['C'].exclude = True"
    )
    client.run_script(
        bindings
        + """
collections['A'].objects.link(objects['Camera']); collections['Collection'].objects.unlink(objects['Camera'])
layers['A'].exclude = True; collections['A'].name = 'Z'; collections.remove(collections['C'])
bpy.data.materials['Material'].node_tree.nodes['Principled BSDF'].inputs['Metallic'].default_value = 1"""
    )
    user.apply_edit(
        bindings
        + """
collections['B'].objects.link(objects['Light']); layers['B'].hide_viewport = True
objects['Cube'].location.x = scene.cursor.location.x = 2"""
    )
    result = client.call_tool("history", restore="start", own_edits=True)
    assert "restored" in result and result["remaining"]["changed"] == ["Cube", "Light"]
    probe = "value = {item.name: [item.collection.objects.keys(), item.exclude, item.hide_viewport] for item in layers}"
    assert user.run_code(bindings + probe) == {
        "A": [[], False, False],
        "B": [["Light"], False, True],
        "C": [[], True, False],
        "Collection": [["Cube", "Light", "Camera"], False, False],
    }


def test_own_edit_that_cannot_be_reverted_is_reported(shared_headless_client):
    client = shared_headless_client
    client.call_tool("history", mark="markers")
    run_edit(client, "scene.timeline_markers.new('Cut'); scene.frame_end = 9")
    result = client.call_tool("history", restore="markers", own_edits=True)
    assert "restored" not in result and [entry["property"] for entry in result["values"]] == ["timeline_markers"]
    assert run_edit(client, "scene.frame_end") == 250


def test_restoring_shape_keys_that_a_driver_reads_keeps_unkeyed_edits(shared_gui_client, shared_gui_blender):
    client, user = shared_gui_client, shared_gui_blender
    user.apply_edit(
        BINDINGS
        + """
target = objects['Light'].driver_add('location', 2).driver.variables.new().targets[0]
target.id_type = 'KEY'; target.id = objects['Cube'].shape_key_add().id_data
objects['Camera'].keyframe_insert('scale')"""
    )
    run_edit(client, "objects['Cube'].data.shape_keys.key_blocks[0].data[0].co.z = 9")
    user.apply_edit("bpy.data.objects['Camera'].scale.x = 3")
    assert client.call_tool("history", restore="start", objects=["Cube"])["restored"] == "start"
    user.apply_edit("")  # lets the event loop evaluate what the restore has tagged
    assert user.eval_expression("[bpy.data.objects['Camera'].scale.x, bpy.data.shape_keys.keys()]") == [3, ["Key"]]


def test_user_edit_without_a_depsgraph_tag_is_kept(shared_gui_client, shared_gui_blender):
    run_edit(shared_gui_client, "objects['Cube'].location.x = objects['Light'].location.x = 2")
    shared_gui_blender.apply_edit("bpy.data.objects['Cube'].driver_add('scale', 0)")
    result = shared_gui_client.call_tool("history", restore="start", own_edits=True)
    assert (result["changes"], result["remaining"]) == ({"changed": ["Light"]}, {"changed": ["Cube"]})
    assert "restored" not in result
