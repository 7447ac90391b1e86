"""blender_exec: hints in error messages."""

import json

import pytest
from support.paths import DATA_DIRECTORY

API_MISTAKES = json.loads((DATA_DIRECTORY / "api_mistakes.json").read_text())
MAX_HINT_CHARS = 900
SCRIPT_PRELUDE = "cube = bpy.data.objects['Cube']; nodes = cube.active_material.node_tree.nodes\n"
EXPECTED_HINT_BY_SCRIPT = {
    "cube.locaton = 1, 2, 3": "'location'",
    "cube.vertices": ".data.vertices",
    "bpy.context.scene.resolution_x = 9": ".render.resolution_x",
    "bpy.data.objets": "'objects'",
    "bpy.data.objects['cube']": "'Cube'",
    "bpy.data.objects.get('Kube').location": "'Cube'",
    "cube.modifiers[0]": "0 items",
    "cube.modifiers.new('M', 'SUBSURFACE')": "'SUBSURF'",
    "cube.modifiers.new('M', 'BEVEL').segment = 2": "'segments'",
    "cube.modifiers.new(name='M', kind='BEVEL')": "new(name, type)",
    "cube.color = 1, 0, 0": "RGBA",
    "cube.type = 'EMPTY'": "read-only",
    "nodes.new('ShaderNodeTexNoise').outputs['Colour']": "'Color'",
    "nodes.new('ShaderNodeNoiseTexture')": "'ShaderNodeTexNoise'",
    "nodes.new('ShaderNodeBsdfPrincipal')": "'ShaderNodeBsdfPrincipled'",
    "nodes['Principled BSDF'].roughness = 1": "inputs['Roughness']",
    "nodes['Principled BSDF'].inputs['Transmission']": "Weight",
    "def paint(node):\n    node.inputs['BaseColor']\npaint(nodes['Principled BSDF'])": "'Base Color'",
    "bpy.ops.export_mesh.stl(filepath='a')": "wm.stl_export",
    "bpy.ops.import_mesh.ply(filepath='a')": "wm.ply_import",
    "bpy.ops.mesh.primitive_sphere_add()": "primitive_uv_sphere_add",
    "bpy.ops.mesh.primitive_cylinder_add(height=2)": "'depth'",
    "bpy.ops.object.origin_set(type='GEOMETRY')": "'ORIGIN_GEOMETRY'",
    "bmesh.ops.create_uvsphere(bmesh.new(), diameter=1)": "radius",
    "bmesh.ops.create_sphere": "'create_uvsphere'",
    "nodes.new('ShaderNodeCombineHSVA')": "'ShaderNodeCombineColor'",
    "cube.keyframe_insert('rotation')": "'rotation_euler'",
    "cube.data.faces": "polygons",
    "cube.matrix_world * Vector()": "@",
    "bpy.context.scene.objects.link(cube)": "scene.collection.objects.link",
    "bpy.data.lamps": "bpy.data.lights",
    "cube.cycles_visibility": "visible_camera",
    "Vector().lenght": "'length'",
    "bpy.context.view_layer.objects.active = None; bpy.ops.object.mode_set(mode='EDIT')": "objects.active = ",
}


def extract_hints(text):
    return "\n".join(line for line in text.splitlines() if line.startswith("Hint: "))


def get_script_hints(client, code):
    """Run `code`, which may succeed, and return the hint lines of the response."""
    _, text = client.wait_for_tool_result(client.start_tool_call("exec", code=code))
    return extract_hints(text)


@pytest.mark.blender5
def test_recorded_api_mistakes_get_a_hint_with_a_working_fix(client, tmp_path):
    client.run_script("import os; os.chdir(args['directory'])", args={"directory": str(tmp_path)})
    assert API_MISTAKES
    failures = {}
    for case in API_MISTAKES:
        is_error, text = client.wait_for_tool_result(client.start_tool_call("exec", code=case["code"]))
        hints = extract_hints(text)
        if case["name"] == "operator_needs_viewport":
            assert not is_error  # the context already has a 3D viewport
        elif case["fix_keyword"] not in hints or len(hints) > MAX_HINT_CHARS:
            failures[case["name"]] = text
        # The exception rolls the fix back. Its message is concatenated so that the quoted source line cannot match.
        assert "fix completed" in client.expect_script_error(
            case["fix_code"] + "\nraise ValueError('fix' + ' completed')"
        )
    assert not failures


def test_misspelled_and_outdated_names_get_a_hint(client):
    failures = {}
    for code, expected_hint in EXPECTED_HINT_BY_SCRIPT.items():
        text = client.expect_script_error(SCRIPT_PRELUDE + code)
        if expected_hint not in extract_hints(text):
            failures[code] = text
    assert not failures


def test_error_without_a_close_match_gets_no_suggestion(client):
    for code in ("1 / 0", "{}['Cube']", "bpy.context.scene.zzzqqq", "raise ValueError('custom')"):
        assert not extract_hints(client.expect_script_error(code))
    hints = extract_hints(client.expect_script_error("bpy.ops.wm.spaceship_import()"))
    assert hints == "Hint: No operator has a similar name. It may need an add-on."


def test_hints_do_not_execute_client_code(client):
    text = client.expect_script_error("""
        class Wrapper:
            @property
            def cube(self):
                print('getter' + ' called')
                return bpy.data.objects['Cube']
        Wrapper().cube.locaton
    """)
    assert text.count("getter called\n") == 1
    assert "'location'" in extract_hints(text)


@pytest.mark.blender5
def test_migration_hint_suppresses_only_inexact_runtime_hints(headless_client):
    (migration_hint,) = get_script_hints(headless_client, "bpy.data.objects['Cube'].select").splitlines()
    assert "select_set(True)" in migration_hint
    exact_hint, migration_hint = get_script_hints(headless_client, "bpy.context.scene.node_tree").splitlines()
    assert "'.world.node_tree'" in exact_hint
    assert "compositing_node_group" in migration_hint and "compositor_effects" in migration_hint


@pytest.mark.blender5
def test_hints_cover_90_percent_of_api_changes(headless_client):
    lines = (DATA_DIRECTORY / "api_changes.txt").read_text().splitlines()
    expected_hints = dict(line.split(" => ") for line in lines if not line.startswith("#"))
    assert expected_hints
    prelude = SCRIPT_PRELUDE + "scene, material = bpy.context.scene, cube.active_material\n"
    failures = {}
    for code, expected_hint in expected_hints.items():
        hints = get_script_hints(headless_client, prelude + code)
        if expected_hint not in hints:
            failures[code] = hints
    assert len(failures) <= len(expected_hints) / 10, failures


@pytest.mark.blender5
def test_hints_name_the_blender_5_replacement(headless_client):
    nodes = "bpy.data.materials['Material'].node_tree.nodes"
    expected_hints = {
        "bpy.ops.object.armature_human_metarig_add()": "rigify",
        "bpy.ops.object.gpencil_add()": "grease_pencil_add",
        "bpy.data.grease_pencils.new('G').layers.new('L').frames.new(1).strokes": "drawing",
        "bpy.ops.import_image.to_plane()": "import_as_mesh_planes",
        "bpy.context.scene.eevee.use_motion_blur = True": "render.use_motion_blur",
        f"{nodes}['Principled BSDF'].inputs['Sheen']": "'Sheen Weight'",
        f"shader = {nodes}.get('Prinzipled')\nshader.inputs[0]": "BSDF_PRINCIPLED",
    }
    for code, expected_hint in expected_hints.items():
        assert expected_hint in extract_hints(headless_client.expect_script_error(code)), code
