"""blender_import with model files."""

import pytest
from pytest import approx
from support.constants import ROLLBACK_MESSAGE
from support.scenes import BOX_SCENE_PRELUDE

SOURCE_PRELUDE = (
    BOX_SCENE_PRELUDE
    + """
scene = bpy.context.scene
def add_cube(name, side=1, collection=None):
    obj = add_box(name, ((0, 0, 0), (side, side, side)))
    if collection:
        scene.collection.objects.unlink(obj)
        collection.objects.link(obj)
    return obj
def add_collection(name, parent=scene.collection):
    collection = bpy.data.collections.new(name)
    parent.children.link(collection)
    return collection
def add_empty(name, **properties):
    obj = bpy.data.objects.new(name, None)
    scene.collection.objects.link(obj)
    for key, value in properties.items():
        setattr(obj, key, value)
    return obj
def animate_rise(obj):
    "Move `obj` up by 3 at constant speed, from frame 1 to frame 26."
    for frame, height in ((26, 3), (1, 0)):
        obj.location.z = height
        obj.keyframe_insert('location', frame=frame)
    for key in obj.animation_data.action.layers[0].strips[0].channelbags[0].fcurves[2].keyframe_points:
        key.interpolation = 'LINEAR'
"""
)
EXPORT_SCRIPTS = {
    "blend": "bpy.ops.wm.save_as_mainfile(filepath=path, copy=True)",
    "glb": "bpy.ops.export_scene.gltf(filepath=path)",
    "fbx": "bpy.ops.export_scene.fbx(filepath=path, bake_anim_simplify_factor=0)",
    "usdc": "bpy.ops.wm.usd_export(filepath=path, export_animation=True)",
    "abc": "bpy.ops.wm.alembic_export(filepath=path, as_background_job=False)",
    "stl": "bpy.ops.wm.stl_export(filepath=path)",
}
READ_SETTINGS = """
scene = bpy.context.scene
[scene.render.fps, scene.render.fps_base, scene.frame_start, scene.frame_end, scene.frame_current, scene.camera.name,
 scene.unit_settings.scale_length, scene.timeline_markers.keys(), scene.world.name, scene.world.node_tree.nodes.keys(),
 bpy.data.scenes.keys(), bpy.data.worlds.keys(), bpy.data.objects['Cube'].location.z]
"""


@pytest.fixture
def write_model(shared_headless_client, tmp_path):
    """Function that exports what a script builds in an empty scene, restores the default scene, and returns the path."""

    def write(script, extension="blend"):
        path = str(tmp_path / f"model.{extension}")
        shared_headless_client.run_script(f"{SOURCE_PRELUDE}\n{script}\npath = {path!r}\n{EXPORT_SCRIPTS[extension]}")
        shared_headless_client.call_tool("save", path="~/source.blend", overwrite=True)
        shared_headless_client.run_script("bpy.ops.wm.read_homefile(use_factory_startup=True)")
        return path

    return write


def get_corners(bounds):
    return bounds["min"] + bounds["max"]


@pytest.mark.parametrize("extension", ["glb", "gltf", "obj", "stl", "ply", "fbx", "usdc", "blend"])
def test_model_is_imported_at_location_as_one_undo_step(shared_headless_client, asset_directory, extension):
    client = shared_headless_client
    result = client.call_tool("import", source=str(asset_directory / f"crate.{extension}"), location=[5, 0, 1])
    assert result.keys() - {"open_file"} == {"changes", "bounds"}
    assert result["bounds"]["min"] + result["bounds"]["max"] == approx([4.75, -0.5, 1, 5.25, 0.5, 3], abs=1e-5)
    assert "warnings" not in client.call_tool("undo")
    assert client.get_object_names() == ["Camera", "Cube", "Light"]


