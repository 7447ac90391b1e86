"""blender_exec: warnings for mistakes that raise no exception."""

import pytest
from support.scripts import BIND_CUBE

ADD_MATERIAL = f"""{BIND_CUBE}
material = cube.data.materials[0] = bpy.data.materials.new('Red')
material.use_nodes = True
nodes = material.node_tree.nodes
"""
# A script with one mistake, and the phrases that its warning must contain.
MISTAKES = {
    "unlinked_object": ("bpy.data.objects.new('Orphan', bpy.data.meshes['Cube'])", ["'Orphan'", "objects.link"]),
    "unlinked_collection": ("bpy.data.collections.new('Orphan')", ["'Orphan'", "children.link"]),
    "viewport_color": (ADD_MATERIAL + "material.diffuse_color = 1, 0, 0, 1", ["'Red'", "Base Color"]),
    "inactive_output": (
        ADD_MATERIAL
        + "shader = nodes.new('ShaderNodeBsdfPrincipled'); output = nodes.new('ShaderNodeOutputMaterial')\n"
        "material.node_tree.links.new(shader.outputs[0], output.inputs[0])",
        ["'Red'", "active output"],
    ),
    "zero_emission_strength": (
        ADD_MATERIAL + "nodes['Principled BSDF'].inputs['Emission Color'].default_value = 1, 0, 0, 1",
        ["'Red'", "Emission Strength"],
    ),
    "srgb_data_map": (
        ADD_MATERIAL + "texture = nodes.new('ShaderNodeTexImage'); texture.image = bpy.data.images.new('Bumps', 1, 1)\n"
        "material.node_tree.links.new(texture.outputs[0], nodes['Principled BSDF'].inputs['Roughness'])",
        ["'Bumps'", "Non-Color"],
    ),
    "unused_slot": (BIND_CUBE + "cube.data.materials.append(bpy.data.materials.new('Red'))", ["slot of 'Red'"]),
    "rotation_in_degrees": (BIND_CUBE + "cube.rotation_euler = 0, 0, 90", ["'Cube'", "math.radians(90)"]),
    "operator_angle_in_degrees": ("bpy.ops.transform.rotate(value=45)", ["math.radians(45)", "transform.rotate"]),
    "property_in_degrees": (
        BIND_CUBE + "cube.modifiers.new('Bevel', 'BEVEL').angle_limit = 30",
        ["angle_limit", "math.radians(30)"],
    ),
    "name_collision": ("bpy.ops.mesh.primitive_cone_add()\nbpy.context.object.name = 'Light'", ["'Light.001'"]),
    "modifier_without_target": (BIND_CUBE + "cube.modifiers.new('Cut', 'BOOLEAN')", ["'Cut'", "`object`"]),
    "constraint_without_target": (BIND_CUBE + "cube.constraints.new('TRACK_TO')", ["'Track To'", "`target`"]),
    "no_selected_object": (
        "bpy.ops.object.select_all(action='DESELECT')\nbpy.ops.object.delete()\nNone",
        ["object.delete", "no object is selected"],
    ),
    "no_selected_vertex": (
        "bpy.ops.object.mode_set(mode='EDIT'); bpy.ops.mesh.select_all(action='DESELECT'); bpy.ops.mesh.subdivide()",
        ["mesh.subdivide", "no vertex is selected"],
    ),
}


@pytest.mark.parametrize("code, expected_phrases", MISTAKES.values(), ids=MISTAKES)
def test_mistake_produces_a_warning(headless_client, code, expected_phrases):
    warnings = headless_client.get_script_warnings(code)
    assert all(phrase in warnings for phrase in expected_phrases), warnings


def test_primitive_added_in_inherited_edit_mode_produces_a_warning(headless_client):
    headless_client.run_script("bpy.ops.object.mode_set(mode='EDIT')")
    code = "bpy.ops.mesh.primitive_cone_add()\nbpy.context.object.name = 'Hat'"
    assert "'Cube' was in Edit Mode" in headless_client.get_script_warnings(code)


def test_correct_script_produces_no_warning(headless_client):
    response = headless_client.run_script(f"""{ADD_MATERIAL}
nodes['Principled BSDF'].inputs['Base Color'].default_value = material.diffuse_color = 1, 0, 0, 1
cube.rotation_euler.z = math.radians(720)
for index in range(3): bpy.ops.mesh.primitive_cone_add(location=(3 * index, 4, 0))""")
    assert not response.get("warnings") and not response.get("stderr")


