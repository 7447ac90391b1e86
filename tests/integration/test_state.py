"""blender_state."""

import json
import math
import shutil

import pytest
from support.scenes import build_scene_script
from support.scripts import BIND_CUBE


@pytest.mark.blender5
def test_overview_lists_other_scenes_and_strips(headless_client):
    headless_client.run_script("""
        bpy.data.scenes.new('Level2')
        bpy.context.scene.sequence_editor_create().strips.new_effect('Blue', 'COLOR', 1, 1, length=9)""")
    state = headless_client.call_tool("state")
    assert state["scenes"] == {"Level2": 0}
    assert state["strips"] == [{"name": "Blue", "type": "COLOR", "channel": 1, "frames": [1, 9]}]


def test_armature_lists_all_bones_and_driver_targets(headless_client):
    headless_client.run_script("""
        bpy.ops.object.armature_add(enter_editmode=True)
        armature = bpy.context.object
        for index in range(60): armature.data.edit_bones.new(f'B{index}').tail = 0, 0, 1
        bpy.ops.object.mode_set(mode='OBJECT')
        driver = armature.driver_add('location', 0).driver
        driver.type = 'SUM'
        target = driver.variables.new().targets[0]
        target.id = bpy.data.objects['Cube']
        target.data_path = 'scale.x'""")
    detail = headless_client.call_tool("state", objects=["Armature"], limit=100)["objects"]["Armature"]
    assert set(detail["bones"]) == {"Bone", *(f"B{index}" for index in range(60))}
    assert detail["animation"]["drivers"] == ["location[0] = SUM (var: Cube scale.x)"]


def test_small_node_tree_is_described_by_its_source(headless_client):
    headless_client.run_script("""
        image = bpy.data.images.new('Bumps', 1, 1, is_data=True)
        bpy.data.materials['Material'].node_tree.nodes.new('ShaderNodeTexImage').image = image""")
    state = headless_client.call_tool("state", objects=["Cube"])
    assert (
        state["materials"]["Material"]["source"] == headless_client.call_tool("state", node_tree="Material")["source"]
    )
    assert state["color_spaces"] == {"Bumps": "Non-Color"}


def test_large_overview_counts_name_patterns(headless_client):
    headless_client.run_script(
        "for index in range(40): bpy.context.collection.objects.link(bpy.data.objects.new(f'Pin{index}', None))"
    )
    assert headless_client.call_tool("state")["name_counts"] == {"Pin*": 40, "Cube": 1, "Light": 1, "Camera": 1}


def test_rig_state_is_limited_to_what_an_animator_uses(headless_client):
    headless_client.run_script("""
        bpy.ops.object.armature_add(enter_editmode=True)
        rig = bpy.context.object
        mechanism = rig.data.collections.new('Mechanism')
        for index in range(30):
            bone = rig.data.edit_bones.new(f'B{index}')
            bone.tail = 0, 1, 0
            mechanism.assign(bone)
        control = rig.data.edit_bones.new('Control')
        control.tail, control.parent = (0, 0, 1), bone
        bpy.ops.object.mode_set(mode='OBJECT')
        mechanism.is_visible = False
        rig.pose.bones['Control'].custom_shape = bpy.data.objects['Cube']
        bpy.data.objects['Cube'].hide_set(True)
        for frame in range(1, 10): rig.keyframe_insert('scale', frame=frame)""")
    overview = headless_client.call_tool("state")
    assert overview["bone_shape_count"] == 1 and "Cube" not in overview["objects"]
    assert overview["objects"]["Light"]["light"] == {"type": "POINT", "energy": 1000}
    state = headless_client.call_tool("state", objects="Armature", keyframes=True)
    rig = state["objects"]["Armature"]
    assert list(rig["bones"])[:2] == ["Bone", "Control"] and state["cut"]["Armature.bones"] == "26 of 32 shown"
    assert rig["animation"]["keyframes"]["scale[0]"] == {"constant": 1, "key_count": 9}


def test_strokes_have_bounds_in_exec_and_state(headless_client):
    bounds = headless_client.run_script("bpy.ops.object.grease_pencil_add(type='MONKEY')")["bounds"]
    assert headless_client.call_tool("state", objects="Suzanne")["bounds"] == bounds
    assert [*bounds["Suzanne"]["min"], *bounds["Suzanne"]["max"]] == pytest.approx(
        headless_client.get_bounds("Suzanne"), abs=1e-4
    )