def test_size_scales_the_model_and_an_implausible_size_warns(client, asset_directory, tmp_path):
    result = client.call_tool("import", source=str(asset_directory / "crate.glb"), size=0.5)
    assert result["bounds"]["size"] == approx([0.125, 0.25, 0.5])
    stl_path = str(tmp_path / "part.stl")
    client.run_script("bpy.ops.wm.stl_export(filepath=args['path'], global_scale=40)", args={"path": stl_path})
    assert "`unit` sets the unit" in client.call_tool("import", source=stl_path)["warnings"][0]


def test_invalid_files_and_arguments_leave_the_scene_unchanged(client, asset_directory, tmp_path):
    model_path = str(asset_directory / "crate.glb")
    client.call_tool("import", source=model_path)
    expected_names = client.get_object_names()
    assert "`size` must be positive" in client.expect_tool_error("import", source=model_path, size=-1)
    assert "`onto` requires a texture" in client.expect_tool_error("import", source=model_path, onto="Cube")
    assert "three numbers, got [1, 2]" in client.expect_tool_error("import", source=model_path, location=[1, 2])
    assert "mm" in client.expect_tool_error("import", source=model_path, unit="furlong")
    for name, value in {"location": [0, 0, 0], "size": 2, "unit": "mm"}.items():
        assert f"`{name}` requires a model" in client.expect_tool_error("import", source="local:city", **{name: value})
    for file_name in ("bad.glb", "bad.fbx", "bad.obj", "bad.blend", "bad.hdr"):
        (tmp_path / file_name).write_text("not a model")
        text = client.expect_tool_error("import", source=str(tmp_path / file_name))
        assert file_name in text
        assert ROLLBACK_MESSAGE in text
        assert "Traceback" not in text
        assert client.get_object_names() == expected_names


@pytest.mark.parametrize("extension", ["blend", "glb", "fbx", "usdc", "abc"])
def test_animation_keeps_its_speed_and_placement_and_the_scene_its_settings(
    shared_headless_client, write_model, extension
):
    client = shared_headless_client
    script = "animate_rise(add_cube('Lift', 4))\nscene.render.fps = 25\nscene.frame_end = 26\nscene.frame_set(9)"
    path = write_model(script, extension)
    client.run_script("""
scene = bpy.context.scene
scene.render.fps, scene.render.fps_base = 60, 1.2
scene.frame_start, scene.frame_end = 10, 400
scene.timeline_markers.new('Cut', frame=30)
bpy.data.objects['Cube'].keyframe_insert('location')
bpy.context.view_layer.update()
bpy.data.objects['Cube'].location.z = 7
""")
    expected_settings = client.eval_script(READ_SETTINGS)
    result = client.call_tool("import", source=path, size=1, location=[10, 0, 0])
    assert client.eval_script(READ_SETTINGS) == expected_settings
    assert len(result.get("warnings", ())) == (extension in ("usdc", "abc"))  # that the animation needs the file
    assert "changed" not in str(result["changes"]["data"])
    first_frame, last_frame = result["animation_frames"]
    assert last_frame - first_frame == approx(50)  # one second
    assert get_corners(result["bounds"]) == approx([9.5, -0.5, 0, 10.5, 0.5, 1], abs=1e-4)
    for frame, height in ((first_frame + 20, 0.3), (last_frame, 0.75)):
        client.run_script(f"bpy.context.scene.frame_set({round(frame)})")
        bounds = client.call_tool("bounds", objects="Lift")["total"]
        assert get_corners(bounds) == approx([9.5, -0.5, height, 10.5, 0.5, height + 1], abs=1e-3)


