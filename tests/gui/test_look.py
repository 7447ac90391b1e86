"""blender_look, in a GUI Blender."""

from support.helpers import capture_preview
from support.images import is_red
from support.scenes import build_scene_script


def test_viewport_and_window_views_show_scene(shared_gui_client):
    shared_gui_client.run_script(build_scene_script("add_box('A', color=(1, 0, 0))"))
    _, viewport_image = capture_preview(shared_gui_client, views="viewport")
    assert is_red(viewport_image.center_pixel)
    _, window_image = capture_preview(shared_gui_client, views="window", size=640)
    assert (window_image.width, window_image.height) == (640, 480)
    assert window_image.find_bounds(is_red, 0.3, 0.4, 0.5, 0.6)


def test_material_shading_uses_cycles_only_on_software_opengl(shared_gui_client):
    is_software = "llvmpipe" in shared_gui_client.eval_script("import gpu; gpu.platform.renderer_get()")
    shared_gui_client.run_script(build_scene_script("add_box('A', color=(1, 0, 0))"))
    result, image = capture_preview(shared_gui_client, views="front", shading="material", size=64)
    assert is_red(image.center_pixel)
    assert ("Cycles" in str(result.get("warnings"))) == is_software


def test_show_frames_subject_without_moving_locked_camera(shared_gui_client):
    client = shared_gui_client
    client.run_script(
        build_scene_script("""
add_box('Screw', (50, 0, 0), (0.004, 0.004, 0.004), color=(1, 0, 0)).data.materials[0].diffuse_color = 1, 0, 0, 1
bpy.context.scene.camera = add('Eye', bpy.data.cameras.new('Eye'), location=(0, -9, 0))
space = next(area for area in bpy.context.screen.areas if area.type == 'VIEW_3D').spaces.active
space.lock_camera = True
space.region_3d.view_perspective = 'CAMERA'
""")
    )
    assert "warnings" not in client.call_tool("look", objects="Screw", views="front", show=True, size=64)
    result, image = capture_preview(client, objects="Screw", views="viewport", size=128)
    assert result["views"][0]["visible"] == 1 and "meanwhile" not in result
    _, top, _, bottom = image.find_bounds(is_red)
    assert 0.4 < (bottom - top) / min(image.width, image.height) < 0.8
    assert client.eval_script("bpy.data.objects['Eye'].location") == [0, -9, 0]
