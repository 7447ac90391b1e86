"""blender_look: zoom, ghosts, dimensions, files, poses and render devices."""

import math
import os
import re
import struct
from xml.etree import ElementTree

import pytest
from pytest import approx
from support.helpers import capture_preview
from support.images import is_blue, is_red
from support.scenes import BOX_SCENE_PRELUDE

SVG = "{http://www.w3.org/2000/svg}"
USE_MILLIMETERS = "bpy.context.scene.unit_settings.scale_length = 0.001\n"


def read_polylines(path, style, name=None, view_index=0):
    """Return the polylines of the class `style` in one view of an SVG, in millimeters from its center, with y up."""
    polylines = []
    view = ElementTree.parse(path).findall(SVG + "g")[view_index]
    for element in view.iter(SVG + "path"):
        if element.get("class") == style and name in (None, element.findtext(SVG + "title")):
            for command in element.get("d").split("M")[1:]:
                polylines.append([(float(x), -float(y)) for x, y in re.findall(r"([^ ,]+),([^ Z]+)", command)])
    return polylines


def measure_length(polylines):
    return sum(math.dist(*segment) for points in polylines for segment in zip(points, points[1:]))


def read_texts(path, view_index=None):
    root = ElementTree.parse(path).getroot()
    parent = root if view_index is None else root.findall(SVG + "g")[view_index]
    return [element.text for element in parent.iter(SVG + "text")]


def test_zoom_shows_width_around_target_and_is_reproducible(shared_headless_client):
    client = shared_headless_client
    client.run_script(BOX_SCENE_PRELUDE + "add_box('Rod', ((20, 0, 0), (22, 1, 30)), color=(1, 0, 0))")
    result, image = capture_preview(client, views="front", target=[20, 0, 15], width=8, size=128)
    assert (result["target"], result["width"]) == ([20, 0, 15], 8)
    assert image.find_bounds(is_red) == approx((64, 0, 96, 96), abs=1.5)
    result, framed = capture_preview(client, size=128)
    _, repeated = capture_preview(client, target=result["target"], width=result["width"], size=128)
    assert repeated.find_bounds(is_red) == approx(framed.find_bounds(is_red), abs=1)


def test_camera_pose_reproduces_its_view(shared_headless_client):
    client = shared_headless_client
    client.run_script("render = bpy.context.scene.render; render.resolution_x, render.resolution_y = 400, 300")
    result, expected = capture_preview(client, views="camera", shading="normals", size=96)
    (pose,) = result["views"]
    assert (pose["eye"], pose["lens"]) == (approx([7.359, -6.926, 4.958], abs=0.001), 50)
    del pose["view"]
    _, actual = capture_preview(client, shading="normals", size=96, **pose)
    assert actual.find_bounds(is_blue) == approx(expected.find_bounds(is_blue), abs=1)


@pytest.mark.version_independent
def test_repeated_fields_are_stated_once(shared_headless_client):
    client = shared_headless_client
    client.run_script(
        BOX_SCENE_PRELUDE
        + """add_box('Part', ((0, 0, 0), (1, 1, 1)))
shutter = add_box('Shutter', ((-1, -2, -1), (2, -1, 2)))
for frame, x in (4, 9), (5, 0):
    shutter.location.x = x
    shutter.keyframe_insert('location', frame=frame)"""
    )
    result = client.call_tool("look", objects="Part", views="front", frames="2-5", shading="depth", size=128)
    assert result["defaults"] == {"view": "front", "visible": 1}
    assert result["views"] == [
        {"frame": 2},
        {"frame": 3},
        {"frame": 4},
        {"frame": 5, "visible": 0, "blockers": ["Shutter"]},
    ]


