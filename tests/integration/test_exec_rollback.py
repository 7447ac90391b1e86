"""blender_exec: rollback of failed scripts."""

import pytest
from support.constants import ROLLBACK_MESSAGE
from support.edit_cases import EDIT_BINDINGS, EDIT_CASES, EDIT_SETUP
from support.helpers import get_cube_x, get_object_state, link_cube_from_library
from support.scenes import BOX_SCENE_PRELUDE
from support.scripts import BIND_CUBE, LIGHT_ENERGY, build_move_script

DEFAULT_OBJECT_NAMES = ["Camera", "Cube", "Light"]
ENTER_EDIT_MODE = "bpy.ops.object.mode_set(mode='EDIT')\n"
REBUILD_MODULE_SOURCE = "import bpy\nbpy.data.batch_remove(list(bpy.data.objects))\n"
FIRST_PIXEL = "bpy.data.images['Paint'].pixels[0]"
PAINT_IMAGE = "image = bpy.data.images.new('Paint', 4, 4); image.use_fake_user = True; image.pixels[0] = 1\n"
BRUSH = "bpy.data.brushes['Custom']"
CREATE_BRUSH = f"bpy.data.brushes.new('Custom', mode='SCULPT').strength = 0.25; {BRUSH}.curve_size.curves[0].points[0].location.y = 0.5"
REGISTER_OPERATOR = """
class OBJECT_OT_addon_edit(bpy.types.Operator):
    bl_idname, bl_label, bl_options = 'object.addon_edit', 'Edit', {{'REGISTER', 'UNDO'}}
    def execute(self, context):
        {}
        return {{'FINISHED'}}
bpy.utils.register_class(OBJECT_OT_addon_edit)
"""
ADDON_EDIT = "bpy.ops.object.addon_edit()"
# name: (setup, script, probe expression)
WRITE_CASES = {
    "imported_module": (
        "",
        "import sys; sys.path.append('.'); sys.modules.pop('rebuild', 0)\nimport rebuild",
        "bpy.data.objects.keys()",
    ),
    "eval": ("", """eval("bpy.data.meshes['Cube'].clear_geometry()")""", "len(bpy.data.meshes['Cube'].vertices)"),
    "exporter_add": (
        "layer = bpy.context.view_layer; layer.active_layer_collection = layer.layer_collection.children[0]",
        "bpy.ops.collection.exporter_add(name='IO_FH_gltf2')",
        "len(bpy.data.collections[0].exporters)",
    ),
    "bmesh_utils": (
        ENTER_EDIT_MODE,
        "mesh = bpy.data.meshes['Cube']; edge = (edit_mesh := bmesh.from_edit_mesh(mesh)).edges[:][0]\n"
        "bmesh.utils.edge_split(edge, edge.verts[0], 0.5)",
        "len(bmesh.from_edit_mesh(bpy.data.meshes['Cube']).verts)",
    ),
    "fortieth_datablock": (
        "for index in range(40): bpy.data.meshes.new(f'S{index:02}').from_pydata([(0, 0, 0)], [], [])",
        "for mesh in bpy.data.meshes[1:]: mesh.vertices.foreach_set('co', [0, 0, float(mesh.name == 'S39')])",
        "bpy.data.meshes['S39'].vertices[0].co.z",
    ),
    "long_custom_property": (
        BIND_CUBE + "cube['table'] = [0.0] * 30000",
        BIND_CUBE + "cube['table'][-1] = 1.0",
        "bpy.data.objects['Cube']['table'][-1]",
    ),
    "removed_brush": (
        CREATE_BRUSH,
        f"bpy.data.brushes.remove({BRUSH})",
        "[brush.strength for brush in bpy.data.brushes]",
    ),
    "renamed_brush": (CREATE_BRUSH, f"{BRUSH}.name = 'Other'", "bpy.data.brushes.keys()"),
    "added_brush": ("", CREATE_BRUSH, "bpy.data.brushes.keys()"),
    "brush_curve": (
        CREATE_BRUSH,
        f"{BRUSH}.curve_size.curves[0].points[0].location.y = 0.1",
        f"{BRUSH}.curve_size.curves[0].points[0].location.y",
    ),
    "palette_color": (
        "bpy.data.palettes.new('Tones').colors.new().color = 1, 0, 0",
        "bpy.data.palettes['Tones'].colors.clear()",
        "[entry.color for entry in bpy.data.palettes['Tones'].colors]",
    ),
    "pixels_by_addon_operator": (PAINT_IMAGE + REGISTER_OPERATOR.format(f"{FIRST_PIXEL} = 0"), ADDON_EDIT, FIRST_PIXEL),
    "tool_setting_by_addon_operator": (
        REGISTER_OPERATOR.format("context.tool_settings.use_snap = True"),
        ADDON_EDIT,
        "bpy.context.tool_settings.use_snap",
    ),
    "pixels_by_update_callback": (
        PAINT_IMAGE
        + f"def clear_pixel(scene, context): {FIRST_PIXEL} = 0\nbpy.types.Scene.clear_trigger = bpy.props.BoolProperty(update=clear_pixel)",
        "bpy.context.scene.clear_trigger = True",
        FIRST_PIXEL,
    ),
    "image_resized": (
        PAINT_IMAGE,
        "bpy.data.images['Paint'].generated_width = 2",
        f"[{FIRST_PIXEL}, *bpy.data.images['Paint'].size]",
    ),
    "cursor_of_another_scene": (
        "bpy.data.scenes.new('Other')",
        "bpy.data.scenes['Other'].cursor.location.x = 3",
        "bpy.data.scenes['Other'].cursor.location.x",
    ),
    "unregistered_timer": (
        "def on_timer(): return 100\nbpy.app.timers.register(on_timer)",
        "bpy.app.timers.unregister(on_timer)",
        "bpy.app.timers.is_registered(on_timer)",
    ),
    "driver_namespace": ("", "bpy.app.driver_namespace['size'] = 2", "'size' in bpy.app.driver_namespace"),
    "inherited_function": (f"def set_energy(): {LIGHT_ENERGY} = 5", "set_energy()", LIGHT_ENERGY),
    "inherited_instance": (
        f"class Lights:\n def get_energy(self): {LIGHT_ENERGY} = 5\nlights = Lights()",
        "lights.get_energy()",
        LIGHT_ENERGY,
    ),
    "renamed_scene": (
        "",
        "scene = bpy.context.scene; scene.name = 'Shot'; scene.cursor.location.x = 3; bpy.data.scenes.new('B')",
        "[bpy.context.scene.cursor.location.x, bpy.data.scenes.keys()]",
    ),
    "edit_mode_selection": (
        ENTER_EDIT_MODE,
        "for face in bmesh.from_edit_mesh(bpy.context.object.data).faces: face.select_set(False)",
        "sum(face.select for face in bmesh.from_edit_mesh(bpy.context.object.data).faces)",
    ),
    "autopack": ("", "bpy.data.use_autopack = True", "bpy.data.use_autopack"),
    "aliased_operator": ("", "operators = bpy.ops.object; operators.add()", "len(bpy.data.objects)"),
}