ADD_PLATE = """
bpy.data.batch_remove(bpy.data.objects)
bpy.ops.mesh.primitive_cube_add()
plate = bpy.context.object
def add_boolean(name, location, size=1, operation='DIFFERENCE', is_linked=True):
    cutter = bpy.data.objects.new(name + 'Cutter', plate.data.copy())
    cutter.location = location
    cutter.scale = [size / 2] * 3
    if is_linked:
        bpy.context.scene.collection.objects.link(cutter)
    modifier = plate.modifiers.new(name, 'BOOLEAN')
    modifier.object = cutter
    modifier.operation = operation
"""
APPLY_BY_OPERATOR = "\nfor name in plate.modifiers.keys(): bpy.ops.object.modifier_apply(modifier=name)"
APPLY_BY_EVALUATION = """
plate.data = bpy.data.meshes.new_from_object(plate.evaluated_get(bpy.context.evaluated_depsgraph_get()))
plate.modifiers.clear()"""
# The plate spans -1 to 1. Exactly the modifiers named Miss leave it unchanged.
BOOLEAN_SCRIPTS = [
    "add_boolean('Hit', (1, 0, 0))",
    "add_boolean('Hit', (1, 0, 0), size=0.001)",
    "add_boolean('Hit', (0, 0, 0))",
    "add_boolean('Hit', (1, 0, 0), is_linked=False)",
    "add_boolean('Hit', (1, 0, 0), is_linked=False)" + APPLY_BY_OPERATOR,
    "add_boolean('Hit', (1, 0, 0), is_linked=False)" + APPLY_BY_EVALUATION,
    "add_boolean('Hit', (5, 0, 0), operation='UNION')",
    "add_boolean('Hit', (1, 0, 0)); add_boolean('Hit2', (-1, 0, 0)); plate.modifiers.new('Bevel', 'BEVEL')",
    "modifier = plate.modifiers.new('Self', 'BOOLEAN'); modifier.operation = 'UNION'; modifier.operand_type = 'COLLECTION'",
    "add_boolean('Miss', (5, 0, 0))",
    "add_boolean('Miss', (1.5, 0, 0))",
    "add_boolean('Miss', (0, 0, 0), operation='UNION')",
    "add_boolean('Miss', (0, 0, 0), size=4, operation='INTERSECT')",
    "add_boolean('Miss', (5, 0, 0)); plate.hide_viewport = True",
    "add_boolean('Hit', (1, 0, 0)); add_boolean('Miss', (5, 0, 0)); add_boolean('Hit2', (-1, 0, 0))",
    "plate.modifiers.new('Smooth', 'SUBSURF'); add_boolean('Miss', (1, 1, 1), size=0.2)",
    "add_boolean('Hit', (1, 0, 0)); add_boolean('Miss', (5, 0, 0))" + APPLY_BY_OPERATOR,
    "add_boolean('Miss', (5, 0, 0))" + APPLY_BY_EVALUATION,
]


def test_only_a_boolean_without_effect_produces_a_warning(client):
    for code in BOOLEAN_SCRIPTS:
        response = client.run_script(ADD_PLATE + code)
        subjects = [warning.partition(" (")[0] for warning in response.get("warnings", ())]
        assert subjects == (["The boolean 'Miss'"] if "Miss" in code else []), code
        assert client.eval_script("[len(bpy.data.scenes), len(bpy.data.objects)]") == [1, 1 + code.count("add_boolean")]
    client.call_tool("undo")
    assert client.get_object_names() == ["Cube", "HitCutter", "MissCutter"]


EXPORT_CALLS = {
    "binary.stl": "wm.stl_export(export_selected_objects=True",
    "text.stl": "wm.stl_export(export_selected_objects=True, ascii_format=True",
    "part.obj": "wm.obj_export(export_selected_objects=True",
    "part.ply": "wm.ply_export(export_selected_objects=True",
    "part.glb": "export_scene.gltf(use_selection=True",
    "part.gltf": "export_scene.gltf(use_selection=True, export_format='GLTF_SEPARATE'",
    "part.fbx": "export_scene.fbx(use_selection=True",
    "part.usdc": "wm.usd_export(selected_objects_only=True",
    "part.usdz": "wm.usd_export(selected_objects_only=True",
    "part.abc": "wm.alembic_export(selected=True, end=1",
}


def test_export_without_geometry_produces_a_warning(headless_client, tmp_path):
    for selected_name in ("", "Cube", "Light", "Hollow"):
        headless_client.run_script(f"""
            if {selected_name == "Hollow"}:
                bpy.context.scene.collection.objects.link(bpy.data.objects.new('Hollow', bpy.data.meshes.new('Hollow')))
            for obj in bpy.data.objects: obj.select_set(obj.name == {selected_name!r})""")
        for filename, call in EXPORT_CALLS.items():
            if (selected_name, filename) == ("Hollow", "part.abc"):
                continue  # only the schemas of an Alembic file are read
            warnings = headless_client.get_script_warnings(f"bpy.ops.{call}, filepath={str(tmp_path / filename)!r})")
            assert (filename in warnings) == (selected_name != "Cube"), (selected_name, filename, warnings)