def test_ghost_reveals_interior_and_blocks_nothing(shared_headless_client):
    client = shared_headless_client
    client.run_script(
        BOX_SCENE_PRELUDE
        + "add_box('Case', ((-3, -3, -3), (3, 3, 3)), color=(0, 0, 1))\n"
        + "add_box('Motor', ((-1, -1, -1), (1, 1, 1)), color=(1, 0, 0))"
    )
    _, image = capture_preview(client, views="front", ghost="Case", size=128)
    red, green, blue = image.center_pixel
    assert red > 1.3 * max(green, blue)
    red, _, blue = image.get_pixel(0.5, 0.2)
    assert blue > red + 20
    result = client.call_tool("look", objects="Motor", ghost="Case", size=64)
    assert result["views"] == [{"view": "iso", "visible": 1}]
    assert "warnings" not in client.call_tool("look", objects="Case", ghost="*", section="x=0", size=64)
    assert is_blue(capture_preview(client, views="front", size=64)[1].center_pixel)


@pytest.mark.version_independent
def test_svg_has_only_visible_lines_at_true_size(shared_headless_client, tmp_path):
    client = shared_headless_client
    path = tmp_path / "drawing.svg"
    client.run_script(
        BOX_SCENE_PRELUDE
        + USE_MILLIMETERS
        + "add_box('Near', ((0, 0, 0), (40, 5, 20))); add_box('Far', ((30, 10, 5), (60, 15, 15)))"
    )
    result = client.call_tool("look", views="front", path=str(path), scale=2, size=64)
    assert (result["path"], result["scale"]) == (str(path), "2:1")
    root = ElementTree.parse(path).getroot()
    assert (root.get("width"), root.get("height"), root.get("viewBox")) == ("297mm", "210mm", "0 0 297 210")
    assert "Scale 2:1. Dimensions in mm." in read_texts(path)
    assert measure_length(read_polylines(path, "edge", "Near")) == approx(2 * 120, abs=0.01)
    assert measure_length(read_polylines(path, "edge", "Far")) == approx(2 * (20 + 10 + 20), abs=0.01)
    client.call_tool("look", views="front", ghost="Near", path=str(path), scale=1, size=64)
    assert measure_length(read_polylines(path, "edge")) == approx(80, abs=0.01)
    assert measure_length(read_polylines(path, "ghost")) == approx(120, abs=0.01)
    client.call_tool("look", views="front", target=[60, 0, 10], width=20, path=str(path), scale=1, size=64)
    assert measure_length(read_polylines(path, "edge")) == approx(30, abs=0.01)
    # In a true isometric view, nine edges of a cube are visible, each foreshortened to sqrt(2 / 3).
    client.run_script(BOX_SCENE_PRELUDE + "add_box('Cube', ((0, 0, 0), (30, 30, 30)))")
    client.call_tool("look", views="45,35.26439", path=str(path), scale=1, size=64)
    assert measure_length(read_polylines(path, "edge")) == approx(9 * 30 * math.sqrt(2 / 3), abs=0.01)


@pytest.mark.version_independent
def test_svg_draws_silhouettes_and_ramps_but_no_facets(shared_headless_client, tmp_path):
    client = shared_headless_client
    path = tmp_path / "drawing.svg"
    client.run_script(BOX_SCENE_PRELUDE + USE_MILLIMETERS + "bpy.ops.mesh.primitive_cylinder_add(radius=10, depth=30)")
    client.call_tool("look", views=["front", "top"], path=str(path), scale=1, size=64)
    assert measure_length(read_polylines(path, "edge")) == approx(2 * 20 + 2 * 30, abs=0.02)
    assert measure_length(read_polylines(path, "edge", view_index=1)) == approx(640 * math.sin(math.pi / 32), abs=0.02)
    client.run_script(
        BOX_SCENE_PRELUDE
        + """points = [(x, y, z) for x, z in ((0, 0), (40, 0), (43, 0.5)) for y in (0, 10)]
add_box('Ramp').data.from_pydata(points, [], [(0, 2, 3, 1), (2, 4, 5, 3)])"""
    )
    client.call_tool("look", views="top", path=str(path), scale=1, size=64)
    assert measure_length(read_polylines(path, "edge")) == approx(2 * 43 + 3 * 10, abs=0.01)