def get_cube_face_count(client):
    return get_object_state(client, "Cube")["evaluated"]["faces"]


def test_failed_script_is_rolled_back(client):
    client.run_script(build_move_script(1))
    text = client.expect_script_error(
        BIND_CUBE + "cube['note'] = 1; cube.location.x = 9; bpy.ops.mesh.primitive_cone_add(); 1 / 0"
    )
    assert ROLLBACK_MESSAGE in text
    assert (client.get_object_names(), get_cube_x(client)) == (DEFAULT_OBJECT_NAMES, 1)
    assert client.eval_script(BIND_CUBE + "['note' in cube, len(bpy.data.meshes)]") == [False, 1]
    assert client.call_tool("undo")["undone"] == ["Agent: Move to 1"]


def test_unprintable_exception_is_rolled_back(headless_client):
    text = headless_client.expect_script_error(
        build_move_script(1)
        + "\nclass UnprintableError(Exception):\n    def __str__(self): return 1 / 0\nraise UnprintableError"
    )
    assert "UnprintableError" in text and ROLLBACK_MESSAGE in text
    assert get_cube_x(headless_client) == 0


def test_keep_partial_commits_an_undo_step(client):
    text = client.expect_script_error("bpy.ops.mesh.primitive_cone_add(); 1 / 0", keep_partial=True)
    assert "Cone" in text.partition("Kept")[2]
    assert client.call_tool("undo")["changes"]["removed"] == ["Cone"]


def test_rollback_restores_object_and_edit_mode(client):
    client.expect_script_error(ENTER_EDIT_MODE + "bpy.ops.mesh.subdivide(); 1 / 0")
    assert (client.call_tool("state")["mode"], get_cube_face_count(client)) == ("OBJECT", 6)
    client.run_script(ENTER_EDIT_MODE + "bpy.ops.mesh.subdivide()")
    client.run_script(build_move_script(1))  # an Edit Mode undo step would not hold this
    for mode_change in ("", "bpy.ops.object.mode_set(mode='OBJECT'); bpy.ops.mesh.primitive_cone_add()"):
        text = client.expect_script_error(f"bpy.ops.mesh.subdivide()\n{build_move_script(2)}\n{mode_change}\n1 / 0")
        assert "Rolled back:" in text
        assert (client.call_tool("state")["mode"], get_cube_face_count(client)) == ("EDIT_MESH", 24)
        assert (get_cube_x(client), client.get_object_names()) == (1, DEFAULT_OBJECT_NAMES)


