"""Static analysis of scripts, and the output buffer."""

import ast
import types

import pytest

pytestmark = pytest.mark.version_independent


@pytest.fixture
def compile_script(server_module):
    """Function that returns the Script for a source. It supplies imports that the server makes only in Blender."""
    server_module.ast = ast
    server_module.types = types
    return lambda source: server_module.Script(source, "<script>")


@pytest.mark.parametrize(
    "source, expected",
    [
        ("names = []\nfor obj in bpy.data.objects: names.append(obj.name)", "NONE"),
        ("position = bpy.context.object.location.copy(); position.x = 1", "NONE"),
        ("bpy.context.scene.frame_set(3)", "DETECTABLE"),
        ("bpy.ops.object.select_all()", "DETECTABLE"),
        ("bpy.context.object.select_set(True, view_layer=layer)", "UNKNOWN"),
        ("position = bpy.context.object.location; position.x = 1", "UNKNOWN"),
        ("items = []; items.append(bpy.context.object); items[0].name = 'New'", "UNKNOWN"),
        ("list(map(bpy.data.objects.remove, bpy.data.objects))", "UNKNOWN"),
        ("bmesh.ops.create_cube(bmesh.new())", "NONE"),
        ("bmesh.ops.bmesh_to_mesh(bmesh.new(), mesh=bpy.data.meshes[0])", "UNKNOWN"),
        ("import unknown_module", "UNKNOWN"),
    ],
)
def test_effect_classification(server_module, compile_script, source, expected):
    script = compile_script("import bpy, bmesh\n" + source)
    assert server_module.ScriptAnalysis(script, [], {}, script.symbols).effect.name == expected


def test_variable_is_overwritten_only_if_assigned_before_any_read(compile_script):
    script = compile_script("first = 1\nsecond = second + first\nif first: third = 1\ndef fourth(): pass")
    assert script.overwritten_variables == {"first", "fourth"}


def test_loops_have_their_lines_and_targets(compile_script):
    script = compile_script("for index, vertex in pairs:\n    position = vertex.co\n[edge for edge in edges]")
    loops = [(loop.lines, loop.target_names) for loop in script.loops]
    assert loops == [(range(1, 3), ["index", "vertex"]), (range(3, 4), ["edge"])]


def test_loop_local_variables_exclude_those_read_after_the_loop(compile_script):
    script = compile_script("for vertex in vertices:\n    last = vertex\n[vertex for vertex in last]")
    assert script.loop_local_variables == {"vertex": [range(1, 3)]}


def test_output_buffer_is_bounded_and_counts_dropped_bytes(server_module):
    server_module.MAX_MESSAGE_BYTES = 1000
    output_buffer = server_module.OutputBuffer("stdout")
    lines = [f"{index} é\n".encode() for index in range(5000)]
    for line in lines:
        output_buffer.write(line)
        assert len(output_buffer.data) <= 2000
    assert output_buffer.get_text().startswith("0 é\n") and output_buffer.get_text().endswith("4999 é\n")
    assert len(output_buffer.data) + output_buffer.dropped_bytes == sum(map(len, lines))