def test_nla_strips_are_retimed_and_frame_drivers_are_reported(shared_headless_client, write_model):
    path = write_model("""
lift = add_cube('Lift')
animate_rise(lift)
track = lift.animation_data.nla_tracks.new()
for start in (11, 41):
    track.strips.new('Rise', start, lift.animation_data.action).blend_in = 2
lift.animation_data.action = None
add_cube('Fan').driver_add('rotation_euler', 2).driver.expression = 'frame / 10'
scene.render.fps = 12
""")
    (warning,) = shared_headless_client.call_tool("import", source=path)["warnings"]
    assert "drivers or simulations of" in warning
    assert "Fan" in warning
    strips = shared_headless_client.eval_script(
        "[[s.frame_start, s.frame_end, s.action_frame_start, s.action_frame_end, s.scale, s.blend_in] "
        "for s in bpy.data.objects['Lift'].animation_data.nla_tracks[0].strips]"
    )
    assert strips == [[21, 71, 1, 51, 1, 4], [81, 131, 1, 51, 1, 4]]


DEPENDENT_OBJECT_SCRIPTS = {
    "child of": "animate_rise(base)\nfollower.constraints.new('CHILD_OF').target = base",
    "limit location": """
animate_rise(follower)
limit = follower.constraints.new('LIMIT_LOCATION')
limit.use_max_z, limit.max_z = True, 1
""",
    "follow path": """
bpy.ops.curve.primitive_bezier_circle_add(radius=3)
constraint = follower.constraints.new('FOLLOW_PATH')
constraint.target, constraint.use_fixed_location = bpy.context.object, True
for frame, offset in ((1, 0), (26, 0.4)):
    constraint.offset_factor = offset
    constraint.keyframe_insert('offset_factor', frame=frame)
""",
    "skin": """
bpy.ops.object.armature_add()
follower.modifiers.new('Skin', 'ARMATURE').object = bpy.context.object
follower.vertex_groups.new(name='Bone').add(range(8), 1, 'REPLACE')
bone = bpy.context.object.pose.bones[0]
for frame, offset in ((26, 3), (1, 0)):
    bone.location.y = offset
    bone.keyframe_insert('location', frame=frame)
""",
    **{
        f"{visibility} prototype": f"""
bpy.data.objects.remove(follower)
parts = add_collection('Parts')
add_cube('Prototype', collection=parts).location.y = 2
add_empty('Follower', instance_type='COLLECTION', instance_collection=parts, location=(4, 0, 0), scale=(1, 2, 1))
bpy.context.view_layer.layer_collection.children['Parts'].exclude = {visibility == "excluded"}
"""
        for visibility in ("visible", "excluded")
    },
}


@pytest.mark.version_independent
@pytest.mark.parametrize("dependency", DEPENDENT_OBJECT_SCRIPTS)
def test_placement_is_one_similarity_transform_at_every_frame(shared_headless_client, write_model, dependency):
    client = shared_headless_client
    path = write_model(
        "base, follower = add_cube('Base'), add_cube('Follower')\n" + DEPENDENT_OBJECT_SCRIPTS[dependency]
    )
    original = client.call_tool("import", source=path)["bounds"]
    assert "model" not in client.get_object_names()
    original_corners = get_corners(client.call_tool("bounds", objects="Follower", frame=20)["total"])
    client.call_tool("undo")
    result = client.call_tool("import", source=path, size=3 * max(original["size"]), location=[10, 20, 30])
    assert "warnings" not in result
    pivot = [*original["center"][:2], original["min"][2]]
    expected = [3 * (value - old) + new for value, old, new in zip(original_corners, pivot * 2, [10, 20, 30] * 2)]
    assert get_corners(client.call_tool("bounds", objects="Follower", frame=20)["total"]) == approx(expected, abs=1e-3)
    assert ("model" in client.get_object_names()) == (dependency in ("child of", "limit location"))


@pytest.mark.version_independent
def test_object_that_does_not_follow_the_placement_is_reported(shared_headless_client, write_model):
    path = write_model("""
constraint = add_cube('Follower').constraints.new('COPY_LOCATION')
constraint.target, constraint.use_offset = add_cube('Base'), True
""")
    (warning,) = shared_headless_client.call_tool("import", source=path, location=[5, 0, 0])["warnings"]
    assert "Follower" in warning
    assert "Base" not in warning