def test_overview_describes_edit_mode_selection(headless_client):
    headless_client.run_script(
        BIND_CUBE
        + """cube.location.x = 10
bpy.ops.object.mode_set(mode='EDIT'); bpy.ops.mesh.select_mode(type='FACE'); bpy.ops.mesh.select_all(action='DESELECT')
max(bmesh.from_edit_mesh(cube.data).faces, key=lambda face: face.normal.z).select_set(True)"""
    )
    selection = headless_client.call_tool("state")["selection"]
    assert (selection["faces"], selection["center"], selection["normal"]) == (1, [10, 0, 1], [0, 0, 1])


def test_unit_is_reported_unless_meter(headless_client):
    headless_client.run_script(
        "units = bpy.context.scene.unit_settings\nunits.scale_length, units.length_unit = 0.001, 'MILLIMETERS'"
    )
    assert headless_client.call_tool("bounds")["unit"] == headless_client.call_tool("check")["unit"] == "mm"


def test_nested_list_is_paginated(headless_client):
    headless_client.run_script(BIND_CUBE + "for index in range(90): cube.vertex_groups.new(name=f'G{index}')")
    pages = [headless_client.call_tool("state", objects="Cube", offset=offset) for offset in (0, 40, 80)]
    assert pages[0]["cut"]["Cube.vertex_groups"] == "40 of 90 shown"
    names = [name for page in pages for name in page["objects"]["Cube"]["vertex_groups"]]
    assert names == [f"G{index}" for index in range(90)]


@pytest.mark.version_independent
def test_invalid_page_arguments_are_rejected(headless_client):
    assert "`limit` must be at least 1, got 0" in headless_client.expect_tool_error("state", limit=0)
    assert "`offset` must be at least 0, got -1" in headless_client.expect_tool_error("state", offset=-1)


def test_overview_of_default_scene(client):
    state = client.call_tool("state")
    expected = {"file": None, "unsaved": False, "scene": "Scene", "mode": "OBJECT", "frame": 1, "object_count": 3}
    expected |= {"resolution": [1920, 1080], "camera": "Camera", "selected": ["Cube"], "active": "Cube"}
    assert {key: state[key] for key in expected} == expected
    assert state["collections"] == [{"name": "Collection", "objects": 3, "excluded": False}]
    assert state["pid"] == client.eval_script("import os; os.getpid()") and "warnings" not in state


def test_object_detail_fields(client):
    client.run_script(
        build_scene_script("""
        obj = add_box('A', color=(1, 0, 0), collection=add_collection('Inner', add_collection('Outer')), parent=add('Root', location=(0, 0, 2)))
        obj.modifiers.new('Row', 'ARRAY').count = 3
        obj.constraints.new('TRACK_TO').target = add('Aim')
        insert_keyframes(obj, 'location', f9=(4, 0, 0), f1=(1, 0, 0))
        bpy.context.view_layer.layer_collection.children['Outer'].children['Inner'].exclude = True
        """)
    )
    state = client.call_tool("state", objects="A", keyframes=True)
    detail = state["objects"]["A"]
    collections = client.call_tool("state")["collections"]
    assert {"name": "Inner", "parent": "Outer", "objects": 1, "excluded": True} in collections
    assert list(state) == ["file", "unsaved", "objects", "materials", "bounds"]
    assert (detail["parent"], detail["collections"], detail["visible"]) == ("Root", ["Inner"], False)
    assert (detail["location"], detail["world_location"]) == ([1, 0, 0], [1, 0, 2])
    assert detail["modifiers"] == [{"name": "Row", "type": "ARRAY", "count": 3}]
    assert detail["constraints"][0]["target"] == "Aim"
    assert detail["animation"]["keyframes"]["location[0]"] == [[1, 1], [9, 4]]
    assert detail["evaluated"] == {"vertices": 24, "edges": 36, "faces": 18, "triangles": 36}
    assert "{'Base Color': (1, 0, 0, 1)}" in state["materials"]["A"]["source"]


