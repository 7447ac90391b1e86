"""blender_render."""

import os
import signal
import struct
import subprocess
from pathlib import Path

import pytest
from pytest import approx
from support.blender import wait_until
from support.images import PngImage, is_green, is_red
from support.scenes import build_scene_script

# An emissive red 2 m box at the center of a 64 px orthographic image that is 8 m wide.
EMISSIVE_BOX_SCENE = build_scene_script("""
scene = bpy.context.scene
scene.render.engine = 'CYCLES'
scene.render.resolution_x = scene.render.resolution_y = 64
scene.view_settings.view_transform = 'Standard'
scene.cycles.samples = 2
scene.cycles.use_denoising = False
camera = bpy.data.cameras.new('Front')
camera.type = 'ORTHO'
camera.ortho_scale = 8
scene.camera = add('Front', camera, location=(0, -9, 0), rotation_euler=(radians(90), 0, 0))
obj = add_box('A', color=(0, 0, 0))
tree = obj.active_material.node_tree
shader_inputs = tree.nodes['Principled BSDF'].inputs
shader_inputs['Emission Color'].default_value = 1, 0, 0, 1
shader_inputs['Emission Strength'].default_value = 1
""")
READ_RENDER_SETTINGS = """
scene = bpy.context.scene
[scene.render.filepath, scene.render.resolution_percentage, scene.cycles.samples, scene.frame_current]
"""
# The texture is green: on disk, or with `is_painted` only in memory, over a blue file.
ADD_GREEN_TEXTURE = """
image = bpy.data.images.new('T', 1, 1)
image.pixels = (0, 0, 1, 1) if args['is_painted'] else (0, 1, 0, 1)
image.filepath_raw = '//texture.png'
image.save()
bpy.data.images.remove(image)
node = tree.nodes.new('ShaderNodeTexImage')
node.image = bpy.data.images.load('//texture.png')
tree.links.new(node.outputs[0], shader_inputs['Emission Color'])
if args['is_painted']:
    node.image.pixels = 0, 1, 0, 1
"""
BAKE_CLOTH = """
cache = obj.modifiers.new('Cloth', 'CLOTH').point_cache
cache.frame_end = 20
cache.use_disk_cache = args['use_disk_cache']
bpy.ops.ptcache.bake_all()
"""
ADD_FILE_OUTPUT_NODE = """
tree = scene.compositing_node_group = bpy.data.node_groups.new('Post', 'CompositorNodeTree')
tree.interface.new_socket('Image', in_out='OUTPUT', socket_type='NodeSocketColor')
render_layers = tree.nodes.new('CompositorNodeRLayers')
file_output = tree.nodes.new('CompositorNodeOutputFile')
file_output.directory = args['directory']
file_output.file_output_items.new('RGBA', 'Pass')
for node in (file_output, tree.nodes.new('NodeGroupOutput')):
    tree.links.new(render_layers.outputs[0], node.inputs[0])
"""


def render_images(client, **arguments):
    result = client.wait_for_job(client.call_tool("render", **arguments))
    return [PngImage(Path(path).read_bytes()) for path in result["files"]]


def test_still_includes_unkeyed_edits_and_overwrites_only_its_own_files(client, tmp_path):
    client.run_script(EMISSIVE_BOX_SCENE + "insert_keyframes(obj, 'location', f1=(0, 0, 0))")
    client.run_script("bpy.data.objects['A'].location.x = 2")
    expected_settings = client.eval_script(READ_RENDER_SETTINGS)
    output_path = tmp_path / "new" / "shot.png"
    (image,) = render_images(client, path=str(output_path.with_suffix("")), percent=50, samples=1)
    assert image.find_bounds(is_red) == approx((20, 12, 28, 20), abs=1)
    assert PngImage(client.image).find_bounds(is_red)
    assert client.eval_script(READ_RENDER_SETTINGS) == expected_settings
    assert client.get_bounds("A")[0] == 1

    assert render_images(client, path=str(output_path), percent=25)[0].width == 16
    output_path.write_bytes(b"written by another program")
    assert "overwrite=true" in client.expect_tool_error("render", path=str(output_path))
    assert output_path.read_bytes() == b"written by another program"
    assert render_images(client, path=str(output_path), overwrite=True)[0].width == 64