def test_svg_section_is_closed_and_hides_interior(shared_headless_client, tmp_path):
    client = shared_headless_client
    path = tmp_path / "drawing.svg"
    name = '</title><a>&"\x01'
    client.run_script(
        BOX_SCENE_PRELUDE
        + USE_MILLIMETERS
        + f"add_box({name!r}, ((0, 0, 0), (60, 40, 20))); add_box('Buried', ((5, 5, 1), (9, 9, 2)))"
    )
    client.call_tool("look", section="z=10", labels=True, path=str(path), scale=1, size=128)
    (loop,) = read_polylines(path, "section", '</title><a>&" ')
    assert loop[0] == loop[-1] and measure_length([loop]) == approx(200, abs=0.01)
    assert not read_polylines(path, "edge")
    assert {'</title><a>&" ', "top, section z=10"} <= set(read_texts(path))


@pytest.mark.version_independent
def test_dimensions_are_measured_in_views_that_show_true_length(shared_headless_client, tmp_path):
    client = shared_headless_client
    path = tmp_path / "drawing.svg"
    client.run_script(BOX_SCENE_PRELUDE + USE_MILLIMETERS + "add_box('Block', ((0, 0, 0), (60, 40, 20)))")
    dimensions = [[0, 0, 0, 60, 0, 0], [0, 0, 0, 0, 40, 0], [0, 0, 0, 0, 0, 20], [2, 2, 0, 2.2, 2, 0]]
    result = client.call_tool("look", views=["top", "right"], dimensions=dimensions, path=str(path), size=256)
    assert (result["dimensions"], result["unit"]) == ([60, 40, 20, 0.2], "mm") and "warnings" not in result
    assert set(read_texts(path, 0)) == {"60", "40", "0.2", "top"}
    assert set(read_texts(path, 1)) == {"40", "20", "right"}
    result, image = capture_preview(client, views="front", dimensions=dimensions[:2], shading="depth")
    assert "indices [1] are not drawn" in result["warnings"][0]
    left, _, right, _ = image.find_bounds(lambda pixel: pixel == (60, 220, 255))
    assert right - left == approx(60 / result["width"] * image.width, abs=2)
    # Dimensions that share one line get separate positions.
    client.call_tool("look", views="top", dimensions=[[0, 0, 0, 50 + x, 0, 0] for x in range(5)], path=str(path))
    texts = ElementTree.parse(path).iter(SVG + "text")
    positions = [(float(text.get("x")), float(text.get("y"))) for text in texts if text.text.isdigit()]
    assert len(positions) == 5
    assert all(math.dist(a, b) > 4 for index, a in enumerate(positions) for b in positions[:index])


@pytest.mark.version_independent
def test_svg_labels_are_stacked_beside_the_view(shared_headless_client, tmp_path):
    path = tmp_path / "drawing.svg"
    shared_headless_client.run_script(
        BOX_SCENE_PRELUDE
        + "add_box('Ground', ((-90, -90, -1), (90, 90, 0)))\n"
        + "for x in range(12): add_box(f'Part {x}', ((x, 0, 0), (x + 0.9, 1, 1)))"
    )
    shared_headless_client.call_tool("look", views="top", labels=True, shading="depth", path=str(path))
    assert set(read_texts(path, 0)) == {"top", *(f"Part {x}" for x in range(12))}
    positions = [max(line, key=lambda point: abs(point[0])) for line in read_polylines(path, "leader")]
    assert min(abs(x) for x, _ in positions) > max(x for line in read_polylines(path, "edge") for x, _ in line)
    assert all(math.dist(a, b) > 3 for index, a in enumerate(positions) for b in positions[:index])


