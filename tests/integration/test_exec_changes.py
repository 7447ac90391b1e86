"""blender_exec: change detection and reporting."""

import pytest
from support.scripts import BIND_CUBE, LIGHT_X, MEASURE_VOLUME, MOVE_LIGHT

READ_ONLY_SCRIPTS = [
    "[obj.name for obj in bpy.data.objects if obj.visible_get()]",
    "result = {}\nfor obj in bpy.data.objects: result[obj.name] = (obj.matrix_world @ Vector()).length",
    "names = []; total = 0\nfor mesh in bpy.data.meshes: names.append(mesh.name); total += len(mesh.vertices)\nprint(total)",
    "def get_size(obj): return max(obj.dimensions)\nbpy.context.view_layer.update(); sorted(bpy.data.objects, key=get_size)",
    "bm = bmesh.new(); bm.from_mesh(bpy.data.meshes[0]); bmesh.ops.triangulate(bm, faces=bm.faces)",
    "bpy.context.scene.ray_cast(bpy.context.evaluated_depsgraph_get(), (0, 0, 9), (0, 0, -1))",
    "bpy.data.meshes.remove(bpy.data.meshes.new_from_object(bpy.data.objects['Cube']))",
    "for frame in (5, 1): bpy.context.scene.frame_set(frame)",
    "bpy.ops.wm.stl_export(filepath=bpy.app.tempdir + 'a.stl')",
]
MUTATING_SCRIPTS = [
    "cube['note'] = 1",
    "location = cube.location; location += Vector((1, 0, 0))",
    "slots = cube.data.materials; slots.append(None)",
    "slots = []; slots = cube.data.materials; slots.append(None)",
    "print = bpy.data.objects.remove; print(cube)",
    "sorted([cube], key=bpy.data.meshes.new_from_object)",
    "setattr(cube, 'name', 'Box')",
    "cube.copy()",
    "list(map(bpy.data.materials.new, 'ab'))",
    "exec('cube.pass_index = 3')",
    "cube.data.vertices.foreach_set('co', [0.5] * 24)",
    "cube.matrix_basis[0][3] = 2",
    "cube.rotation_euler.rotate_axis('Z', 1)",
    "bpy.context.scene.timeline_markers.new('Mark')",
    "bpy.data.materials['Dots Stroke'].roughness = 0.9",
    "bm = bmesh.new(); bm.to_mesh(cube.data)",
    "cube.vertex_groups.new().add([0], 0.5, 'REPLACE')",
    "[0 for cube.location.x in [1]]",
]


def test_only_mutating_scripts_mark_the_file_unsaved(client, tmp_path):
    # The first restore point in a file needs an undo push, which sets Blender's own unsaved flag.
    client.run_script(BIND_CUBE + "cube.location.y = 1")
    client.call_tool("save", path=str(tmp_path / "a.blend"))
    for code in READ_ONLY_SCRIPTS:
        client.run_script(code)
        assert not client.call_tool("state")["unsaved"], code
    for code in MUTATING_SCRIPTS:
        client.run_script(BIND_CUBE + code)
        assert client.call_tool("state")["unsaved"], code
        client.call_tool("undo")
        client.call_tool("save")