def test_frame_range_is_numbered_and_extension_selects_the_format(client, tmp_path):
    client.run_script(EMISSIVE_BOX_SCENE + "insert_keyframes(obj, 'location', f2=(0, 0, 2), f1=(0, 0, 0))")
    first_image, second_image = render_images(client, path=str(tmp_path / "f_##.png"), frames="1-2")
    assert first_image.find_bounds(is_red)[1] - second_image.find_bounds(is_red)[1] == 16
    assert (tmp_path / "f_02.png").exists()
    for file_name, frames, signature in (("a.jpg", [], b"JFIF"), ("a.mp4", "1-3", b"ftyp")):
        output_path = tmp_path / file_name
        assert client.call_tool("render", path=str(output_path), frames=frames)["files"] == [str(output_path)]
        assert signature in output_path.read_bytes()[:12]
        assert PngImage(client.image).find_bounds(is_red)


@pytest.mark.parametrize(("is_cropped", "expected_size"), [(False, [38, 22]), (True, [20, 22])])
def test_movie_with_odd_size_is_rounded_up(headless_client, tmp_path, is_cropped, expected_size):
    headless_client.run_script(
        EMISSIVE_BOX_SCENE
        + f"""
render = scene.render
render.resolution_x, render.resolution_y = 75, 42
render.use_border = render.use_crop_to_border = {is_cropped}
render.border_min_x = 0.5
"""
    )
    path = tmp_path / "odd.mp4"
    result = headless_client.wait_for_job(headless_client.call_tool("render", path=str(path), frames="1-2", percent=50))
    assert result["size"] == expected_size
    sample_entry = path.read_bytes().rpartition(b"stsd")[2].partition(b"avc1")[2]
    assert list(struct.unpack(">HH", sample_entry[24:28])) == expected_size


@pytest.mark.parametrize("is_painted", [False, True])
def test_render_uses_relative_and_unsaved_textures(client, tmp_path, is_painted):
    client.call_tool("save", path=str(tmp_path / "a.blend"))
    client.run_script(EMISSIVE_BOX_SCENE + ADD_GREEN_TEXTURE, args={"is_painted": is_painted})
    (image,) = render_images(client, path="//out.png")
    assert is_green(image.get_pixel(0.5, 0.5))


@pytest.mark.parametrize("use_disk_cache", [False, True])
def test_render_uses_a_baked_simulation(client, tmp_path, use_disk_cache):
    client.call_tool("save", path=str(tmp_path / "a.blend"))
    client.run_script(EMISSIVE_BOX_SCENE + BAKE_CLOTH, args={"use_disk_cache": use_disk_cache})
    max_z = client.get_bounds("A", frame=15)[5]
    assert max_z < 0.5
    (image,) = render_images(client, path="//out.png", frames=15)
    assert image.find_bounds(is_red)[1] == approx(32 - 8 * max_z, abs=2)


@pytest.mark.parametrize("termination", ["cancelled", "crashed"])
def test_edits_and_finished_frames_survive_a_terminated_render(start_client, blender_options, tmp_path, termination):
    client = start_client(*blender_options, "--wait", 1)
    client.wait_for_job(client.run_script(EMISSIVE_BOX_SCENE + "scene.cycles.use_adaptive_sampling = False"))
    output_directory = tmp_path / "out"
    job_id = client.call_tool("render", path=str(output_directory / "f"), frames="1-5000", samples=20)["job"]

    def get_status_after_first_frame():
        status = client.call_tool("job", job=job_id)
        return status if status.get("frame", 0) > 1 else None

    status = wait_until(get_status_after_first_frame, 60)
    assert status["frame"] <= 5000
    assert 0 <= status["percent"] < 100
    assert status["seconds_left"] > 0
    client.wait_for_job(client.run_script("bpy.data.objects['A'].location.x = 1"))
    if termination == "crashed":
        blender_pid = client.wait_for_job(client.call_tool("state"))["pid"]
        worker_pid = int(subprocess.check_output(["pgrep", "-P", str(blender_pid)]))
        os.kill(worker_pid, signal.SIGKILL)
    assert termination in client.expect_tool_error("job", job=job_id, cancel=termination == "cancelled")
    assert client.get_bounds("A")[0] == 0
    assert {PngImage(path.read_bytes()).width for path in output_directory.iterdir()} == {64}