@pytest.mark.version_independent
def test_oversized_image_loses_low_bits_before_resolution(shared_headless_client):
    client = shared_headless_client
    # 3 bits of noise in each of 1100 * 619 * 3 samples are 766,000 bytes, and the limit is 690,000.
    for level_count, is_reduced in (8, False), (256, True):
        client.run_script(f"""
            import numpy
            pixels = numpy.ones((1100 * 619, 4), 'f4')
            pixels[:, :3] = numpy.random.default_rng(0).integers({level_count}, size=(len(pixels), 3)) / 255
            bpy.data.images.new('Noise {level_count}', 1100, 619).pixels.foreach_set(pixels.ravel())
        """)
        result = client.call_tool("look", image=f"Noise {level_count}", size=1100)
        (width,) = struct.unpack(">I", client.image[16:20])
        assert (width < 1100) == is_reduced == (f"reduced to {width} px" in str(result.get("warnings")))


@pytest.mark.version_independent
def test_blocker_below_the_rounding_of_visible_is_omitted(shared_headless_client):
    client = shared_headless_client
    for side, expected in (0.012, {"visible": 1}), (0.5, {"visible": approx(0.75, abs=0.01), "blockers": ["Screen"]}):
        client.run_script(
            BOX_SCENE_PRELUDE
            + f"add_box('Part', ((0, 0, 0), (1, 1, 1))); add_box('Screen', ((0, -2, 0), ({side}, -1, {side})))"
        )
        result = client.call_tool("look", objects="Part", views="front", shading="depth", size=64)
        assert result["views"] == [{"view": "front", **expected}]


@pytest.mark.version_independent
def test_svg_scale_follows_scene_units(shared_headless_client, tmp_path):
    client = shared_headless_client
    path = tmp_path / "drawing.svg"
    for length, settings, scale, text, paper_length in (
        (0.06, "", "2:1", "60", 120),
        (8, "", "1:50", "8", 160),
        (0.1016, "units.system = 'IMPERIAL'; units.length_unit = 'INCHES'", "2:1", "4", 203.2),
    ):
        client.run_script(
            f"{BOX_SCENE_PRELUDE}add_box('Bar', ((0, 0, 0), ({length}, {length / 9}, {length / 9})))\n"
            f"units = bpy.context.scene.unit_settings\n{settings}"
        )
        result = client.call_tool("look", views="top", dimensions=[[0, 0, 0, length, 0, 0]], path=str(path), size=64)
        assert result["scale"] == scale and text in read_texts(path)
        assert max(x for line in read_polylines(path, "edge") for x, _ in line) == approx(paper_length / 2, abs=0.01)


@pytest.mark.version_independent
def test_path_replaces_only_own_unchanged_file(shared_headless_client, tmp_path):
    client = shared_headless_client
    path = tmp_path / "new" / "view.png"
    for view in ("iso", "top"):
        client.call_tool("look", views=view, path=str(path), size=64)
        assert path.read_bytes() == client.image
    path.write_text("edited")
    assert "exists" in client.expect_tool_error("look", path=str(path))
    assert path.read_text() == "edited" and os.listdir(path.parent) == ["view.png"]
    assert "Could not write" in client.expect_tool_error("look", path=str(path / "inner.png"), size=64)
    client.run_script("bpy.ops.rigidbody.object_add()")  # other frames are then drawn by a worker
    path = tmp_path / "falling.svg"
    client.call_tool("look", path=str(path), shading="depth", size=64)
    result = client.call_tool("look", frames=["2", "9"], path=str(path), shading="depth", size=64)
    assert result["path"] == str(path) and "iso, frame 9" in read_texts(path)