@pytest.mark.parametrize(
    "code",
    [
        "items = [unused.materials]; items[0].append(None)",
        "table = {}; table['slots'] = unused.materials; table['slots'].append(None)",
        "table = {}; table.update(slots=unused.materials); table['slots'].append(None)",
        "def extend(items): items.append(None)\nextend([]); extend(unused.materials)",
        "def get_slots(): return unused.materials\nget_slots().append(None)",
        "for slots in [[], unused.materials]: slots.append(None)",
        "slots = unused.materials if unused else []; slots.append(None)",
        "first, second = [], unused.materials; second.append(None)",
        "list(map(unused.materials.append, [None]))",
        "position = unused.vertices[0].co; position += Vector((1, 0, 0))",
        "max([unused.vertices[0].co]).negate()",
        "bm = bmesh.new(); bm.to_mesh(unused)",
        "for mesh in set(bpy.data.meshes) - {bpy.data.meshes['Cube']}: mesh.clear_geometry()",
        "for mesh, count in {mesh: 1 for mesh in [unused]}.items(): mesh.clear_geometry()",
        "counts = {}; counts[unused] = 1\nfor mesh in counts: mesh.clear_geometry()",
        "for mesh in sum([[unused]], []): mesh.clear_geometry()",
        "for mesh in map(lambda name: bpy.data.meshes[name], ['Unused']): mesh.clear_geometry()",
        "import dataclasses\n@dataclasses.dataclass\nclass Part:\n mesh: object\n"
        " def clear_mesh(self): self.mesh.clear_geometry()\nPart(unused).clear_mesh()",
    ],
)
def test_write_through_an_alias_is_rolled_back(headless_client, code):
    """The mesh has no user, so no depsgraph tag would reveal the write afterwards."""
    headless_client.run_script("bpy.data.meshes.new('Unused').from_pydata([(1, 1, 1)], [], [])")
    assert "Rolled back" in headless_client.expect_script_error(f"unused = bpy.data.meshes['Unused']\n{code}\n1 / 0")
    query = "mesh = bpy.data.meshes['Unused']; [len(mesh.materials), [vertex.co for vertex in mesh.vertices]]"
    assert headless_client.eval_script(query) == [0, [[1, 1, 1]]]


@pytest.mark.parametrize("tool, arguments", [("bounds", {"frame": 10}), ("check", {"frames": "9-10"})])
@pytest.mark.parametrize(
    "statement",
    [
        "cube.data = cube.data.copy()",
        "old = cube.data; cube.data = bpy.data.meshes.new('New'); bpy.data.meshes.remove(old)",
        "if scene.frame_current > 5 and 'Light' in bpy.data.objects: bpy.data.objects.remove(bpy.data.objects['Light'])",
    ],
)
def test_query_at_another_frame_reverts_frame_handler_edits(headless_client, tool, arguments, statement):
    headless_client.run_script(
        f"def on_frame(scene, *_):\n {BIND_CUBE} {statement}\nbpy.app.handlers.frame_change_pre.append(on_frame)"
    )
    headless_client.call_tool(tool, **arguments)
    assert headless_client.get_object_names() == ["Camera", "Cube", "Light"]
    assert headless_client.eval_script("[(mesh.name, len(mesh.vertices)) for mesh in bpy.data.meshes]") == [["Cube", 8]]


def test_changes_field_includes_every_edit_of_a_script(headless_client):
    changes = headless_client.run_script("""
bpy.data.materials['Material'].node_tree.nodes['Principled BSDF'].inputs['Roughness'].default_value = 0.9
bpy.context.scene.world.node_tree.nodes['Background'].inputs[1].default_value = 3
bpy.data.objects['Cube'].visible_glossy = False
bpy.data.objects['Light'].name = 'Key'
bpy.context.scene.collection.objects.link(bpy.data.objects.new('Mark', None))""")["changes"]
    assert changes["added"] == ["Mark"]
    assert changes["renamed"] == {"Light": "Key"}
    assert changes["changed"] == ["Cube"]
    assert changes["data"]["materials"] == changes["data"]["worlds"] == {"changed": 1}


@pytest.mark.parametrize(
    ("code", "expected_changes"),
    [
        ("bpy.ops.mesh.primitive_cone_add()", {"added": ["Cone"], "data": {"meshes": {"added": 1}}}),
        ("bpy.data.objects.remove(bpy.data.objects['Light'])", {"removed": ["Light"]}),
        ("cube.location.x = 1", {"changed": ["Cube"]}),
        ("cube['note'] = 1", {"changed": ["Cube"]}),
        ("cube.name = 'Box'", {"renamed": {"Cube": "Box"}}),
        ("cube.hide_set(True)", {"changed": ["Cube"]}),
        ("cube.hide_render = True", {"changed": ["Cube"]}),
        ("cube.modifiers.new('M', 'BEVEL')", {"changed": ["Cube"]}),
        ("bpy.context.scene.render.fps = 30", {"data": {"scenes": {"changed": 1}}}),
        ("bpy.data.objects.new('Spare', None)", {"added": ["Spare"]}),
        ("cube.data.vertices[0].co.x = 3", {"changed": ["Cube"], "data": {"meshes": {"changed": 1}}}),
        ("bpy.data.materials.new('New')", {"data": {"materials": {"added": 1}}}),
        (
            "bpy.context.scene.collection.children.link(bpy.data.collections.new('New'))",
            {"data": {"collections": {"added": 1}}},
        ),
    ],
)
def test_changes_field_describes_a_single_edit(client, code, expected_changes):
    assert client.run_script(BIND_CUBE + code)["changes"] == expected_changes