def test_scene_copy_is_used_when_global_undo_is_disabled(headless_client, tmp_path):
    headless_client.call_tool("save", path=str(tmp_path / "a.blend"))
    headless_client.run_script("bpy.context.preferences.edit.use_global_undo = False")
    headless_client.run_script(build_move_script(1))
    assert ROLLBACK_MESSAGE in headless_client.expect_script_error("bpy.ops.mesh.primitive_cone_add(); 1 / 0")
    state = headless_client.call_tool("state")
    assert (state["file"], state["unsaved"]) == (str(tmp_path / "a.blend"), True)
    assert headless_client.get_object_names() == DEFAULT_OBJECT_NAMES
    assert headless_client.call_tool("undo")["changes"] == {"changed": ["Cube"]} and get_cube_x(headless_client) == 0
    assert headless_client.call_tool("undo", redo=True) and get_cube_x(headless_client) == 1


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.blender5 if "brush" in name else ()) for name in WRITE_CASES]
)
def test_write_is_rolled_back_undone_and_redone(headless_client, tmp_path, name):
    (tmp_path / "rebuild.py").write_text(REBUILD_MODULE_SOURCE)
    setup, code, probe = WRITE_CASES[name]
    headless_client.run_script(setup or "pass")
    initial = headless_client.eval_script(probe)
    text = headless_client.expect_script_error(code + "\nraise ValueError('injected')")
    assert "ValueError: injected" in text and ROLLBACK_MESSAGE in text
    assert headless_client.eval_script(probe) == initial
    headless_client.run_script(code)
    edited = headless_client.eval_script(probe)
    assert edited != initial
    assert "warnings" not in headless_client.call_tool("undo")
    assert headless_client.eval_script(probe) == initial
    assert "warnings" not in headless_client.call_tool("undo", redo=True)
    assert headless_client.eval_script(probe) == edited


def test_start_checkpoint_precedes_write_by_imported_module(headless_client, tmp_path):
    (tmp_path / "rebuild.py").write_text(REBUILD_MODULE_SOURCE)
    headless_client.run_script(WRITE_CASES["imported_module"][1])
    assert headless_client.get_object_names() == []
    headless_client.call_tool("history", restore="start")
    assert headless_client.get_object_names() == DEFAULT_OBJECT_NAMES


def test_edit_to_unused_linked_data_is_rolled_back(headless_client):
    headless_client.run_script("""
        bpy.data.libraries.write('library.blend', {bpy.data.meshes['Cube']})
        with bpy.data.libraries.load('library.blend', link=True) as (_, linked): linked.meshes = ['Cube']
        linked.meshes[0].use_fake_user = True""")
    position = "bpy.data.meshes[1].vertices[0].co.x"
    assert ROLLBACK_MESSAGE in headless_client.expect_script_error(f"{position} = 9; 1 / 0")
    assert headless_client.eval_script(position) == 1


@pytest.mark.parametrize(("code", "probe"), EDIT_CASES.values(), ids=EDIT_CASES)
def test_edit_is_rolled_back_reported_and_undone(headless_client, code, probe):
    headless_client.run_script(EDIT_SETUP)
    initial = headless_client.eval_script(EDIT_BINDINGS + probe)
    assert ROLLBACK_MESSAGE in headless_client.expect_script_error(f"{EDIT_BINDINGS}{code}\n1 / 0")
    assert headless_client.eval_script(EDIT_BINDINGS + probe) == initial
    assert headless_client.run_script(EDIT_BINDINGS + code)["changes"]
    assert headless_client.eval_script(EDIT_BINDINGS + probe) != initial
    headless_client.call_tool("undo")
    assert headless_client.eval_script(EDIT_BINDINGS + probe) == initial


def test_added_keyframe_reports_object_and_action(headless_client):
    headless_client.run_script(EDIT_SETUP)
    changes = headless_client.run_script(BIND_CUBE + "cube.keyframe_insert('location', frame=9)")["changes"]
    assert changes == {"changed": ["Cube"], "data": {"actions": {"changed": 1}}}