@pytest.mark.version_independent
def test_invalid_drawing_arguments_write_nothing(shared_headless_client, tmp_path):
    path = str(tmp_path / "drawing.svg")
    for arguments, expected in (
        ({"path": path + ".pdf"}, ".png or .svg"),
        ({"path": path, "views": "camera"}, "orthographic"),
        ({"path": path, "scale": 100, "size": 64}, "needs a page of"),
        ({"scale": 1}, "ends with .svg"),
        ({"width": -1}, "`width` must be between"),
        ({"width": 1, "eye": [5, 5, 5]}, "orthographic"),
        ({"dimensions": [0, 0, 0, 1]}, "got [0, 0, 0, 1]"),
        ({"dimensions": [[[0, 0, 0], [1, 0, 0]]]}, "arrays of numbers"),
        ({"dimensions": [[1, 1, 1, 1, 1, 1]]}, "two different points"),
        ({"dimensions": [[0, 0, 0, 1, 1, 1]] * 41}, "at most 40"),
    ):
        assert expected in shared_headless_client.expect_tool_error("look", **arguments)
    shared_headless_client.run_script("bpy.ops.mesh.primitive_grid_add(x_subdivisions=500, y_subdivisions=500)")
    assert "at most 500,000 triangles" in shared_headless_client.expect_tool_error("look", path=path)
    assert not os.listdir(tmp_path)


@pytest.mark.version_independent
def test_read_only_server_refuses_path_and_show(start_client, headless_options, tmp_path):
    client = start_client(*headless_options, "--read-only")
    assert "--read-only" in client.expect_tool_error("look", show=True)
    assert "--read-only" in client.expect_tool_error("look", path=str(tmp_path / "view.png"))
    assert not (tmp_path / "view.png").exists()


@pytest.mark.version_independent
def test_show_without_window_warns(shared_headless_client):
    assert "no 3D viewport" in shared_headless_client.call_tool("look", show=True, size=64)["warnings"][0]


READ_GPU_NAME = """
import gpu
scene = bpy.data.scenes.new('Probe')
scene.render.engine = 'BLENDER_WORKBENCH'
scene.render.resolution_percentage = 1
scene.camera = bpy.data.objects['Camera']
bpy.ops.render.render(scene=scene.name)
gpu.platform.renderer_get()
"""


def test_rendered_preview_avoids_gpu_kernels_and_software_eevee(headless_client):
    client = headless_client
    client.run_script("""
scene = bpy.context.scene
scene.cycles.device = 'GPU'
scene.cycles.use_denoising = False
rendered_settings = []
def record_settings(scene, *_):
    rendered_settings.append([scene.render.engine, scene.cycles.device])
bpy.app.handlers.frame_change_post.append(record_settings)
""")
    original_engine = client.eval_script("bpy.context.scene.render.engine")
    result, _ = capture_preview(client, shading="rendered", frames="2", size=64)
    engine, device = client.eval_script("max(rendered_settings, key=lambda settings: settings[1] == 'CPU')")
    client.run_script("bpy.app.handlers.frame_change_post.remove(record_settings)")
    assert device == "CPU"
    is_software = "llvmpipe" in client.eval_script(READ_GPU_NAME)
    assert (engine == "CYCLES") == is_software
    assert ("Cycles" in str(result.get("warnings"))) == (engine == "CYCLES")
    assert "warnings" not in client.call_tool("look", shading="rendered", size=64)
    assert client.eval_script("[bpy.context.scene.render.engine, bpy.context.scene.cycles.device]") == [
        original_engine,
        "GPU",
    ]


@pytest.mark.version_independent
def test_many_small_objects_are_rasterized_in_their_colors(shared_headless_client):
    client = shared_headless_client
    client.run_script(
        BOX_SCENE_PRELUDE
        + """tile = add_box('Tile', ((0, 0, 0), (1, 1, 1)), color=(1, 0, 0))
blue = add_box('Sample', color=(0, 0, 1)).data.materials[0]
for index in range(1, 2025):
    copy = tile.copy()
    copy.location = index % 45, index // 45, 0
    bpy.context.scene.collection.objects.link(copy)
copy.material_slots[0].link = 'OBJECT'
copy.material_slots[0].material = blue"""
    )
    result, image = capture_preview(client, views="top", target=[44, 44.5, 0], width=2, size=64)
    assert result["warnings"] == ["Shading is flat beyond 2,000 objects."]
    assert is_red(image.get_pixel(0.25, 0.5)) and is_blue(image.get_pixel(0.75, 0.5))
