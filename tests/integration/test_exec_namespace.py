"""blender_exec: the script namespace and its persistence between calls."""

import pytest
from support.scripts import BIND_CUBE


def test_wrapped_functions_read_current_globals(headless_client):
    headless_client.run_script("""
        import functools
        SCALE = 1
        class Part:
            @staticmethod
            def get_size(): return SCALE
            @property
            def size(self): return SCALE
        def log_call(function): return functools.wraps(function)(lambda: function())
        @log_call
        def get_scale(): return SCALE
        table = {'scale': functools.partial(lambda factor: factor * SCALE, 1)}
        part = Part()""")
    assert (
        headless_client.eval_script("SCALE = 2\n[Part.get_size(), part.size, get_scale(), table['scale']()]") == [2] * 4
    )


def test_timer_and_handler_keep_their_identity_and_their_globals(headless_client):
    headless_client.run_script(f"""{BIND_CUBE}
def on_frame(scene, *_): cube.location.x = scene.frame_current
def on_timer(): return 1.0
bpy.app.handlers.frame_change_post.append(on_frame); bpy.app.timers.register(on_timer)""")
    assert headless_client.eval_script("bpy.context.scene.frame_set(7); bpy.data.objects['Cube'].location.x") == 7
    code = "bpy.app.timers.unregister(on_timer); bpy.app.handlers.frame_change_post.remove(on_frame); 'removed'"
    assert headless_client.eval_script(code) == "removed"


def test_handler_references_are_valid_after_a_rollback(headless_client):
    headless_client.run_script("""
        material = bpy.data.materials['Material']; material.use_nodes = True
        roughness = material.node_tree.nodes['Principled BSDF'].inputs['Roughness']
        position = bpy.data.objects['Cube'].location
        def on_frame(scene, *_): roughness.default_value = position.x = scene.frame_current / 8
        bpy.app.handlers.frame_change_post.append(on_frame)""")
    headless_client.expect_script_error(
        BIND_CUBE + "cube.scale.x = 2; cube.active_material.node_tree.nodes.new('ShaderNodeMath'); 1 / 0"
    )
    probe = (
        "[cube.location.x, cube.active_material.node_tree.nodes['Principled BSDF'].inputs['Roughness'].default_value]"
    )
    assert headless_client.eval_script(f"{BIND_CUBE}bpy.context.scene.frame_set(2); {probe}") == [0.25, 0.25]


def test_function_globals_persist_unless_transient(headless_client):
    headless_client.run_script("""
        import itertools, logging
        from bpy import context, data
        logging.basicConfig(); logger = logging.getLogger('parts'); counter = itertools.count(1); dir = 'output'
        def describe(): return [context.scene.name, len(data.objects), logger.name, next(counter), dir]""")
    assert headless_client.eval_script("describe()") == ["Scene", 3, "parts", 1, "output"]
    assert headless_client.eval_script("callable(dir)") is True


@pytest.mark.version_independent
def test_earlier_variable_does_not_shadow_a_builtin(headless_client):
    headless_client.run_script("def get_largest(values): return max(values)")
    headless_client.run_script("max = 3\nfor type in ('POINT', 'SUN'): pass")
    assert headless_client.eval_script("[type(1).__name__, get_largest([1, 2])]") == ["int", 2]


@pytest.mark.parametrize("value", ["{'a': [vertex]}", "lambda default=vertex: default", "vertex.co", "Holder(vertex)"])
def test_nested_reference_to_blender_data_is_removed(headless_client, value):
    holder = "class Holder:\n def __init__(self, item): self.item = item\n"
    headless_client.run_script(f"{holder}vertex = bpy.data.meshes[0].vertices[0]\nkept = {value}")
    assert "NameError: name 'stored'" in headless_client.expect_script_error("stored")


def test_stored_operator_is_guarded_in_a_later_script(headless_client):
    headless_client.run_script("quit_blender = bpy.ops.wm.quit_blender")
    assert "is refused" in headless_client.expect_script_error("quit_blender()")


def test_definitions_survive_a_failed_script_and_element_references_are_removed(headless_client):
    headless_client.run_script(
        "HEIGHT = 2.6\ndef double(x): return 2 * x\ncorner = bpy.data.meshes['Cube'].vertices[0]"
    )
    headless_client.expect_script_error("def double(x): return 0\n1/0")
    assert headless_client.eval_script("double(HEIGHT)") == 5.2
    assert "NameError" in headless_client.expect_script_error("corner.co")


def test_persisted_function_reads_current_args_and_rolled_back_globals(headless_client):
    headless_client.run_script("""
        SIZES, UP = [1], Vector((0, 0, 1))
        def get_total(): return sum(SIZES) * args['n']
        class Stack:
            def get_height(self): return (UP * get_total()).z
        locations = [bpy.data.objects['Cube'].location]
    """)
    headless_client.expect_script_error("SIZES.append(100); 1 / 0")
    assert headless_client.eval_script("SIZES.append(2); Stack().get_height()", args={"n": 2}) == 6
    assert "NameError" in headless_client.expect_script_error("locations")


def test_module_in_script_directory_is_reloaded_at_each_call(headless_client, tmp_path):
    (tmp_path / "main.py").write_text("import parts\nparts.set_height(bpy.data.objects['Cube'])")
    for height in (3, 4):
        (tmp_path / "parts.py").write_text(
            f"def set_height(obj):\n    obj.location.z = {height}\n    return obj.matrix_world[2][3]"
        )
        result = headless_client.call_tool("exec", path=str(tmp_path / "main.py"))
        assert (result["result"], result["changes"]) == (height, {"changed": ["Cube"]})


def test_namespace_has_predefined_names_and_per_call_args(client):
    text = "'\"\n\0é"
    code = (
        "count = 1; [__name__, args['text'], Vector((3, 4)).length, math.pi > 3, bmesh.__name__, Euler(), Matrix()[0]]"
    )
    expected = ["__main__", text, 5, True, "bmesh", [0, 0, 0], [1, 0, 0, 0]]
    assert client.eval_script(code, args={"text": text}) == expected
    assert client.eval_script("[count, args]") == [1, {}]