def test_rollback_restores_brush_strength(headless_client):
    headless_client.run_script("bpy.data.brushes.new('Soft').strength = 0.25")
    assert ROLLBACK_MESSAGE in headless_client.expect_script_error("bpy.data.brushes['Soft'].strength = 0.75\n1 / 0")
    assert headless_client.eval_script("bpy.data.brushes['Soft'].strength") == 0.25


@pytest.mark.blender5
def test_strip_split_is_not_classified_as_string_method(headless_client):
    headless_client.run_script(
        "bpy.context.scene.sequence_editor_create().strips.new_effect('C', 'COLOR', 1, 1, length=50)"
    )
    text = headless_client.expect_script_error("bpy.context.scene.sequence_editor.strips[0].split(20, 'SOFT')\n1/0")
    assert "ZeroDivisionError" in text
    assert headless_client.eval_script("len(bpy.context.scene.sequence_editor.strips)") == 1


def test_rollback_restores_linked_data(headless_client):
    link_cube_from_library(headless_client)
    headless_client.expect_script_error(
        "mesh = bpy.context.scene.objects[0].data\nmesh.vertices[0].co.x = -9\nmesh.update()\n1/0"
    )
    assert headless_client.call_tool("bounds")["total"]["min"][0] == -1


def test_particle_cache_survives_bounds_and_rollback(headless_client):
    headless_client.run_script(
        BOX_SCENE_PRELUDE
        + """bpy.ops.mesh.primitive_ico_sphere_add(radius=0.1, location=(0, 0, 1))
particle = bpy.context.object
bpy.ops.mesh.primitive_plane_add()
bpy.context.object.modifiers.new('Particles', 'PARTICLE_SYSTEM')
settings = bpy.context.object.particle_systems[0].settings
settings.count, settings.frame_end, settings.render_type, settings.instance_object = 50, 5, 'OBJECT', particle"""
    )
    headless_client.run_script("for frame in range(1, 31): bpy.context.scene.frame_set(frame)")
    initial = headless_client.call_tool("bounds")["total"]["min"]
    headless_client.call_tool("bounds", frame=10)
    headless_client.expect_script_error("bpy.data.materials.new('Unused')\n1/0")
    assert initial[2] < -4 and headless_client.call_tool("bounds")["total"]["min"] == pytest.approx(initial)


@pytest.mark.parametrize(
    "code",
    [
        "for vertex in mesh.vertices: vertex.co.z += 2",
        "for vertex in mesh.vertices: translate(vertex.co)",
        "for vertex in mesh.vertices: vertex.co = cube.matrix_world @ vertex.co + Vector((0, 0, 2))",
    ],
)
def test_references_from_before_restore_point_remain_writable(headless_client, code):
    headless_client.run_script("def translate(point): point[2] += 2")
    headless_client.run_script("cube = bpy.data.objects['Cube']; mesh = cube.data\n" + code)
    assert headless_client.get_bounds() == [-1, -1, 1, 1, 1, 3]
    assert "warnings" not in headless_client.call_tool("undo") and headless_client.get_bounds() == [-1, -1, -1, 1, 1, 1]


@pytest.mark.parametrize(
    "code",
    [
        "objects.remove(objects['Camera']); scene.camera = objects.new('Camera', bpy.data.cameras[0])",
        "objects['Camera'].name = 'Renamed'; scene.render.fps = 30",
        "bpy.data.batch_remove(list(objects)); scene.collection.objects.link(objects.new('New', None))",
    ],
)
def test_rollback_restores_indirectly_changed_scene_camera(headless_client, code):
    assert ROLLBACK_MESSAGE in headless_client.expect_script_error(
        f"objects, scene = bpy.data.objects, bpy.context.scene\n{code}\n1 / 0"
    )
    assert headless_client.call_tool("state")["camera"] == "Camera"


@pytest.mark.parametrize("path", ["pixels", "dimensions", "settings.tag", "settings.preview", "settings.bl_rig"])
def test_addon_property_with_derived_property_name_is_tracked(headless_client, path):
    headless_client.run_script("""create_property = bpy.props.IntProperty
class Settings(bpy.types.PropertyGroup):
    __annotations__ = {'tag': create_property(), 'preview': create_property(), 'bl_rig': create_property()}
bpy.utils.register_class(Settings)
bpy.types.Scene.settings = bpy.props.PointerProperty(type=Settings)
bpy.types.Scene.pixels, bpy.types.Scene.dimensions = create_property(), create_property()""")
    expression = "bpy.context.scene." + path
    assert headless_client.run_script(expression + " = 3")["changes"] == {"data": {"scenes": {"changed": 1}}}
    assert ROLLBACK_MESSAGE in headless_client.expect_script_error(expression + " = 5; 1 / 0")
    assert headless_client.eval_script(expression) == 3
