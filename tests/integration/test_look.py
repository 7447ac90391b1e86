"""blender_look: framing, shading, visibility, reference images and side effects."""

import itertools
import os
import sys
from pathlib import Path

import pytest
from pytest import approx
from support.client import run_command
from support.helpers import capture_preview
from support.images import PngImage, is_blue, is_green, is_magenta, is_red, is_white
from support.scenes import BOX_SCENE_PRELUDE, build_scene_script

ADD_ROOM = """add_box('Floor', ((0, 0, -0.2), (6, 4, 0))); add_box('Ceiling', ((0, 0, 2.6), (6, 4, 2.8)))
add_box('Walls', ((0, 0, 0), (6, 0.2, 2.6)), ((0, 3.8, 0), (6, 4, 2.6)), ((0, 0.2, 0), (0.2, 3.8, 2.6)),
    ((5.8, 0.2, 0), (6, 3.8, 2.6)), color=(0, 0, 1))
add_box('Sofa', ((2, 1.5, 0), (4, 2.5, 0.8)), color=(1, 0, 0))
"""
REMOVE_LIGHTING = "bpy.data.objects.remove(bpy.data.objects['Light']); bpy.context.scene.world = None\n"
USE_CYCLES = "scene = bpy.context.scene; scene.render.engine = 'CYCLES'; scene.cycles.use_denoising = False\n"
AXES_SCENE = build_scene_script("""
add_box('X', (3, 0, 0), color=(1, 0, 0)); add_box('Y', (0, 3, 0), color=(0, 1, 0))
add_box('Z', (0, 0, 3), color=(0, 0, 1))
""")
# In the front view, Wall occludes the left half of Target, and Post another eighth.
OCCLUSION_SCENE = build_scene_script("""
add_box('Target', color=(1, 0, 0)); add_box('Wall', (-2, -3, 0), (4, 1, 4), color=(0, 0, 1))
add_box('Post', (0.5, -3, 0), (0.25, 1, 4))
""")
# Evaluates to the state that blender_look may change temporarily.
DUMP_STATE = """
context, data = bpy.context, bpy.data
def dump_properties(struct):
    return [str(getattr(struct, prop.identifier)[:] if getattr(prop, 'is_array', 0) else getattr(struct, prop.identifier))
            for prop in struct.bl_rna.properties if prop.type not in ('POINTER', 'COLLECTION')]
spaces = [area.spaces[0] for screen in data.screens for area in screen.areas if area.type == 'VIEW_3D']
settings = [context.scene.render, *(space.shading for space in spaces), *(space.overlay for space in spaces)]
[
    [(obj.name, obj.select_get(), obj.hide_get(), obj.hide_viewport, obj.hide_render, obj.location, obj.color,
      obj.display_type) for obj in data.objects],
    list(map(len, (data.scenes, data.images, data.cameras, data.lights, data.worlds, data.materials, data.meshes))),
    context.scene.frame_current,
    [(material.name, material.diffuse_color) for material in data.materials],
    hash(str([dump_properties(struct) for struct in settings])),
]
"""


def preview_scene(client, script, **arguments):
    """Replace the scene by running BOX_SCENE_PRELUDE and `script`. Return the result and the image of blender_look."""
    client.run_script(BOX_SCENE_PRELUDE + script)
    return capture_preview(client, size=256, **arguments)


def find_center(image, predicate, *region):
    """Return the center (x, y) of the bounding box of the pixels that satisfy `predicate`."""
    left, top, right, bottom = image.find_bounds(predicate, *region)
    return (left + right) / 2, (top + bottom) / 2


# ---- Views and framing ----


def test_default_is_one_iso_view_framing_scene(client):
    client.run_script(build_scene_script("add_box('Far', (100, 50, 20), color=(1, 0, 0))"))
    assert client.call_tool("look") == {
        "views": [{"view": "iso"}],
        "target": [100, 50, 20],
        "width": approx(5, abs=0.1),
    }
    image = PngImage(client.image)
    left, top, right, bottom = image.find_bounds(is_red)
    assert (image.width, image.height) == (768, 576)
    assert 0.7 < (bottom - top) / 576 < 0.95
    assert ((left + right) / 2, (top + bottom) / 2) == approx((384, 288), abs=3)


def test_view_orientation(client):
    client.run_script(AXES_SCENE)
    for view, is_right_axis, is_up_axis in [
        ("front", is_red, is_blue),
        ("right", is_green, is_blue),
        ("top", is_red, is_green),
        ("90,0", is_green, is_blue),
    ]:
        _, image = capture_preview(client, views=view)
        right_x, right_y = find_center(image, is_right_axis)
        up_x, up_y = find_center(image, is_up_axis)
        assert right_x - up_x == approx(right_y - up_y, abs=2), view
        assert right_x - up_x > 100, view


