"""blender_exec: results, output and script input, in a GUI Blender."""

import textwrap

import differential
import pytest
from support.scripts import BIND_CUBE

PYTHON_SCRIPTS = {
    "getattr_delegation": """
        class Config:
            def __init__(self): self.values = {'a': 1}
            def __getattr__(self, name): return self.values[name]
        result = Config().a""",
    "matrix_attribute_alias": """
        import types
        turtle = types.SimpleNamespace(); shared = mathutils.Matrix()
        turtle.matrix = shared; shared[0][3] = 5; result = turtle.matrix[0][3]""",
    "exec_locals": "scope = {}\nexec('value = 1', None, scope)\nresult = sorted(scope)",
    "bound_super_method": """
        class Scaled(dict):
            def __getitem__(self, key): return 2 * super().__getitem__(key)
            def get_unscaled(self): return list(map(super().__getitem__, self))
        result = Scaled(a=1).get_unscaled()""",
    "property_evaluated_once": """
        calls = []
        class Box:
            @property
            def dimensions(self): calls.append(1); return len
        Box().dimensions('ab'); result = len(calls)""",
    "caller_frame": """
        import collections, sys
        def get_caller(): return sys._getframe(1).f_code.co_name
        result = [get_caller(), collections.namedtuple('Point', 'x').__module__]""",
    "exception_groups_and_matching": """
        try: raise ExceptionGroup('all', [KeyError(1)])
        except* KeyError as group:
            match group.exceptions:
                case [KeyError(args=[result])]: pass""",
    "docstring": '"""Title."""\nresult = __doc__',
    "addon_property": """
        bpy.types.Object.mass = bpy.props.FloatProperty(default=2)
        cube = bpy.data.objects['Cube']; cube.mass *= 2; result = [cube.mass, cube.matrix_world[0][0]]
        del bpy.types.Object.mass""",
    "keyframes_with_dimension_reads": """
        cube = bpy.data.objects['Cube']; cube.modifiers.new('Bevel', 'BEVEL')
        for step in range(4):
            bpy.context.scene.frame_current = 1 + 10 * step
            cube.location.x = 2 * step
            cube.location.z = round(cube.dimensions.z) / 2
            cube.keyframe_insert('location')""",
    "vertex_loop_with_dimension_reads": """
        cube = bpy.data.objects['Cube']
        for vertex in cube.data.vertices: vertex.co.z *= cube.dimensions.z""",
    "error": "bpy.data.objects['Cube'].dimensions = 'large'",
}


@pytest.mark.parametrize("name", PYTHON_SCRIPTS)
def test_result_and_scene_equal_plain_exec(shared_gui_client, shared_gui_blender, name):
    comparison = differential.Comparison(shared_gui_blender, shared_gui_client)
    differences, plain_outcome, _ = comparison.find_differences(textwrap.dedent(PYTHON_SCRIPTS[name]))
    assert differences == []
    assert plain_outcome.error == ("ValueError" if name == "error" else None)


def test_differential_comparison_reports_a_current_transform_read(shared_gui_client, shared_gui_blender):
    code = BIND_CUBE + "cube.location.x = 5; cube.location.y = result = cube.matrix_world[0][3]"
    differences, _, _ = differential.Comparison(shared_gui_blender, shared_gui_client).find_differences(code)
    assert differences == ["outcome: 0.0 != 5.0", "scene: object Cube"]


def test_hooks_are_removed_after_a_script(shared_gui_client, shared_gui_blender):
    probe = "[name for struct_type in (bpy.types.ID, bpy.types.Object, bpy.types.Context) for name in vars(struct_type) if 'attr' in name]"
    expected = shared_gui_blender.eval_expression(probe)
    assert shared_gui_client.eval_script(f"{BIND_CUBE}cube.location.x = cube.dimensions.x; {probe}") != expected
    assert shared_gui_blender.eval_expression(probe) == expected


def test_export_is_not_reported_as_a_change(shared_gui_client, shared_gui_blender):
    """The STL exporter re-evaluates the whole scene, which Blender reports in the same way as an edit."""
    export = f"bpy.ops.wm.stl_export(filepath='{shared_gui_client.home_directory}/scene.stl')"
    response = shared_gui_client.run_script("bpy.data.objects['Light'].location.x += 1\n" + export)
    assert response["changes"] == {"changed": ["Light"]}
    shared_gui_blender.run_code(export)
    assert "meanwhile" not in shared_gui_client.call_tool("state")


def test_hints_do_not_depend_on_the_interface_language(gui_client, gui_blender):
    gui_blender.run_code(
        "view = bpy.context.preferences.view\nview.language, view.use_translate_reports = 'ja_JP', True"
    )
    assert "ShaderNodeTexNoise" in gui_client.expect_script_error(
        "bpy.data.materials['Material'].node_tree.nodes.new('ShaderNodeTexMusgrave')"
    )
