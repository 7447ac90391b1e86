"""blender_history: checkpoints, comparison and restore."""

import os
from contextlib import closing

import pytest
from support.edit_cases import EDIT_BINDINGS, EDIT_CASES, EDIT_SETUP
from support.scripts import ADD_OBJECT, LIGHT_ENERGY

# A .blend file does not store the buffer settings of an image. The active collection, like the selection, is not content.
UNCOMPARED_PROPERTIES = (".file_format", ".resolution", ".active_layer_collection")
COMPARED_EDITS = {
    name: code for name, (code, _) in EDIT_CASES.items() if not any(path in code for path in UNCOMPARED_PROPERTIES)
}
COMPARED_EDITS |= {
    "shape_key_point": "bpy.data.objects['Cube'].data.shape_keys.key_blocks[0].data[0].co.x += 1",
    "hide_set": "bpy.data.objects['Cube'].hide_set(True)",
    "repainted_pixel": "bpy.data.images['Photo'].pixels[0] = 1",
}
LINK_AND_OVERRIDE = """
cube = bpy.data.objects['Cube']; cube.vertex_groups.new().add([0], 1, 'REPLACE')
bpy.data.libraries.write(args['library'], {cube})
with bpy.data.libraries.load(args['library'], link=True, relative=True) as (_, linked): linked.objects = ['Cube']
override = linked.objects[0].override_create()
bpy.context.scene.collection.objects.link(override)
override.name = 'Override'
"""


def assert_compare_detects_edit(client, setup, code):
    client.run_script(setup)
    client.call_tool("history", mark="before")
    assert client.call_tool("history", compare="before") == {"changes": {}}
    client.run_script(code)
    assert client.call_tool("history", compare="before")["changes"]


def list_checkpoint_names(client):
    return {entry["name"] for entry in client.call_tool("history")["checkpoints"]}


@pytest.mark.parametrize("code", COMPARED_EDITS.values(), ids=COMPARED_EDITS)
def test_compare_detects_edit(headless_client, code):
    setup = EDIT_SETUP + "\nbpy.data.images['Photo'].pixels[0] = 0.5"
    assert_compare_detects_edit(headless_client, setup, EDIT_BINDINGS + code)


def test_compare_detects_weight_beyond_sampled_vertices(headless_client):
    setup = "bpy.ops.mesh.primitive_grid_add(x_subdivisions=160, y_subdivisions=160); bpy.context.object.vertex_groups.new()"
    code = "bpy.data.objects['Grid'].vertex_groups[0].add([25_000], 0.5, 'REPLACE')"
    assert_compare_detects_edit(headless_client, setup, code)


@pytest.mark.version_independent
def test_invalid_arguments_are_rejected(headless_client):
    assert "only one of" in headless_client.expect_tool_error("history", mark="a", restore="b")
    for name in ("start", "saved"):
        assert f"reserved name {name!r}" in headless_client.expect_tool_error("history", mark=name)
    for name in ("é" * 26, "a\nb"):
        assert f"at most 50 bytes, got {name!r}" in headless_client.expect_tool_error("history", mark=name)
    assert headless_client.call_tool("history") == {"checkpoints": []}


def test_second_restore_keeps_first_pre_restore_checkpoint(headless_client):
    headless_client.run_script(f"{LIGHT_ENERGY} = 3")
    headless_client.call_tool("history", mark="v1")
    headless_client.run_script(ADD_OBJECT)
    headless_client.call_tool("history", restore="start")
    headless_client.call_tool("history", restore="v1")
    headless_client.call_tool("history", restore="before restore 1")
    assert "UserWork" in headless_client.get_object_names()


@pytest.mark.version_independent
def test_restoring_an_earlier_start_does_not_evict_it(tmp_path, start_client, headless_options):
    with closing(start_client(*headless_options)) as first_client:
        first_client.call_tool("save", path="scene.blend")
        first_client.run_script(ADD_OBJECT)
        first_client.call_tool("save")
    client = start_client(*headless_options, "--open", "scene.blend")
    client.call_tool("history", mark="large")
    (large_path,) = (tmp_path / ".blender-mcp" / "history").glob("large.*")
    os.truncate(large_path, 2**31)
    assert client.call_tool("history", restore="start")["changes"]["removed"] == ["UserWork"]


@pytest.mark.version_independent
def test_checkpoint_names_differ_on_a_case_insensitive_disk(headless_client, tmp_path):
    for name in ("Draft", "draft", "Start"):
        headless_client.call_tool("history", mark=name)
    headless_client.run_script(ADD_OBJECT)
    assert len({path.name.lower() for path in (tmp_path / ".blender-mcp" / "history").iterdir()}) == 4
    assert {"Draft", "draft", "Start", "start"} <= list_checkpoint_names(headless_client)