def test_eye_and_target_give_interior_view(client):
    _, image = preview_scene(client, ADD_ROOM, eye=[0.6, 0.6, 1.6], target=[3, 2, 0.4], lens=24)
    assert is_red(image.center_pixel)
    assert image.measure_coverage(is_blue) > 0.1


def test_camera_name_selects_view(client):
    script = """bpy.ops.object.camera_add(location=(3, 2, 2.4)); bpy.context.object.name = 'Overhead'
bpy.context.scene.camera = None"""
    _, image = preview_scene(client, ADD_ROOM + script, views=["Overhead"])
    assert is_red(image.center_pixel)


def test_framing_ignores_ground_plane(client):
    script = "add_box('Crate', ((0, 0, 0), (2, 2, 2)), color=(1, 0, 0)); bpy.ops.mesh.primitive_plane_add(size=100)"
    _, image = preview_scene(client, script)
    assert image.measure_coverage(is_red) > 0.05


# glTF stores a flat-shaded solid with split vertices, so that all its edges are boundaries.
SPLIT_EDGES = "\nbpy.data.objects['Main'].modifiers.new('Split', 'EDGE_SPLIT')"
MODELS_WITH_SMALL_PART = {
    "door": ("((0, 0, 0), (0.9, 0.04, 2))", "((0.7, -0.05, 1), (0.82, 0, 1.03))"),
    "door in millimeters": ("((0, 0, 0), (900, 40, 2000))", "((700, -50, 1000), (820, 0, 1030))"),
    "table top": ("((0, 0, 0.72), (2, 1, 0.75))", "((1, 0.5, 0.75), (1.08, 0.58, 0.85))"),
    "table top at the origin": ("((0, 0, -0.02), (2, 1, 0))", "((1, 0.5, 0), (1.08, 0.58, 0.1))"),
    "cabinet with handle": ("((0, 0, 0), (1, 0.6, 2))", "((0.8, -0.03, 1), (0.83, 0, 1.1))"),
    "cabinet with content": ("((0, 0, 0), (1, 0.8, 2))", "((0.45, 0.35, 0), (0.55, 0.45, 0.1))"),
    "chair": (
        "((0, 0, 0), (0.5, 0.5, 0.45)), ((0, 0.45, 0.45), (0.5, 0.5, 1))",
        "((0.2, 0.2, 0.45), (0.25, 0.25, 0.5))",
    ),
    "building with door": ("((0, 0, 0), (12, 9, 7))", "((5, -0.05, 0), (6, 0.05, 2))"),
    "roof on a post": ("((0, 0, 1), (8, 8, 1.1))", "((3.9, 3.9, 0), (4.1, 4.1, 1))"),
}
ADD_CYCLORAMA = """
profile = [(-5, 0), (3, 0), (4.4, 0.6), (5, 2), (5, 8)]
mesh = bpy.data.meshes.new('Cyclorama')
vertices = [(x * {0}, y * {0}, z * {0}) for y, z in profile for x in (-6, 6)]
mesh.from_pydata(vertices, [], [(index, index + 1, index + 3, index + 2) for index in range(0, 8, 2)])
bpy.context.scene.collection.objects.link(bpy.data.objects.new('Cyclorama', mesh))
bpy.data.objects['Crate'].scale = [{0}] * 3
"""
ADD_DOME = "bpy.ops.mesh.primitive_uv_sphere_add(radius=40); bpy.ops.mesh.primitive_plane_add(size=70)"


@pytest.mark.version_independent
def test_framing_includes_main_part_of_model(headless_client):
    for name, (main_extents, part_extents) in MODELS_WITH_SMALL_PART.items():
        script = f"add_box('Main', {main_extents}, color=(1, 0, 0)); add_box('Part', {part_extents})" + SPLIT_EDGES
        result, image = preview_scene(headless_client, script)
        left, top, right, bottom = image.find_bounds(is_red)
        assert 0 < left < right < image.width and 0 < top < bottom < image.height, name
        assert "backdrops" not in result, name


@pytest.mark.version_independent
def test_backdrops_are_named_and_do_not_occlude_subject(headless_client):
    for script, arguments, expected_names in [
        ("add_box('Slab', ((-10, -10, -0.2), (10, 10, 0)))", {}, ["Slab"]),
        ("bpy.ops.mesh.primitive_plane_add(size=50)", {"frames": "1-9", "shading": "normals"}, ["Plane"]),
        (ADD_CYCLORAMA.format(1), {"views": "back"}, ["Cyclorama"]),
        (ADD_CYCLORAMA.format(0.1), {}, ["Cyclorama"]),
        (ADD_DOME, {}, ["Plane", "Sphere"]),
        (ADD_DOME, {"shading": "material"}, ["Plane", "Sphere"]),
    ]:
        crate_script = "add_box('Crate', ((-0.5, -0.5, 0), (0.5, 0.5, 1)), color=(1, 0, 0))\n"
        result, image = preview_scene(headless_client, crate_script + script, **arguments)
        assert result["backdrops"] == expected_names
        assert "frames" in arguments or image.measure_coverage(is_red) > 0.2, (script, arguments)


