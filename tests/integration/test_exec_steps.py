"""One blender_exec call edits, measures, checks and saves."""

import json

import pytest
from support.scenes import CLEAR_SCENE
from support.scripts import ADD_CONE, build_move_script


def test_bounds_cover_only_what_changed(client):
    client.run_script("create_box('Other', (5, 5, 5), (6, 6, 6))")
    result = client.run_script("bpy.data.objects['Cube'].scale.z = 3; bpy.data.objects['Light'].location.x = 0")
    assert result["bounds"] == {"Cube": {"min": [-1, -1, -3], "max": [1, 1, 3]}}
    assert "bounds" not in client.run_script("len(bpy.data.objects)")


def test_many_objects_give_a_total_and_a_count(headless_client):
    result = headless_client.run_script("[create_box(f'Post{x}', (x, 0, 0), (x + 0.5, 1, 2)) for x in range(79)]")
    assert result["bounds"] == {"total": {"min": [0, 0, 0], "max": [78.5, 1, 2]}}
    assert result["cut"] == {"changes.added": "12 of 79 shown"}
    assert len(json.dumps(result)) < 400


def test_only_a_requested_value_is_returned(headless_client):
    for code in (ADD_CONE, "bpy.data.materials.new('A')", "bpy.data.objects['Cube'].keyframe_insert('location')"):
        assert "result" not in headless_client.run_script(code), code
    assert headless_client.eval_script("result = " + ADD_CONE) == ["FINISHED"]
    assert headless_client.eval_script("bpy.data.objects['Cube'].visible_get()") is True
    assert "Cube" in str(headless_client.eval_script("bpy.data.objects.get('Cube')"))


def test_check_reports_findings_of_the_changed_objects(client):
    beam = "create_box('Beam', (0, 0, 0), (2, 1, 1)); create_box('Post', (1, 0.2, 0.1), (1.5, 0.8, 3))"
    assert client.run_script(CLEAR_SCENE + beam, check=True)["check"]["summary"]["intersecting"] == 1
    findings = client.run_script("create_box('Lamp', (0.1, 0.1, 1.25), (0.5, 0.5, 1.5))", check=True)["check"]
    assert findings["summary"] == {"intersecting": 0, "floating": 1, "coplanar": 0}
    assert findings["floating"][0]["gap"] == pytest.approx(0.25)
    findings = client.run_script("move_to_contact('Lamp', 'Beam')", check=True)["check"]
    assert findings["summary"] == {"intersecting": 0, "floating": 0, "coplanar": 0}
    assert "pairs" not in client.run_script("pass", check_args={"ignore": ["Beam", "Post"]})["check"]


def test_check_finds_what_lost_its_support(headless_client):
    stack = "for z, name in enumerate(('Floor', 'Table', 'Cup')): create_box(name, (0, 0, z), (3 - z, 1, z + 1))"
    for code in ("bpy.data.objects['Table'].location.y = 9", "bpy.data.objects.remove(bpy.data.objects['Table'])"):
        headless_client.run_script(CLEAR_SCENE + stack)
        assert "Cup" in [item["object"] for item in headless_client.run_script(code, check=True)["check"]["floating"]]


def test_check_and_look_take_the_arguments_of_their_tools(client):
    code = """
        cart = create_box('Cart', (-6, -0.5, -1), (-5, 0.5, 0))
        for frame, x in ((1, -5.5), (2, 0.8), (3, 5.5)):
            cart.location.x = x
            cart.keyframe_insert('location', frame=frame)"""
    result = client.run_script(code, check_args={"frames": "1-3"}, look_args={"views": ["top"], "size": 64})
    assert [pair["frames"] for pair in result["check"]["pairs"]] == [["2"]]
    assert result["look"]["views"] == [{"view": "top"}] and client.image
    assert "no argument `view`" in client.expect_script_error(ADD_CONE, look_args={"view": "top"})
    assert "Cone" not in client.get_object_names()
    assert (
        "The edit was made, but `check` failed"
        in client.run_script(ADD_CONE, check_args={"objects": "X"})["warnings"][0]
    )
    assert "Cone" in client.get_object_names()


def test_save_follows_only_a_successful_script(client, tmp_path):
    untitled = client.run_script(build_move_script(1), save=True)
    assert untitled["saved"] is False and "untitled" in untitled["warnings"][0]
    assert untitled["bounds"]["Cube"]["max"] == [2, 1, 1]
    path = tmp_path / "scene.blend"
    client.call_tool("save", path=str(path))
    original = path.read_bytes()
    client.expect_script_error(build_move_script(2) + "\n1 / 0", save=True)
    assert path.read_bytes() == original
    assert client.run_script(build_move_script(3), save=True, check=True, look=True)["saved"] is True
    assert client.image and not client.call_tool("state")["unsaved"]
    reopened = client.run_script("bpy.ops.wm.revert_mainfile(); bpy.data.objects['Cube'].location.x", save=True)
    assert reopened["result"] == 3 and reopened["saved"]
    path.write_bytes(original + b"\0")
    conflict = client.run_script(build_move_script(4), save=True)
    assert conflict["saved"] is False and "changed on disk" in conflict["warnings"][0]
    assert path.read_bytes() == original + b"\0"


def test_files_lists_what_exporters_wrote(headless_client, tmp_path):
    (tmp_path / "part.txt").write_text("not written by the script")
    code = f"""
        bpy.ops.wm.stl_export(filepath='{tmp_path}/part.stl')
        bpy.ops.wm.obj_export(filepath='{tmp_path}/part.obj')"""
    sizes = {item["path"]: item["bytes"] for item in headless_client.run_script(code)["files"]}
    assert sorted(sizes) == [str(tmp_path / f"part.{extension}") for extension in ("mtl", "obj", "stl")]
    assert sizes[str(tmp_path / "part.stl")] == 84 + 12 * 50


def test_import_saves_when_asked(headless_client, tmp_path):
    headless_client.call_tool("save", path=str(tmp_path / "scene.blend"))
    headless_client.run_script(f"bpy.ops.wm.stl_export(filepath='{tmp_path}/part.stl')")
    assert headless_client.call_tool("import", source=str(tmp_path / "part.stl"), save=True)["saved"]
    assert "part" in headless_client.eval_script("bpy.ops.wm.revert_mainfile(); bpy.data.objects.keys()")


def test_join_under_a_context_override_gives_no_warning(headless_client):
    code = """
        boxes = [create_box(name, (x, 5, 0), (x + 1, 6, 1)) for x, name in ((0, 'A'), (2, 'B'))]
        bpy.ops.object.select_all(action='DESELECT')
        with bpy.context.temp_override(active_object=boxes[0], selected_editable_objects=boxes):
            bpy.ops.object.join()"""
    result = headless_client.run_script(code)
    assert result["changes"]["added"] == ["A"] and "warnings" not in result