@pytest.mark.version_independent
def test_checkpoint_file_with_unescaped_capitals_is_restored(headless_client, tmp_path):
    headless_client.call_tool("history", mark="draft")
    (path,) = (tmp_path / ".blender-mcp" / "history").iterdir()
    path.rename(path.with_name(path.name.replace("draft", "Draft")))
    headless_client.run_script(ADD_OBJECT)
    assert headless_client.call_tool("history", restore="Draft")["changes"]["removed"] == ["UserWork"]


def test_restore_keeps_relative_and_absolute_paths(headless_client, tmp_path):
    headless_client.call_tool("save", path="project/scene.blend")
    headless_client.run_script("""
        bpy.context.scene.sequence_editor_create().strips.new_image('Strip', '//frames/a.png', 1, 1)
        for path in ('//cache/a.mdd', '/shared/b.mdd'):
            bpy.data.objects['Cube'].modifiers.new('Cache', 'MESH_CACHE').filepath = path""")
    headless_client.call_tool("history", mark="paths")
    headless_client.call_tool("history", restore="paths")
    probe = "[bpy.context.scene.sequence_editor.strips[0].directory.rstrip('/'), *(modifier.filepath for modifier in bpy.data.objects['Cube'].modifiers)]"
    assert headless_client.eval_script(probe) == ["//frames", "//cache/a.mdd", "/shared/b.mdd"]
    assert os.listdir(tmp_path / "project") == ["scene.blend"]


def test_compare_lists_added_removed_and_changed_objects(headless_client):
    assert headless_client.call_tool("history", mark="plain") == {"marked": "plain"}
    headless_client.run_script(
        "bpy.ops.mesh.primitive_cone_add(); bpy.data.meshes['Cube'].vertices[0].co.x = -3\n"
        "bpy.data.objects.remove(bpy.data.objects['Light'])"
    )
    changes = headless_client.call_tool("history", compare="plain")["changes"]
    assert (changes["added"], changes["removed"], changes["changed"]) == (["Cone"], ["Light"], ["Cube"])
    assert "plain" in list_checkpoint_names(headless_client)


def test_saved_file_is_compared_and_restored(headless_client):
    headless_client.call_tool("save", path=str(path := headless_client.home_directory / "shots" / "a.blend"))
    headless_client.call_tool(
        "exec", code=LINK_AND_OVERRIDE, args={"library": str(headless_client.home_directory / "library.blend")}
    )
    headless_client.call_tool("save")
    saved_bytes = path.read_bytes()
    assert headless_client.call_tool("history", compare="saved") == {"changes": {}}
    headless_client.run_script("bpy.data.objects['Light'].location.z = 9")
    assert headless_client.call_tool("history", compare="saved")["changes"] == {"changed": ["Light"]}
    assert headless_client.call_tool("history", restore="saved")["changes"]["changed"] == ["Light"]
    assert headless_client.eval_script("bpy.data.objects['Light'].location.z") != 9
    assert headless_client.call_tool("state")["file"] == str(path) and path.read_bytes() == saved_bytes
    path.write_text("damaged")
    assert "cannot read" in headless_client.expect_tool_error("history", restore="saved")


def test_checkpoints_survive_restart_with_relative_paths(headless_client, start_client, headless_options):
    path = headless_client.call_tool("save", path="~/a.blend")["file"]
    headless_client.run_script(
        "image = bpy.data.images.new('T', 1, 1); image.filepath_raw = '//t.png'; image.save(); image.use_fake_user = True"
    )
    headless_client.call_tool("history", mark="with a/texture.")
    headless_client.close()
    second_client = start_client(*headless_options, "--open", path)
    assert {"start", "saved", "with a/texture."} <= list_checkpoint_names(second_client)
    assert second_client.call_tool("history", restore="with a/texture.")["changes"]["data"]["images"].keys() == {
        "added"
    }
    assert second_client.eval_script("[bpy.data.filepath, bpy.data.images['T'].filepath]") == [path, "//t.png"]
    assert "Nearest names: 'start'" in second_client.expect_tool_error("history", restore="stat")


def test_start_checkpoint_survives_reopening(start_client, headless_options):
    first_client = start_client(*headless_options)
    path = first_client.call_tool("save", path="~/a.blend")["file"]
    first_client.run_script("bpy.ops.mesh.primitive_cone_add()")
    first_client.call_tool("save")
    first_client.close()
    second_client = start_client(*headless_options, "--open", path)
    second_client.run_script("bpy.ops.mesh.primitive_torus_add()")
    assert second_client.call_tool("history", restore="start")["changes"]["removed"] == ["Cone", "Torus"]