def test_overview_warns_of_backup_missing_files_and_camera(client, tmp_path):
    client.call_tool("save", path=str(tmp_path / "library.blend"), copy=True)
    client.run_script(
        """
        with bpy.data.libraries.load(args['directory'] + '/library.blend', link=True) as (_, linked):
            linked.objects = ['Cube']
        bpy.context.scene.collection.objects.link(linked.objects[0])
        image = bpy.data.images.new('Wood', 1, 1)
        image.source, image.filepath, image.use_fake_user = 'FILE', '//wood.png', True
        bpy.context.scene.camera = None
        """,
        args={"directory": str(tmp_path)},
    )
    client.call_tool("save", path=str(tmp_path / "a.blend"))
    (tmp_path / "library.blend").unlink()
    shutil.copy(tmp_path / "a.blend", tmp_path / "a.blend1")
    client.run_script("bpy.ops.wm.open_mainfile(filepath=bpy.data.filepath + '1')")
    warnings = " ".join(client.call_tool("state")["warnings"])
    for phrase in ("is a backup", "Missing linked libraries (1)", "library.blend", "wood.png"):
        assert phrase in warnings


def test_large_scene_is_paginated(headless_client):
    headless_client.run_script(
        build_scene_script("""
        for index in range(300):
            add(f'Object {index:03}', collection=add_collection(f'Group {index}')).select_set(True)
        """)
    )
    state = headless_client.call_tool("state")
    assert len(json.dumps(state)) < 4096
    assert state["cut"]["collections"] == "20 of 300 shown"
    last_page = headless_client.call_tool("state", objects="Object*", limit=2, offset=298)
    assert list(last_page["objects"]) == ["Object 298", "Object 299"]


def test_nested_node_groups_are_listed_or_counted(headless_client):
    headless_client.run_script("""
        for tree_type, depth in (('Geometry', 50), ('Shader', 3)):
            groups = [bpy.data.node_groups.new(f'{tree_type}{level}', f'{tree_type}NodeTree') for level in range(depth)]
            for outer, inner in zip(groups, groups[1:]):
                outer.nodes.new(f'{tree_type}NodeGroup').node_tree = inner
        bpy.data.materials['Material'].node_tree.nodes.new('ShaderNodeGroup').node_tree = groups[0]
        bpy.data.objects['Cube'].modifiers.new('Nodes', 'NODES').node_group = bpy.data.node_groups['Geometry0']""")
    state = headless_client.call_tool("state", objects=["Cube"])
    assert "Shader2" in state["node_groups"] and state["cut"]["node_groups"] == "40 of 53 shown"
    assert "Geometry49" in headless_client.call_tool("state", objects=["Cube"], offset=40)["node_groups"]


@pytest.mark.version_independent
def test_wildcard_without_a_match_is_an_error_unless_the_scene_is_empty(headless_client):
    assert "no object matches" in headless_client.expect_tool_error("state", objects=["Part*"])
    headless_client.run_script("bpy.data.batch_remove(bpy.data.objects)")
    assert headless_client.call_tool("state", objects=["*"])["objects"] == {}
    assert headless_client.call_tool("bounds", objects=["Part*"])["total"] == {"no_geometry": True}
    assert "no object matches" in headless_client.expect_tool_error("state", objects=["Cube"])


def test_overview_describes_each_object_of_a_small_scene(headless_client):
    headless_client.run_script("""
        bpy.data.batch_remove(bpy.data.objects)
        for index in range(28):
            bpy.ops.mesh.primitive_cube_add(location=(3 * index, 0, 0))
            bpy.context.object.name = f'Box{index}'
        box = bpy.data.objects['Box1']
        box.modifiers.new('Row', 'ARRAY').count = 3
        box.data.materials.append(bpy.data.materials['Material'])
        box.keyframe_insert('scale')
        bpy.data.objects['Box2'].hide_set(True)
        bpy.ops.mesh.primitive_cube_add(size=0.00125)
        bpy.ops.object.empty_add(location=(0, 0, 0.5))""")
    state = headless_client.call_tool("state")
    assert len(state["object_names"]) == 30 and "cut" not in state and "units" not in state
    assert state["objects"] == {
        "Box1": {"modifiers": ["ARRAY"], "materials": ["Material"], "actions": ["Box1Action"]},
        "Box2": {"visible": False},
        "Empty": {"type": "EMPTY", "location": [0, 0, 0.5]},
    }
    assert len(state["bounds"]) == 28
    assert json.dumps(state["bounds"]["Box1"]) == '{"min": [2, -1, -1], "max": [8, 1, 1]}'
    assert state["bounds"]["Cube"]["max"] == [0.000625] * 3
    headless_client.run_script("bpy.ops.object.empty_add()")
    assert not {"bounds", "objects"} & headless_client.call_tool("state").keys()