def test_changes_to_a_hidden_object_are_detected(client):
    client.run_script("bpy.data.objects['Cube'].hide_viewport = True")
    assert client.run_script("bpy.data.objects['Cube'].name = 'Box'")["changes"] == {"renamed": {"Cube": "Box"}}
    assert client.run_script("bpy.data.objects['Box'].scale.x = 2")["changes"] == {"changed": ["Box"]}


def test_bmesh_measurement_adds_no_undo_step(headless_client):
    headless_client.run_script(MOVE_LIGHT)
    headless_client.call_tool("save", path="~/a.blend")
    headless_client.run_script(MEASURE_VOLUME)
    assert not headless_client.call_tool("state")["unsaved"]
    headless_client.call_tool("undo")
    assert headless_client.eval_script(LIGHT_X) != 1


ADD_DEPENDENT_OBJECTS = """
def add_cube(name):
    bpy.ops.mesh.primitive_cube_add(location=(1, 1, 1))
    bpy.context.object.name = name
    return bpy.context.object
def animate(owner, path, value):
    owner.keyframe_insert(path, frame=1)
    setattr(owner, path, value)
    owner.keyframe_insert(path, frame=50)
animate(add_cube('Animated'), 'location', (9, 0, 0))
bpy.context.object.modifiers.new('Bevel', 'BEVEL')
add_cube('Child').parent = bpy.data.objects['Animated']
add_cube('Tracker').constraints.new('TRACK_TO').target = bpy.data.objects['Animated']
add_cube('Driven').driver_add('location', 2).driver.expression = 'frame / 10'
add_cube('Wave').modifiers.new('Wave', 'WAVE')
add_cube('Cut').modifiers.new('Cut', 'BOOLEAN').object = bpy.data.objects['Cube']
add_cube('Morph').shape_key_add()
animate(bpy.context.object.shape_key_add(), 'value', 0.5)
tree = bpy.data.node_groups.new('Nodes', 'GeometryNodeTree')
tree.interface.new_socket('Geometry', in_out='OUTPUT', socket_type='NodeSocketGeometry')
box = tree.nodes.new('GeometryNodeMeshCube')
tree.links.new(tree.nodes.new('GeometryNodeInputSceneTime').outputs[0], box.inputs[0])
tree.links.new(box.outputs[0], tree.nodes.new('NodeGroupOutput').inputs[0])
add_cube('Procedural').modifiers.new('Nodes', 'NODES').node_group = tree
bpy.ops.object.armature_add()
animate(bpy.context.object.pose.bones[0], 'location', (1, 0, 0))
add_cube('Skin').modifiers.new('Rig', 'ARMATURE').object = bpy.data.objects['Armature']
bpy.ops.object.text_add()
bpy.ops.object.metaball_add()
bpy.ops.object.camera_add()
animate(bpy.data.lights['Light'], 'energy', 5)
bpy.context.scene.frame_set(1)
"""
# Scripts that run in this order, and the objects that each one changes.
EXPECTED_CHANGED_OBJECTS = {
    "scene.render.resolution_x = 502": [],
    "scene.render.pixel_aspect_x = 2": [],
    "scene.render.fps = 30": [],
    "scene.render.engine = 'CYCLES'": [],
    "scene.render.film_transparent = True": [],
    "scene.unit_settings.scale_length = 0.01": [],
    "scene.view_settings.exposure = 1": [],
    "scene.frame_end = 90": [],
    "scene.camera = objects['Camera.001']": [],
    "scene.world.color = 1, 0, 0": [],
    "scene.frame_set(5)": [],
    "scene.frame_current = 9": [],
    "bpy.ops.mesh.primitive_cone_add()": [],
    "scene.collection.objects.link(bpy.data.objects.new('Mark', None))": [],
    "scene.collection.children.link(bpy.data.collections.new('Set'))": [],
    "objects['Cone'].hide_set(True)": ["Cone"],
    "objects['Mark'].hide_viewport = True": ["Mark"],
    "objects['Text'].hide_render = True": ["Text"],
    "objects.remove(objects['Mark'])": [],
    "bpy.ops.object.select_all(action='SELECT')": [],
    "objects['Camera'].data.lens = 20; scene.render.resolution_x = 400": ["Camera"],
    "objects['Camera'].location.x = 20; scene.render.resolution_x = 300": ["Camera"],
    "objects['Animated'].modifiers[0].width = 0.3; scene.frame_set(12)": ["Animated"],
    "objects['Animated'].scale.x = 2; scene.frame_current = 14": ["Animated"],
    "scene.frame_set(16); objects['Wave'].modifiers[0].height = 2": ["Wave"],
    "objects['Skin'].data.vertices[0].co.x = 2; scene.frame_set(18)": ["Skin"],
    "objects['Skin'].data.transform(Matrix.Scale(2, 4)); objects['Skin'].data.update(); scene.frame_current = 19": [
        "Skin"
    ],
    "tree = bpy.data.node_groups['Nodes']; tree.nodes['Cube'].inputs[1].default_value = 3; scene.frame_set(20)": [
        "Procedural"
    ],
    "action = objects['Animated'].animation_data.action; bag = action.layers[0].strips[0].channelbags[0]\n"
    "bag.fcurves[0].keyframe_points[0].co.y = 4; scene.frame_set(21)": ["Animated"],
    "objects['Text'].keyframe_insert('scale'); scene.frame_set(2)": ["Text"],
    "bpy.ops.mesh.primitive_torus_add(); scene.frame_set(3)": [],
    "objects.remove(objects['Cone']); objects['Wave'].location.x = 4; scene.frame_set(22)": ["Wave"],
}