def test_framing_includes_wide_flat_instancer(client):
    script = """add_box('Post', ((0, 0, 0), (1, 1, 2))); rock = add_box('Rock', ((0, 0, 0), (1, 1, 1)), color=(1, 0, 0))
field = add_box('Field', ((-9, -9, 0), (9, 9, 0.1))); rock.parent, field.instance_type = field, 'VERTS'
field.show_instancer_for_viewport = False"""
    _, image = preview_scene(client, script, views=["top"])
    assert image.measure_coverage(is_red) > 0.004


def test_framing_handles_nan_location_and_empty_scene(client):
    client.run_script("bpy.data.objects['Cube'].location.x = float('nan')")
    assert "NaN" in client.call_tool("bounds")["objects"]["Cube"]["warning"]
    result, _ = capture_preview(client, objects="Cube")
    assert result["views"][0]["visible"] == 0
    _, image = preview_scene(client, "")
    assert image.center_pixel == approx((40, 40, 40), abs=3)


def test_clipped_camera_view_warns_about_clip_end(client):
    client.run_script("bpy.data.cameras['Camera'].clip_end = 2")
    result, _ = capture_preview(client, views=["camera"])
    assert "clip_end" in result["warnings"][0]


# ---- Contact sheets and annotations ----


def test_panels_share_scale_and_have_accurate_scale_bars(client):
    client.run_script(build_scene_script("add_box('Slab', size=(4, 2, 1), color=(1, 0, 0))"))
    result, image = capture_preview(client, views=["front", "left", "top", "back"], size=640)
    assert [view["view"] for view in result["views"]] == ["front", "left", "top", "back"]
    pixels_per_meter = 320 / (4 * 1.2)  # the longest side is 4 m, with a 10% margin at each end
    for (x, y), dimensions in zip([(0, 0), (0.5, 0), (0, 0.5), (0.5, 0.5)], [(4, 1), (2, 1), (4, 2), (4, 1)]):
        left, top, right, bottom = image.find_bounds(is_red, x, y, x + 0.5, y + 0.5)
        assert (right - left, bottom - top) == approx([length * pixels_per_meter for length in dimensions], abs=3)
        bar_left, _, bar_right, _ = image.find_bounds(is_white, x, y + 0.48, x + 0.115, y + 0.484)
        assert bar_right - bar_left == approx(pixels_per_meter, abs=1)


def test_panel_caption_depends_on_view(shared_headless_client):
    def capture_captions(*views):
        _, image = capture_preview(shared_headless_client, views=views, size=640)
        return [[row[left : left + 70] for row in image.rows[:19]] for left in (0, 320)]

    front, top = capture_captions("front", "top")
    assert front != top
    assert capture_captions("top", "front") == [top, front]
    short_pixel_count, long_pixel_count = (
        sum(map(is_white, itertools.chain(*caption))) for caption in capture_captions("0,0", "100,-10")
    )
    assert 0 < 1.5 * short_pixel_count < long_pixel_count


@pytest.mark.version_independent
def test_titles_and_scale_bars_do_not_cover_subject(headless_client):
    headless_client.run_script(
        build_scene_script("""
        add_box('Block', size=(4, 4, 3), color=(1, 0, 0))
        camera = bpy.data.cameras.new('Close')
        bpy.context.scene.camera = add('Close', camera, location=(0, -2.5, 0), rotation_euler=(radians(90), 0, 0))
    """)
    )
    for arguments, region in [({"size": 180}, (0, 0, 1, 1)), ({"size": 400, "frames": "1-2"}, (0, 0, 0.5, 1))]:
        _, image = capture_preview(headless_client, views="front", **arguments)
        left, top, right, bottom = image.find_bounds(is_red, *region)
        assert (right - left) / (bottom - top) == approx(4 / 3, abs=0.04)
        assert all(is_red(pixel) for row in image.rows[top + 2 : bottom - 2] for pixel in row[left + 2 : right - 2])
    _, image = capture_preview(headless_client, views="camera", frames="1-2", size=320)
    _, top, _, bottom = image.find_bounds(is_red, 0, 0, 0.02)
    assert bottom - top == 90  # the block fills the 160 x 90 px view


def test_frame_panels_show_motion(client):
    script = "insert_keyframes(add_box('A', color=(1, 0, 0)), 'location', f9=(0, 0, 4), f1=(0, 0, 0))"
    client.run_script(build_scene_script(script))
    result, image = capture_preview(client, views="front", frames=[1, 9], size=640)
    assert [view["frame"] for view in result["views"]] == [1, 9]
    _, first_y = find_center(image, is_red, 0, 0, 0.5)
    _, last_y = find_center(image, is_red, 0.5)
    assert first_y - last_y == approx((240 - 3 * 20) * 4 / 6, abs=3)  # a title, and two margins of 20 px


