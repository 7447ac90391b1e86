"""Setup steps and queries that several test modules share."""

import os

from support.images import PngImage
from support.scenes import BOX_SCENE_PRELUDE


def get_object_state(client, name):
    return client.call_tool("state", objects=name)["objects"][name]


def list_recovery_copies(home_directory):
    return sorted((home_directory / ".blender-mcp" / "recovery").glob("*.blend"))


def read_object_names(start_client, headless_options, path):
    return start_client(*headless_options, "--open", path).get_object_names()


def get_cube_x(client):
    return client.eval_script("bpy.data.objects['Cube'].location.x")


def capture_preview(client, **arguments):
    # Shader compilation can be slow enough to turn the call into a job.
    result = client.wait_for_job(client.call_tool("look", **{"size": 320, **arguments}))
    return result, PngImage(client.image)


def can_edit_measure_and_save(client):
    client.run_script("bpy.data.objects['Cube'].scale.z = 2")
    return (
        client.get_bounds() == [-1, -1, -2, 1, 1, 2]
        and os.path.getsize(client.call_tool("save", path="~/a")["file"]) > 0
    )


def get_tool_text(call_method, name, **arguments):
    return call_method("tools/call", name=name, arguments=arguments)["result"]["content"][0]["text"]


def sculpt_with_dyntopo(client, gui_blender):
    client.run_script("bpy.ops.mesh.primitive_uv_sphere_add(radius=3)")
    gui_blender.run_operator("bpy.ops.object.mode_set('EXEC_DEFAULT', True, mode='SCULPT')")
    gui_blender.run_operator("bpy.ops.sculpt.dynamic_topology_toggle('EXEC_DEFAULT', True)")
    gui_blender.move_pointer_to_viewport()
    gui_blender.send_input("mousedown 1", "mousemove_relative 8 0", "mousemove_relative 8 5", "mouseup 1")


def paint_image_red(client, gui_blender):
    """Save a scene with the image t.png, then paint that image red as a user would, without saving it."""
    png_path = f"{gui_blender.home_directory}/tex/t.png"
    client.run_script(
        f"image = bpy.data.images.new('T', 8, 8); image.filepath_raw = {png_path!r}; image.file_format = 'PNG'\n"
        "image.save()\n"
        f"bpy.data.images.remove(image); bpy.data.images.load({png_path!r}).use_fake_user = True"
    )
    client.call_tool("save", path="~/a.blend")
    gui_blender.run_code("bpy.data.images['t.png'].pixels[:] = [1, 0, 0, 1] * 64")


def link_cube_from_library(client):
    library_path = f"{client.home_directory}/lib.blend"
    client.run_script(
        f"bpy.data.libraries.write('{library_path}', {{bpy.data.objects['Cube']}})\n{BOX_SCENE_PRELUDE}"
        f"with bpy.data.libraries.load('{library_path}', link=True) as (_, linked): linked.objects = ['Cube']\n"
        "bpy.context.scene.collection.objects.link(linked.objects[0])"
    )