def test_invalid_arguments_are_named_in_the_error(client):
    assert "`percent` must be between 1 and 1,000, got 1001" in client.expect_tool_error("render", percent=1001)
    assert "`samples` must be between 1 and 1,048,576, got -1" in client.expect_tool_error("render", samples=-1)
    client.run_script("bpy.context.scene.camera = None")
    assert "no camera" in client.expect_tool_error("render")
    text = client.expect_tool_error("render", camera="Cube")
    assert "got 'Cube'" in text
    assert "cameras: 'Camera'" in text


@pytest.mark.parametrize("auto_execute", [False, True])
def test_python_drivers_follow_the_auto_execute_preference(headless_client, auto_execute):
    headless_client.run_script(f"bpy.context.preferences.filepaths.use_scripts_auto_execute = {auto_execute}")
    headless_client.run_script(
        EMISSIVE_BOX_SCENE + "obj.driver_add('location', 0).driver.expression = 'len(str(int(frame)))'"
    )
    result = headless_client.call_tool("render", path="out.png", frames=100)
    has_warning = "drivers did not run" in str(result.get("warnings"))
    assert has_warning != auto_execute
    is_driven = PngImage(headless_client.image).find_bounds(is_red)[0] == approx(48, abs=1)
    assert is_driven == auto_execute


@pytest.mark.blender5
def test_file_output_node_writes_only_with_overwrite(headless_client, tmp_path):
    pass_directory = tmp_path / "passes"
    headless_client.run_script(EMISSIVE_BOX_SCENE + ADD_FILE_OUTPUT_NODE, args={"directory": str(pass_directory)})
    assert "wrote nothing" in headless_client.call_tool("render", path="a.png")["warnings"][0]
    assert not pass_directory.exists()
    headless_client.call_tool("render", path="a.png", overwrite=True)
    assert list(pass_directory.iterdir())


def test_path_templates_are_expanded(headless_client, tmp_path):
    client = headless_client
    client.run_script(EMISSIVE_BOX_SCENE + "scene.render.filepath = '//{blend_name}/{resolution_x:####}_{{x}}_{y}_##'")
    client.call_tool("save", path=str(tmp_path / "shot.blend"))
    client.run_script("bpy.context.scene.cycles.device = 'GPU'")
    result = client.wait_for_job(client.call_tool("render", percent=50))
    assert result["files"] == [str(tmp_path / "shot" / "0032_{x}_{y}_01.png")]
    assert "Rendered on the CPU" in result["warnings"][0]  # the factory preferences enable no GPU
    assert client.eval_script(
        "render = bpy.context.scene.render; [render.filepath[:14], render.resolution_percentage]"
    ) == [
        "//{blend_name}",
        100,
    ]


APPLY_DEVICES = """
import sys, _cycles
from unittest import mock
server = next(module for name, module in sys.modules.items() if name.startswith('blender_mcp_half_'))
scene = bpy.context.scene
scene.render.engine = 'CYCLES'
scene.cycles.device = 'GPU'
preferences = bpy.context.preferences.addons['cycles'].preferences
device_type = 'METAL' if sys.platform == 'darwin' else 'CUDA'
devices = [(name, kind, name, *[False] * 6) for name, kind in (('a', device_type), ('b', device_type), ('cpu', 'CPU'))]
def apply_devices(enabled_by_id):
    with mock.patch.object(_cycles, 'available_devices', return_value=devices):
        warnings = server.apply_cycles_devices(device_type, enabled_by_id, scene)
    return [device.id for device in preferences.devices if device.use], len(warnings)
"""


def test_worker_enables_gpus_that_parent_has_not_listed(headless_client):
    cases = [{}, {"a": False, "cpu": True}, {"a": False, "b": False}]
    results = headless_client.eval_script(APPLY_DEVICES + f"list(map(apply_devices, {cases}))")
    assert results == [[["a", "b"], 0], [["b", "cpu"], 0], [[], 1]]