@pytest.mark.version_independent
def test_checkpoints_of_other_untitled_scene_are_labeled(headless_client, start_client, headless_options):
    headless_client.call_tool("history", mark="earlier")
    second_client = start_client(*headless_options)
    second_client.call_tool("history", mark="current")
    origins = {entry["name"]: entry.get("of") for entry in second_client.call_tool("history")["checkpoints"]}
    assert origins == {"earlier": "an earlier untitled scene", "current": None}


@pytest.mark.version_independent
def test_scene_over_object_limit_is_restored_but_not_compared(start_patched_client, headless_options):
    client = start_patched_client({"MAX_COMPARED_OBJECTS": 10}, *headless_options)
    client.call_tool("history", mark="small")
    client.run_script("for index in range(8): bpy.data.objects.new(f'Empty{index}', None)")
    assert "over 10 objects" in client.expect_tool_error("history", compare="small")
    assert "not listed" in client.call_tool("history", restore="small")["warnings"][0]
    assert client.get_object_names() == ["Camera", "Cube", "Light"]


RENAME_DATABLOCKS = """
bpy.data.objects['Cube'].name = 'Crate'
bpy.data.objects['Camera'].name = 'Shot'
bpy.data.materials['Material'].name = 'Wood'
bpy.data.collections['Collection'].name = 'Set'
"""
EXPECTED_RENAMES = {
    "renamed": {"Camera": "Shot", "Cube": "Crate"},
    "data": {"collections": {"renamed": 1}, "materials": {"renamed": 1}},
}


def test_compare_reports_renames_without_changing_their_users(headless_client):
    headless_client.run_script("bpy.data.objects['Light'].parent = bpy.data.objects['Cube']")
    headless_client.call_tool("history", mark="draft")
    headless_client.run_script(RENAME_DATABLOCKS)
    assert headless_client.call_tool("history", compare="draft")["changes"] == EXPECTED_RENAMES
    headless_client.run_script("bpy.data.objects['Crate'].location.x = 1; bpy.data.objects['Light'].name = 'Cube'")
    changes = headless_client.call_tool("history", compare="draft")["changes"]
    assert changes.keys() == {"changed", "renamed", "data"}
    assert (changes["changed"], changes["renamed"]["Light"]) == (["Crate"], "Cube")
    assert headless_client.call_tool("history", restore="draft")["changes"]["renamed"]["Crate"] == "Cube"
    # The restore has reloaded the file, so only the content identifies a datablock.
    headless_client.run_script("bpy.data.objects['Camera'].name = 'Shot'")
    assert headless_client.call_tool("history", compare="draft")["changes"] == {"renamed": {"Camera": "Shot"}}


def test_compare_distinguishes_object_data_of_the_same_name(headless_client):
    headless_client.run_script("bpy.data.lights['Light'].name = 'Cube'")
    headless_client.call_tool("history", mark="draft")
    headless_client.run_script("bpy.data.lights['Cube'].energy = 3")
    assert headless_client.call_tool("history", compare="draft")["changes"]["changed"] == ["Light"]


def test_compare_with_saved_file_ignores_unused_data(headless_client):
    headless_client.run_script("""
        texture = bpy.data.materials['Material'].node_tree.nodes.new('ShaderNodeTexImage')
        texture.image = bpy.data.images.new('Wood', 1, 1)
        bpy.data.objects['Cube'].shape_key_add()
        bpy.data.objects.remove(bpy.data.objects['Cube'])""")
    headless_client.call_tool("save", path="scene.blend")
    assert headless_client.call_tool("history", compare="saved") == {"changes": {}}
    headless_client.run_script("bpy.ops.wm.revert_mainfile()")
    assert headless_client.call_tool("history", compare="saved") == {"changes": {}}
    headless_client.run_script("bpy.data.materials.new('Brass').use_fake_user = True")
    assert headless_client.call_tool("history", compare="saved")["changes"] == {"data": {"materials": {"added": 1}}}


def test_copies_skip_save_handlers_and_need_no_temporary_directory(start_client, start_blender):
    blender = start_blender()
    client = start_client("--port", blender.port)
    blender.run_code("""
import shutil, sys
sys.saves = []
for handlers in (bpy.app.handlers.save_pre, bpy.app.handlers.save_post):
    handlers.append(lambda *_, saves=sys.saves: saves.append(1))
bpy.context.preferences.edit.use_global_undo = False
assert 'blender_' in bpy.app.tempdir
shutil.rmtree(bpy.app.tempdir)""")
    client.run_script(ADD_OBJECT)
    client.call_tool("history", mark="draft")
    assert blender.eval_expression("__import__('sys').saves") == []
    client.call_tool("save", path="~/scene.blend")
    assert blender.eval_expression("__import__('sys').saves") == [1, 1]