def test_rig_lists_all_its_actions_and_bone_axes(headless_client):
    headless_client.run_script(
        """
        bpy.ops.object.armature_add(rotation=(0, 0, args['angle']), enter_editmode=True)
        rig = bpy.context.object
        for index in range(9): rig.data.edit_bones.new(f'B{index}').tail = 0, 1, 0
        bpy.ops.object.mode_set(mode='OBJECT')
        rig.pose.bones['B0'].rotation_mode = 'XYZ'
        constraint = rig.pose.bones['B0'].constraints.new('COPY_SCALE')
        constraint.target, constraint.subtarget = rig, 'B1'
        for name, last_frame in (('Walk', 12), ('Wave', 30)):
            rig.animation_data_create().action = bpy.data.actions.new(name)
            for bone in rig.pose.bones:
                for frame in (1, last_frame): bone.keyframe_insert('location', frame=frame)
        bpy.data.objects['Cube'].keyframe_insert('location')
        rig.hide_viewport = True""",
        args={"angle": math.pi / 2},
    )
    rig = headless_client.call_tool("state", objects="Armature")["objects"]["Armature"]
    assert rig["animation"] == {
        "action": "Wave",
        "actions": {"Wave": [1, 30], "Walk": [1, 12]},
        "key_counts": {"pose.bones[*].location": 10 * 3 * 2},
    }
    assert rig["bones"]["Bone"] == {"head": [0, 0, 0], "tail": [0, 0, 1], "x_axis": [0, 1, 0], "z_axis": [1, 0, 0]}
    assert (rig["bone_rotation_mode"], rig["bones"]["B0"]["rotation_mode"]) == ("QUATERNION", "XYZ")
    assert rig["bones"]["B0"]["constraints"] == ["COPY_SCALE B1"]


def test_inapplicable_settings_and_large_trees_are_omitted(headless_client):
    def get_settings(camera_type):
        headless_client.run_script(f"bpy.data.cameras['Camera'].type = {camera_type!r}")
        return headless_client.call_tool("state", objects="Camera")["objects"]["Camera"]["settings"]

    headless_client.run_script("""
        camera = bpy.data.cameras['Camera']
        camera.lens, camera.ortho_scale, camera.fisheye_lens = 35, 3, 12
        for _ in range(50): bpy.data.materials['Material'].node_tree.nodes.new('ShaderNodeMath')""")
    assert get_settings("PERSP") == {"lens": 35, "clip_end": 100}
    assert get_settings("ORTHO") == {"type": "ORTHO", "ortho_scale": 3, "clip_end": 100}
    assert get_settings("PANO")["fisheye_lens"] == 12
    assert headless_client.call_tool("state", objects="Cube")["materials"] == {"Material": {"node_count": 52}}


@pytest.mark.version_independent
def test_denied_file_is_not_reported_as_missing(headless_client, tmp_path):
    (tmp_path / "tile.1001.png").touch()
    # The superuser can access any file, so the denial is simulated.
    headless_client.run_script(
        """
        import errno, os
        for path in ('/Documents/wood.png', '/Documents/skin.<UDIM>.png', '/gone.png', '/tile.<UDIM>.png'):
            image = bpy.data.images.new('Texture', 1, 1)
            image.source, image.filepath_raw, image.use_fake_user = 'FILE', args['directory'] + path, True
        def deny_documents(function):
            def call_function(path='.', *arguments, **options):
                if '/Documents' in str(path): raise PermissionError(errno.EPERM, 'Operation not permitted')
                return function(path, *arguments, **options)
            return call_function
        os.stat, os.listdir = deny_documents(os.stat), deny_documents(os.listdir)""",
        args={"directory": str(tmp_path)},
    )
    missing, denied = sorted(headless_client.call_tool("state")["warnings"])
    assert missing.startswith("Missing external files (1)") and "gone.png" in missing
    assert denied.startswith("No permission to access external files (2)")


@pytest.mark.blender5
def test_preserved_unkeyed_edit_is_not_listed_as_a_change(headless_client, tmp_path):
    path = str(tmp_path / "moving.abc")
    headless_client.run_script(
        BIND_CUBE
        + """for frame in (1, 9):
    cube.location.x = frame; cube.keyframe_insert('location', frame=frame)
bpy.ops.wm.alembic_export(filepath=args['path'], start=5, end=8, as_background_job=False)""",
        args={"path": path},
    )
    headless_client.run_script(BIND_CUBE + "cube.location.y = 2")
    assert "changed" not in headless_client.call_tool("import", source=path)["changes"]
    assert headless_client.eval_script(BIND_CUBE + "cube.location.y") == 2
