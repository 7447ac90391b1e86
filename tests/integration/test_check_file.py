"""blender_check with `file`: what an exported file holds, and its deviation from the scene."""

import math

import pytest
from pytest import approx
from support.scenes import BOX_SCENE_PRELUDE

ADD_PART = "add_box('Part', ((1, 2, 3), (2, 4, 6)), ((1.2, 2.2, 6), (1.4, 2.4, 7)))\n"
EXPORTERS = {"glb": "export_scene.gltf", "fbx": "export_scene.fbx", "usdc": "wm.usd_export"}
ADD_RIG = """
bpy.data.batch_remove(list(bpy.data.actions))
bpy.ops.object.armature_add()
rig = bpy.context.object
skin = add_box('Skin', ((-0.1, -0.2, 0), (0.1, 0.2, 2)))
skin.parent = skin.modifiers.new('Rig', 'ARMATURE').object = rig
skin.vertex_groups.new(name='Bone').add(range(8), 1, 'REPLACE')
bone = rig.pose.bones[0]
def add_action(name, axis, first_frame, last_frame):
    rig.animation_data_create().action = bpy.data.actions.new(name)
    for frame, offset in ((first_frame, 0), (last_frame, 1)):
        bone.location = Vector(axis) * offset
        bone.keyframe_insert('location', frame=frame)
    rig.animation_data.action.use_fake_user = True
"""


@pytest.fixture
def check_export(shared_headless_client, tmp_path):
    """Function that builds a scene, exports it to a file with `extension`, runs `edit`, and checks that file."""

    def export_and_check(script, extension, edit="", **arguments):
        path = str(tmp_path / f"model.{extension}")
        export = f"\nbpy.ops.{EXPORTERS.get(extension, 'wm.stl_export')}(filepath={path!r})\n"
        shared_headless_client.run_script(BOX_SCENE_PRELUDE + script + export + edit)
        return shared_headless_client.call_tool("check", file=path, **arguments)

    return export_and_check


@pytest.mark.parametrize("extension", ["glb", "usdc"])
def test_faithful_export_has_no_deviation(check_export, extension):
    result = check_export(ADD_PART, extension, objects="Part")
    assert result["file"] == {"size": approx([1, 2, 4]), "triangles": 24, "animations": {}, "deviation": 0}
    assert "warnings" not in result


@pytest.mark.version_independent
@pytest.mark.parametrize(("extension", "scale"), [("fbx", 1), ("glb", 1000)])
def test_size_is_in_scene_units(check_export, extension, scale):
    # The glTF exporter writes one scene unit as one meter.
    result = check_export(
        "bpy.context.scene.unit_settings.scale_length = 0.001\n" + ADD_PART, extension, objects="Part"
    )
    assert (result["unit"], result["file"]["size"]) == ("mm", approx([scale, 2 * scale, 4 * scale], rel=1e-4))
    assert (result["file"]["deviation"] == 0) == (scale == 1)
    assert ("1000 times" in str(result.get("warnings"))) == (scale == 1000)


@pytest.mark.version_independent
def test_deviation_is_found_between_vertices(check_export):
    # Every vertex of the beam is on one of the posts, but the middle of the beam is 4 away from both.
    edit = "add_box('Posts', ((0, 0, 0), (1, 1, 1)), ((9, 0, 0), (10, 1, 1)))"
    fields = check_export("add_box('Beam', ((0, 0, 0), (10, 1, 1)))", "stl", edit, objects="Posts")["file"]
    assert (fields["deviation"], fields["deviation_at"][0]) == (approx(4, rel=0.01), approx(5, abs=0.05))


@pytest.mark.version_independent
def test_deviation_of_coarser_tessellation_and_print_purpose(check_export):
    script = "bpy.ops.mesh.primitive_cylinder_add(vertices={}, depth=3); bpy.context.object.name = {!r}"
    result = check_export(
        script.format(12, "Coarse"), "stl", script.format(96, "Fine"), objects="Fine", purpose="print"
    )
    assert result["file"]["deviation"] == approx(1 - math.cos(math.pi / 12), rel=0.01)
    assert result["objects"]["model"]["watertight"]


@pytest.mark.parametrize("extension", ["glb", "fbx"])
def test_animated_rig_is_compared_in_its_current_action(check_export, extension):
    script = """add_action('Jump', (0, 1, 0), 1, 13); add_action('Walk', (1, 0, 0), 10, 58)
bpy.context.scene.frame_set(30)"""
    fields = check_export(ADD_RIG + script, extension, objects="Armature")["file"]
    assert {name.rpartition("|")[2]: seconds for name, seconds in fields["animations"].items()} == {
        "Jump": 0.5,
        "Walk": 2,
    }
    assert fields["deviation"] == 0 and "pose" not in fields


@pytest.mark.version_independent
@pytest.mark.gui
def test_unexported_pose_is_compared_at_rest_and_kept(shared_gui_client, tmp_path):
    client = shared_gui_client
    path = str(tmp_path / "rig.glb")
    script = (
        f"add_action('Jump', (0, 1, 0), 1, 13); bpy.ops.export_scene.gltf(filepath={path!r}); bone.location = 3, 0, 0"
    )
    client.run_script(BOX_SCENE_PRELUDE + ADD_RIG + script)
    fields = client.call_tool("check", file=path, objects="Skin")["file"]
    assert (fields["deviation"], fields["pose"], fields["posed_deviation"]) == (0, "rest", approx(3))
    result = client.run_script(
        "rig = bpy.data.objects['Armature']; rig.pose.bones[0].location.x, rig.data.pose_position"
    )
    assert result["result"] == [3, "POSE"] and "meanwhile" not in result
    assert client.get_object_names() == ["Armature", "Skin"]


@pytest.mark.version_independent
def test_unreadable_file_gives_error(shared_headless_client, tmp_path):
    (tmp_path / "broken.glb").write_bytes(b"glTF")
    for name, phrase in (("broken.glb", "Could not read"), ("gone.stl", "No such file"), ("part.step", "FreeCAD")):
        assert phrase in shared_headless_client.expect_tool_error("check", file=str(tmp_path / name))


@pytest.mark.version_independent
def test_stl_has_no_unit_and_names_its_findings(check_export):
    script = """bpy.context.scene.unit_settings.scale_length = 0.01
add_box('Part', ((0, 0, 0), (1, 1, 1)), ((0.5, 0.2, 0.2), (2, 0.8, 0.8)))"""
    result = check_export(script, "stl")
    assert (result["file"]["unitless"], result["file"]["size"], result.get("unit")) == (True, [2, 1, 1], None)
    assert result["findings"] == {"self_intersecting_faces": ["model"]}