@pytest.mark.version_independent
def test_armature_without_meshes_is_placed_by_its_bones(shared_headless_client, write_model):
    path = write_model("bpy.ops.object.armature_add(radius=2)")
    result = shared_headless_client.call_tool("import", source=path, size=0.5, location=[1, 2, 3])
    assert get_corners(result["bounds"]) == approx([1, 2, 3, 1, 2, 3.5])


def test_blend_file_gives_its_active_scene_with_its_visibility(client, tmp_path):
    path = str(tmp_path / "stool.blend")
    client.run_script(
        SOURCE_PRELUDE
        + """
add_cube('Stool')
add_cube('Hidden', 9).hide_set(True)
outer = add_collection('Outer')
for name in ('Excluded', 'Closed'):
    add_cube(name, 9, add_collection(name, outer))
layers = bpy.context.view_layer.layer_collection.children['Outer'].children
layers['Excluded'].exclude = layers['Closed'].hide_viewport = True
for name in ('A', 'Z'):
    bpy.data.scenes.new(name).collection.objects.link(bpy.data.objects.new(name, None))
scene.world.node_tree.nodes.new('ShaderNodeTexEnvironment').image = bpy.data.images.new('Sky', 1, 1)
scene.name = 'Main'
import importlib.util
bpy.ops.wm.save_as_mainfile(filepath=args['path'], copy=True, compress=bool(importlib.util.find_spec('zstandard')))
""",
        args={"path": path},
    )
    client.call_tool("undo")
    result = client.call_tool("import", source=path)
    assert result["bounds"]["size"] == [1, 1, 1]
    (warning,) = result["warnings"]
    assert "Only the scene 'Main'" in warning
    assert client.eval_script("""
layers = bpy.context.view_layer.active_layer_collection.children['Outer'].children
[bpy.data.objects['Hidden'].hide_get(), layers['Excluded'].exclude, layers['Closed'].hide_viewport,
 len(bpy.data.scenes), len(bpy.data.worlds), 'Sky' in bpy.data.images]
""") == [True, True, True, 1, 1, False]


def test_blend_file_and_its_assets_are_converted_to_the_scene_unit(
    write_model, start_client, headless_options, tmp_path
):
    path = write_model("add_cube('Bracket', 40).asset_mark()\nscene.unit_settings.scale_length = 0.001")
    client = start_client(*headless_options, "--assets", tmp_path)
    client.run_script("bpy.context.scene.unit_settings.scale_length = 0.01")
    for source in (path, "local:Bracket"):
        assert client.call_tool("import", source=source)["bounds"]["size"] == approx([4, 4, 4])
    result = client.call_tool("import", source=path, unit="in")
    assert result["bounds"]["size"] == approx([4, 4, 4])
    assert "`unit` was not applied" in result["warnings"][0]


@pytest.mark.parametrize("extension", ["stl", "blend"])
@pytest.mark.version_independent
def test_unit_scales_a_file_that_declares_none(shared_headless_client, write_model, extension):
    client = shared_headless_client
    path = write_model("add_cube('Bracket', 2)\nscene.unit_settings.system = 'NONE'", extension)
    client.run_script("bpy.context.scene.unit_settings.scale_length = 0.001")
    assert client.call_tool("import", source=path)["bounds"]["max"] == approx([2] * 3)
    result = client.call_tool("import", source=path, unit="in")
    assert result["bounds"]["max"] == approx([50.8] * 3)
    assert "warnings" not in result
    assert "because `size` is set" in client.call_tool("import", source=path, unit="in", size=5)["warnings"][0]


@pytest.mark.version_independent
def test_open_option_adopts_the_frame_rate_of_a_model_file(write_model, start_client, headless_options):
    path = write_model("animate_rise(add_cube('Lift'))\nscene.render.fps = 25", "fbx")
    assert start_client(*headless_options, "--open", path).eval_script("bpy.context.scene.render.fps") == 25