def test_long_frame_range_is_sampled(client):
    result, _ = capture_preview(client, frames="1-151", shading="wireframe", size=256)
    assert [view["frame"] for view in result["views"]] == list(range(1, 152, 10))


def test_labels_give_positions_of_visible_objects(client):
    script = """add_box('Left', ((-3, 0, 0), (-1, 1, 2))); add_box('Right', ((1, 0, 0), (3, 1, 2)))
add_box('Behind', ((1.5, 3, 0.5), (2, 4, 1)))"""
    result, _ = preview_scene(client, script, views=["front"], labels=True)
    labels = result["views"][0]["labels"]
    assert labels.keys() == {"Left", "Right"}
    assert labels["Left"][0] < 128 < labels["Right"][0]


# ---- Sections and visibility ----


def test_horizontal_section_gives_floor_plan(client):
    _, image = preview_scene(client, ADD_ROOM, views=["top"], section="z=1.2")
    assert is_red(image.center_pixel)
    row = image.rows[image.height // 2]
    run_colors = [row[x] for x in range(2, image.width - 2) if row[x - 1] != row[x] == row[x + 1] == row[x + 2]]
    assert len(run_colors) >= 5  # wall, floor, sofa, floor, wall
    assert run_colors[0] != row[2]  # the cross section of the wall is filled


def test_oblique_view_of_section_is_capped_and_clips_near_side(client):
    script = """add_box('Block', ((0, 0, 0), (2, 2, 2)), color=(0, 0, 1))
add_box('Lid', ((0, 0, 2), (2, 2, 2.1)), color=(1, 0, 0))"""
    result, image = preview_scene(client, script, views=["iso"], section="z=1", objects=["Block"])
    assert image.measure_coverage(is_red) == 0
    assert is_blue(image.center_pixel)
    assert result["views"][0]["visible"] == 1


def test_hide_excludes_object(client):
    _, image = preview_scene(client, ADD_ROOM, views=["top"], hide=["Ceiling"])
    assert is_red(image.center_pixel)


def test_armature_target_includes_child_meshes(client):
    script = "bpy.ops.object.armature_add(); add_box('Body', ((-1, -1, 0), (1, 1, 2))).parent = bpy.context.object"
    result, _ = preview_scene(client, script, objects=["Armature"])
    assert result["views"][0]["visible"] == 1


def test_blockers_are_sorted_by_occluded_area(client):
    client.run_script(OCCLUSION_SCENE)
    result, _ = capture_preview(client, objects="Target", views=["front", "back"])
    front, back = result["views"]
    assert (front["visible"], front["blockers"]) == (approx(3 / 8, abs=0.02), ["Wall", "Post"])
    assert back == {"view": "back", "visible": 1}


def test_out_of_frame_is_distinct_from_occlusion(client):
    script = """
        add_box('Sheet', (0, -1, 0), (2, 0.001, 2), color=(1, 0, 0))
        camera = bpy.data.cameras.new('Eye')
        camera.lens = camera.sensor_width = 36  # the frustum's width equals the distance
        bpy.context.scene.camera = add('Eye', camera, location=(5, -11, 0), rotation_euler=(radians(90), 0, 0))
    """
    client.run_script(build_scene_script(script))
    result, image = capture_preview(client, objects="Sheet", views="camera")
    half = approx(0.5, abs=0.02)
    (view,) = result["views"]
    assert (view["visible"], view["out_of_frame"]) == (half, half) and "blockers" not in view
    assert (image.width, image.height) == (320, 180)
    assert image.find_bounds(is_red) == approx((0, 58, 32, 122), abs=2)
    client.run_script("bpy.context.scene.camera.location.y = 11")
    result, _ = capture_preview(client, objects="Sheet", views="camera")
    assert result["views"][0]["out_of_frame"] == 1


def test_highlight_and_isolate(client):
    client.run_script(OCCLUSION_SCENE)
    _, image = capture_preview(client, objects="Target", views="front", highlight="Target")
    assert is_blue(image.get_pixel(0.4, 0.5)) and is_magenta(image.get_pixel(0.53, 0.5))

    client.run_script("bpy.data.objects['Target'].hide_set(True)")
    result, image = capture_preview(client, objects="Target", views="front")
    assert result["views"][0]["visible"] == 0
    assert "Hidden" in result["warnings"][0]
    assert image.find_bounds(is_red) is None

    result, image = capture_preview(client, objects="Target", views="front", isolate=True)
    assert result["views"][0]["visible"] == 1
    assert is_red(image.get_pixel(0.4, 0.5))
    assert image.find_bounds(is_blue) is None


def test_wire_display_object_is_solid_only_as_target(client):
    script = "add_box('A', color=(1, 0, 0)); add_box('Cutter', (0, -3, 0), (3, 1, 3), (0, 0, 1), display_type='WIRE')"
    client.run_script(build_scene_script(script))
    result, image = capture_preview(client, objects="A", views="front")
    assert result["views"] == [{"view": "front", "visible": 1}]
    assert is_red(image.center_pixel)
    _, image = capture_preview(client, objects="Cutter", views="front")
    assert is_blue(image.center_pixel)
    assert client.eval_script("bpy.data.objects['Cutter'].display_type") == "WIRE"
    assert client.call_tool("undo")["undone"]


# ---- Shading ----


def test_solid_material_xray_and_wireframe_shading(client):
    script = "bpy.data.materials['Target'].node_tree.nodes['Principled BSDF'].inputs[0].default_value = 0, 1, 0, 1"
    client.run_script(OCCLUSION_SCENE + script)
    solid, material, xray, wireframe = (
        capture_preview(client, objects="Target", views="front", shading=shading)[1]
        for shading in ("solid", "material", "xray", "wireframe")
    )
    assert is_green(solid.get_pixel(0.53, 0.5))
    assert is_green(material.get_pixel(0.53, 0.5))
    assert xray.get_pixel(0.4, 0.5)[1] > xray.get_pixel(0.1, 0.5)[1] + 10
    assert wireframe.find_bounds(is_white, 0.1, 0.3, 0.3, 0.7)[0] == approx(60, abs=1)
    assert not is_white(wireframe.get_pixel(0.4, 0.5))


def test_solid_shading_uses_base_color_and_restores_diffuse_color(client):
    material = "bpy.data.materials['Material']"
    client.run_script(f"{material}.node_tree.nodes['Principled BSDF'].inputs[0].default_value = 1, 0, 0, 1")
    _, image = capture_preview(client)
    assert is_red(image.get_pixel(0.45, 0.5))
    assert client.eval_script(f"{material}.diffuse_color") == [0.8, 0.8, 0.8, 1]


@pytest.mark.version_independent
def test_dark_material_is_brighter_than_background(headless_client):
    _, image = preview_scene(headless_client, "add_box('Tire', ((0, 0, 0), (1, 1, 1)), color=(0.04, 0.04, 0.04))")
    assert image.get_pixel(0.5, 0.3)[0] > image.get_pixel(0.02, 0.5)[0] + 20


def test_solid_shading_ignores_unlinked_shader_node(client):
    script = """tree = add_box('Crate', ((0, 0, 0), (1, 1, 1)), color=(0, 0, 1)).active_material.node_tree
tree.nodes.new('ShaderNodeBsdfPrincipled').inputs['Base Color'].default_value = 1, 0, 0, 1"""
    _, image = preview_scene(client, script, views=["front"])
    assert is_blue(image.center_pixel)


@pytest.mark.parametrize("operator", ["object.armature_add", "curve.primitive_bezier_circle_add"])
def test_objects_without_faces_are_drawn(client, operator):
    _, image = preview_scene(client, f"bpy.ops.{operator}()")
    assert len({pixel for row in image.rows[30:-40] for pixel in row[40:-40]}) > 1


# A 2 m square of points in the plane y = 0, red for x < 0 and green for x > 0. A blue box occludes its top right.
ADD_POINT_GRID = """
mesh = bpy.data.meshes.new('Scan')
mesh.from_pydata([(x / 20, 0, z / 20) for x in range(-20, 21) for z in range(-20, 21)], [], [])
attribute = mesh.color_attributes.new('Col', 'BYTE_COLOR', 'POINT')
for vertex, value in zip(mesh.vertices, attribute.data):
    value.color = (1, 0, 0, 1) if vertex.co.x < 0 else (0, 1, 0, 1)
scan = bpy.data.objects.new('Scan', mesh)
bpy.context.scene.collection.objects.link(scan)
add_box('Screen', ((0, -1, 0), (1.02, -0.9, 1.02)), color=(0, 0, 1))
"""
CONVERT_TO_POINT_CLOUD = """
scan.select_set(True)
bpy.context.view_layer.objects.active = scan
bpy.ops.object.convert(target='POINTCLOUD')
"""


@pytest.mark.parametrize("conversion", ["", CONVERT_TO_POINT_CLOUD], ids=["loose vertices", "point cloud object"])
def test_points_are_drawn_in_their_colors(client, conversion):
    client.run_script(BOX_SCENE_PRELUDE + USE_CYCLES + ADD_POINT_GRID + conversion)
    for shading in ("solid", "material", "rendered", "normals", "wireframe"):
        _, image = capture_preview(client, views="front", shading=shading, size=160)
        assert image.find_bounds(is_red) == approx((30, 10, 78, 110), abs=3), shading
        expected_top = 10 if shading == "wireframe" else 61
        assert image.find_bounds(is_green, 0.52, 0, 0.8)[1] == approx(expected_top, abs=3), shading
    result, _ = capture_preview(client, objects="Scan", views="front", shading="depth", labels=True)
    assert result["views"][0]["visible"] == approx(0.75, abs=0.03)
    assert "Scan" in result["views"][0]["labels"] and "warnings" not in result
    _, image = capture_preview(client, views="60,0", section="x=-0.01")
    assert image.find_bounds(is_red) and not image.find_bounds(is_green, bottom=0.8)


def test_solid_shading_shows_vertex_colors_only_where_material_reads_them(client):
    script = """
for name, x, domain in (('Corner', 0, 'CORNER'), ('Point', 2, 'POINT'), ('Unread', 4, 'POINT')):
    obj = add_box(name, ((x, 0, 0), (x + 2, 1, 3)), color=(0, 0, 1))
    mesh = obj.data
    mesh.color_attributes.new('Mask', 'FLOAT_COLOR', 'POINT')
    attribute = mesh.color_attributes.new('Paint', 'FLOAT_COLOR', domain)
    vertices = mesh.vertices if domain == 'POINT' else [mesh.vertices[loop.vertex_index] for loop in mesh.loops]
    for vertex, value in zip(vertices, attribute.data):
        value.color = (1, 0, 0, 1) if vertex.co.z else (0, 1, 0, 1)
    if name != 'Unread':
        tree = obj.active_material.node_tree
        node = tree.nodes.new('ShaderNodeVertexColor')
        node.layer_name = 'Paint'
        tree.links.new(node.outputs['Color'], tree.nodes['Principled BSDF'].inputs['Base Color'])
"""
    _, image = preview_scene(client, script, views="front")
    for x in (0.2, 0.5):
        assert is_red(image.get_pixel(x, 0.25)) and is_green(image.get_pixel(x, 0.75))
    assert is_blue(image.get_pixel(0.8, 0.25))


def test_solid_color_follows_reloaded_texture(headless_client):
    write_texture = """
source = bpy.data.images.new('Source', 1, 1)
source.pixels = args['color']
source.save(filepath=args['path'])
"""
    path = str(headless_client.home_directory / "paint.png")
    headless_client.run_script(write_texture, args={"color": [1, 0, 0, 1], "path": path})
    headless_client.run_script(f"""
        tree = bpy.data.materials['Material'].node_tree
        node = tree.nodes.new('ShaderNodeTexImage')
        node.image = bpy.data.images.load({path!r})
        tree.links.new(node.outputs[0], tree.nodes['Principled BSDF'].inputs[0])
    """)
    assert is_red(capture_preview(headless_client, size=64)[1].get_pixel(0.45, 0.5))
    headless_client.run_script(write_texture, args={"color": [0, 1, 0, 1], "path": path})
    capture_preview(headless_client, size=64)  # caches the old pixels under the new file stamp
    headless_client.run_script("bpy.data.images['paint.png'].reload()")
    assert is_green(capture_preview(headless_client, size=64)[1].get_pixel(0.45, 0.5))


def test_normals_and_depth_shading(client):
    script = "add_box('Near', ((-3, 0, 0), (-1, 1, 2))); add_box('Far', ((1, 5, 0), (3, 6, 2)))"
    _, normals = preview_scene(client, script, views=["front"], shading="normals")
    assert normals.get_pixel(0.25, 0.5) == approx((128, 0, 128), abs=1)
    _, depth = capture_preview(client, views=["front"], shading="depth", size=256)
    assert depth.get_pixel(0.25, 0.5)[0] > depth.get_pixel(0.75, 0.5)[0] > depth.center_pixel[0]


def test_light_argument_sets_light_direction(client):
    _, image = preview_scene(client, "bpy.ops.mesh.primitive_uv_sphere_add()", views=["front"], light="90,0")
    assert image.get_pixel(0.7, 0.5)[0] > image.get_pixel(0.3, 0.5)[0] + 100


def test_rendered_shading_uses_scene_lighting(client):
    client.run_script(USE_CYCLES)
    result, _ = capture_preview(client, views=["camera"], shading="rendered", size=128)
    assert result["views"][0]["exposure"]["black"] < 0.5
    client.run_script(REMOVE_LIGHTING)
    result, _ = capture_preview(client, views=["camera"], shading="rendered", size=128)
    assert result["views"][0]["exposure"]["black"] > 0.99
    assert "light" in result["warnings"][0]


def test_black_render_warns_about_lighting(client):
    client.run_script(USE_CYCLES + "scene.world = None; bpy.data.objects['Light'].location = 0, 0, 0")
    result = client.call_tool("render", percent=4, samples=1)
    assert result["exposure"]["black"] > 0.99
    assert "'Light' is inside 'Cube'" in result["warnings"][0]


# A box that a point light illuminates from the side of the camera, under a black world.
LIT_SCENE = build_scene_script(
    USE_CYCLES
    + """
scene.world = None
scene.view_settings.exposure = 0
box = add_box('Box', color=(0.8, 0.8, 0.8))
light = add('Lamp', bpy.data.lights.new('Lamp', 'POINT'), location=(0, -4, 3))
light.data.energy = 500
camera = scene.camera = add('Eye', bpy.data.cameras.new('Eye'), location=(0, -9, 0), rotation_euler=(radians(90), 0, 0))
"""
)
BLACK_IMAGE_CAUSES = {
    "add_box('Shade', (0, -4, 3), (1, 1, 1), hide_viewport=True)": "the light 'Lamp' is inside 'Shade'",
    "add_box('Booth', (0, -9, 0))": "the light 'Lamp' cannot reach the camera, which is inside 'Booth'",
    "add_box('Roof', (0, 0, 2), (50, 50, 0.1))": "the light 'Lamp' is blocked by 'Roof'",
    "bpy.data.objects.remove(light)": "the scene has no light",
    "light.hide_render = True": "lights are hidden from the render: 'Lamp'",
    "light.data.energy = 0.01": "the light 'Lamp' is too weak, with energy 0.01",
    "light.data.type = 'SPOT'; light.rotation_euler.x = pi": "the light 'Lamp' points away from the surfaces in view",
    "light.location = 0, 4, 0": "the light 'Lamp' is behind the surfaces in view",
    "camera.data.clip_end = 2": "beyond the camera's clip_end of 2",
    "camera.rotation_euler.z = pi": "points away from all visible objects",
    "scene.view_settings.exposure = -15": "view_settings.exposure is -15",
}


@pytest.mark.version_independent
def test_black_image_names_only_its_cause(headless_client):
    def get_warnings(script):
        headless_client.run_script(LIT_SCENE + "from math import pi\n" + script)
        return capture_preview(headless_client, views="camera", shading="rendered", size=64)[0].get("warnings")

    for script, expected_cause in BLACK_IMAGE_CAUSES.items():
        (warning,) = get_warnings(script)
        assert expected_cause in warning
        assert ";" not in warning.removesuffix("; the world gives no light.")
    assert get_warnings("box.scale = 0.3, 0.3, 0.3") is None  # a small lit subject on a black background
    emission_script = """box.scale = 0.3, 0.3, 0.3; bpy.data.objects.remove(light)
inputs = box.active_material.node_tree.nodes['Principled BSDF'].inputs
inputs['Emission Color'].default_value, inputs['Emission Strength'].default_value = (1, 1, 1, 1), 1"""
    assert get_warnings(emission_script) is None


@pytest.mark.blender5
def test_sequencer_renders_without_camera(client):
    script = (
        "bpy.context.scene.sequence_editor_create().strips.new_effect('S', 'COLOR', 1, 1, length=9).color = 1, 0, 0"
    )
    client.run_script(BOX_SCENE_PRELUDE + script)
    client.call_tool("render", percent=4)
    assert is_red(PngImage(client.image).center_pixel)


def test_uv_view_draws_layout_over_texture(client):
    client.run_script("""
        tree = bpy.data.materials['Material'].node_tree; node = tree.nodes.new('ShaderNodeTexImage')
        node.image = bpy.data.images.new('Skin', 8, 8); node.image.generated_color = 0, 0, 1, 1
        tree.links.new(node.outputs[0], tree.nodes['Principled BSDF'].inputs[0])
    """)
    result, image = capture_preview(client, views=["uv"], objects=["Cube"], size=256)
    assert result["views"] == [{"view": "uv", "texture": "Skin"}]
    assert is_blue(image.get_pixel(0.05, 0.05))
    left, _, right, _ = image.find_bounds(lambda pixel: pixel[0] > 200)
    assert (left, right) == approx((32, 224), abs=2)  # the default cube's UVs span u = 1/8 to 7/8


@pytest.mark.skipif(sys.platform != "linux", reason="disables the OpenGL driver with a variable that only Linux reads")
def test_software_rasterizer_is_fallback_without_opengl(start_client, headless_options):
    client = start_client(*headless_options, __EGL_VENDOR_LIBRARY_FILENAMES=os.devnull)
    client.run_script(AXES_SCENE)
    result, image = capture_preview(client, views="front")
    assert "no OpenGL" in result["warnings"][0]
    assert find_center(image, is_red)[0] > find_center(image, is_blue)[0] + 100


# ---- Reference images ----


def test_silhouette_match_with_reference_image(client, tmp_path):
    gray_expressions = {
        "uniform": "1",
        "gradient": "0.5 + y / 240",
        "vignette": "1 - math.dist((x, y), (60, 60)) ** 2 / 20_000",
    }

    def measure_match(height, reference_path):
        script = f"add_box('Post', ((0, 0, 0), (1, 1, {height})))"
        result, _ = preview_scene(client, script, views=["front"], image=reference_path)
        return result["views"][0]["match"]

    for background, gray_expression in gray_expressions.items():
        path = str(tmp_path / f"{background}.png")
        client.run_script(f"""
            image = bpy.data.images.new('Reference', 120, 120)
            image.pixels = [channel for y in range(120) for x in range(120) for channel in
                            ((0.3, 0.1, 0, 1) if 45 <= x < 75 and 20 <= y < 80 else (*[{gray_expression}] * 3, 1))]
            image.save(filepath={path!r})
        """)
        assert measure_match(2, path) > 0.9, background
        assert measure_match(1, path) < 0.7, background


def test_reference_without_plain_background_has_no_match(client):
    client.run_script("bpy.data.images.new('Grid', 256, 256).generated_type = 'COLOR_GRID'")
    result, _ = capture_preview(client, views=["front"], image="Grid", size=256)
    assert "match" not in result["views"][0]
    assert "plain background" in result["warnings"][0]


# ---- Side effects, errors and output files ----


def test_look_leaves_scene_and_undo_stack_unchanged(client, tmp_path):
    client.run_script(
        OCCLUSION_SCENE + "insert_keyframes(bpy.data.objects['Wall'], 'location', f1=(0, 0, 0), f5=(1, 1, 1))"
    )
    client.run_script("""
        objects = bpy.data.objects
        objects['Wall'].location.z = 3; objects['Post'].hide_viewport = objects['Target'].hide_render = True
    """)
    initial_state = client.eval_script(DUMP_STATE)
    client.call_tool("save", path=str(tmp_path / "scene.blend"))
    capture_preview(client, objects="Post", isolate=True, frames="2-3", shading="xray", highlight="Wall")
    capture_preview(client)
    assert "no camera" in client.expect_tool_error("look", views=["top", "camera"], frames="4")
    capture_preview(client, section="z=0", labels=True, hide="Wall", views=["top", "iso"])
    assert client.eval_script(DUMP_STATE) == initial_state
    assert not client.call_tool("state")["unsaved"]
    assert client.call_tool("undo")["undone"]
    client.call_tool("undo", redo=True)
    assert client.eval_script(DUMP_STATE) == initial_state


def test_look_shows_and_preserves_unkeyed_edits(client):
    client.run_script(build_scene_script("insert_keyframes(add_box('A', color=(1, 0, 0)), 'location', f1=(0, 0, 0))"))
    client.run_script("bpy.data.objects['A'].location.z = 30")
    _, image = capture_preview(client, objects="A", isolate=True)
    assert is_red(image.get_pixel(0.5, 0.4))
    assert client.get_bounds("A")[2] == 29


@pytest.mark.parametrize(
    ("arguments", "phrases"),
    [
        pytest.param({"views": "window"}, ["`views`", "'window'", "no window"], id="window view in background mode"),
        pytest.param({"views": "above"}, ["`views`", "'above'", "azimuth"], id="unknown view"),
        pytest.param(
            {"views": [f"{azimuth},0" for azimuth in range(17)]},
            ["`views`", "at most 16", "got 17"],
            id="too many panels",
        ),
        pytest.param({"size": 2000}, ["`size`", "between 64 and 1,500", "got 2000"], id="size out of range"),
        pytest.param(
            {"eye": [5, 5, 5], "lens": 9000}, ["`lens`", "between 1 and 5,000", "got 9000"], id="lens out of range"
        ),
        pytest.param({"target": [0, 0, 0]}, ["`target` needs `eye`"], id="target without eye"),
        pytest.param({"section": "w=1"}, ["`section`", "'w=1'"], id="invalid section"),
    ],
)
def test_invalid_argument_is_rejected(shared_headless_client, arguments, phrases):
    error = shared_headless_client.expect_tool_error("look", **arguments)
    for phrase in ["Nothing ran", *phrases]:
        assert phrase in error


def test_unwritable_image_directory_falls_back_to_temporary_directory(start_client, headless_options, tmp_path):
    (tmp_path / "file").touch()
    client = start_client(*headless_options, "--pictures", "file/pictures", TMPDIR=str(tmp_path))
    result = client.run_script("bpy.ops.mesh.primitive_cone_add()", look=True)
    assert result["changes"]["added"] == ["Cone"]
    assert "file/pictures" in result["warnings"][-1]
    assert Path(result["picture"]).read_bytes().startswith(b"\x89PNG")


def test_call_command_writes_image_file(tmp_path, headless_options):
    completed = run_command(tmp_path, *headless_options, "call", "look", '{"size": 100}', TMPDIR=str(tmp_path))
    image_path = Path(completed.stdout.splitlines()[-1])
    assert PngImage(image_path.read_bytes()).width == 100