def test_changed_lists_only_the_edited_objects(client):
    client.run_script(ADD_DEPENDENT_OBJECTS)
    actual = {}
    for code in EXPECTED_CHANGED_OBJECTS:
        response = client.run_script(f"scene = bpy.context.scene; objects = bpy.data.objects\n{code}")
        actual[code] = response.get("changes", {}).get("changed", [])
    assert {code: names for code, names in actual.items() if names != EXPECTED_CHANGED_OBJECTS[code]} == {}
    assert client.call_tool("undo")["changes"]["changed"] == ["Wave"]
    code = "bpy.data.materials['Material'].node_tree.nodes['Principled BSDF'].inputs['Roughness'].default_value = 1"
    changes = client.run_script(f"{code}; bpy.context.scene.frame_set(30)")["changes"]
    assert changes == {"data": {"materials": {"changed": 1}}}


def test_object_driven_by_an_edited_scene_property_is_changed(headless_client):
    headless_client.run_script("""
        bpy.context.scene['width'] = 0.1
        driver = bpy.data.objects['Cube'].modifiers.new('Bevel', 'BEVEL').driver_add('width').driver
        driver.type = 'SUM'
        target = driver.variables.new().targets[0]
        target.id_type = 'SCENE'; target.id = bpy.context.scene; target.data_path = '["width"]'""")
    response = headless_client.run_script("bpy.context.scene['width'] = 0.3; bpy.context.scene.update_tag()")
    assert response["changes"]["changed"] == ["Cube"]


def test_scene_property_is_a_change_only_once_it_is_set(headless_client):
    code = "bpy.types.Scene.variant = bpy.props.IntProperty(); bpy.data.objects['Cube'].location.x = 1; 1 / 0"
    assert "Rolled back: the scene is as it was" in headless_client.expect_script_error(code)
    for code in ("bpy.context.scene.variant = 2", "bpy.context.scene.cycles.samples = 3"):
        assert headless_client.run_script(code)["changes"] == {"data": {"scenes": {"changed": 1}}}
