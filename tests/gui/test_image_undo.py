"""Image pixels across rollback, undo and redo, in a GUI Blender."""

import time

import pytest
from support.constants import ROLLBACK_MESSAGE
from support.helpers import paint_image_red
from support.scripts import MOVE_LIGHT

INVERT_RED = "with bpy.context.temp_override(edit_image=image): bpy.ops.image.invert(invert_r=True)\n"
BAKE_NORMALS = """nodes = bpy.data.materials['Material'].node_tree.nodes
nodes.active = nodes.new('ShaderNodeTexImage'); nodes.active.image = image
bpy.context.scene.render.engine = 'CYCLES'; bpy.context.scene.cycles.samples = 1
bpy.ops.object.bake(type='NORMAL')
"""
PAINT_BLUE = "image.pixels[:] = [0, 0, 1, 1] * 64\n"
BIND_TEXTURE = "image = bpy.data.images['t.png']\n"
CREATE_DIRTY_IMAGE = "image = bpy.data.images.new('Paint', 1, 1); image.use_fake_user = True; image.pixels = 1, 0, 1, 1"


def assert_red_pixels_preserved(gui_blender):
    """Assert that the texture is red, and is either dirty or packed, so that the pixels can still be saved."""
    script = BIND_TEXTURE + "value = [image.pixels[:4], image.is_dirty or bool(image.packed_file)]"
    assert gui_blender.run_code(script) == [[1, 0, 0, 1], True]


@pytest.fixture
def read_texture_pixel(gui_client, gui_blender):
    """Create a red texture that is saved to its file. Return a function that reads its first pixel."""
    paint_image_red(gui_client, gui_blender)
    gui_blender.apply_edit("bpy.data.images['t.png'].save()")
    return lambda: gui_blender.eval_expression("bpy.data.images['t.png'].pixels[:4]")


def set_image_timeout(gui_blender, timeout_seconds):
    """Make Blender free images unused for `timeout_seconds` (default 120). It next_statement checks once a second, on redraw."""
    gui_blender.run_code(f"""system = bpy.context.preferences.system
system.texture_collection_rate, system.texture_time_out = 1, {timeout_seconds}""")


def redraw_continuously(gui_blender, seconds):
    for _ in range(seconds * 4):
        gui_blender.run_code("for area in bpy.context.window.screen.areas: area.tag_redraw()")
        time.sleep(0.25)


@pytest.mark.parametrize(
    "code", ["bpy.data.batch_remove(list(bpy.data.images))", "bpy.data.images['t.png'].pixels[:] = [0, 0, 1, 1] * 64"]
)
def test_rollback_restores_dirty_pixels(gui_client, gui_blender, code):
    paint_image_red(gui_client, gui_blender)
    assert ROLLBACK_MESSAGE in gui_client.expect_script_error(code + "\n1/0")
    assert_red_pixels_preserved(gui_blender)


def test_dirty_pixels_survive_undo_after_a_checkpoint(gui_client, gui_blender):
    gui_blender.apply_edit(CREATE_DIRTY_IMAGE)
    pixels_query = "bpy.data.images['Paint'].pixels[:]"
    gui_client.call_tool("history", mark="one")
    assert ROLLBACK_MESSAGE in gui_client.expect_script_error(MOVE_LIGHT + "\n1 / 0")
    assert gui_client.eval_script(pixels_query) == [1, 0, 1, 1]
    gui_client.call_tool("history", mark="two")
    gui_blender.apply_edit("bpy.data.objects['Cube'].location.x = 3")
    gui_blender.run_code("bpy.ops.ed.undo()")
    assert gui_client.eval_script(f"[{pixels_query}, bpy.data.objects['Cube'].location.x]") == [[1, 0, 1, 1], 0]


@pytest.mark.parametrize("is_already_packed", [False, True])
def test_pixels_survive_undo_past_the_save_that_packed_them(gui_client, gui_blender, is_already_packed):
    paint_image_red(gui_client, gui_blender)
    paint_template = "bpy.data.images['t.png'].pixels[:] = {} * 64"
    if is_already_packed:
        gui_blender.apply_edit(paint_template.format([0, 1, 0, 1]))
        gui_client.call_tool("save")
    gui_blender.apply_edit(paint_template.format([1, 0, 0, 1]))
    gui_client.call_tool("save")
    gui_blender.apply_edit("bpy.data.objects['Cube'].location.x = 3")
    gui_blender.run_code("bpy.ops.ed.undo()")
    assert_red_pixels_preserved(gui_blender)
    assert ROLLBACK_MESSAGE in gui_client.expect_script_error(paint_template.format([0, 0, 1, 1]) + "\n1 / 0")
    assert_red_pixels_preserved(gui_blender)


@pytest.mark.parametrize("next_statement", ["pass", "image.pack()", "image.reload()", "bpy.ops.wm.save_mainfile()"])
def test_packed_image_is_restored_from_packed_data_not_its_source_file(gui_client, gui_blender, next_statement):
    paint_image_red(gui_client, gui_blender)
    gui_client.call_tool("save")
    paint_blue = f"image = bpy.data.images['t.png']; image.pixels[:] = [0, 0, 1, 1] * 64; {next_statement}"
    assert "Rolled back" in gui_client.expect_script_error(paint_blue + "\n1 / 0")
    assert_red_pixels_preserved(gui_blender)
    gui_client.run_script(paint_blue)
    gui_client.call_tool("undo")
    assert_red_pixels_preserved(gui_blender)


@pytest.mark.parametrize(
    "code, expected_color",
    [
        (INVERT_RED, [0, 0, 0, 1]),
        (BAKE_NORMALS, [0.5, 0.5, 1, 1]),
        (BAKE_NORMALS + "image.pack()", [0.5, 0.5, 1, 1]),
        (PAINT_BLUE + "image.save(filepath=image.filepath_from_user() + '.png')", [0, 0, 1, 1]),
    ],
    ids=["invert", "bake", "bake and pack", "paint and save elsewhere"],
)
def test_first_edit_of_a_clean_image_supports_rollback_undo_and_redo(
    gui_client, read_texture_pixel, code, expected_color
):
    assert ROLLBACK_MESSAGE in gui_client.expect_script_error(BIND_TEXTURE + code + "\n1 / 0")
    assert read_texture_pixel() == [1, 0, 0, 1]
    assert gui_client.run_script(BIND_TEXTURE + code)["changes"]["data"]["images"] == {"changed": 1}
    assert "warnings" not in gui_client.call_tool("undo")
    assert read_texture_pixel() == [1, 0, 0, 1]
    assert "warnings" not in gui_client.call_tool("undo", redo=True)
    assert read_texture_pixel() == pytest.approx(expected_color, abs=1 / 255)


@pytest.mark.parametrize(
    "code",
    [
        PAINT_BLUE + "image.save()",
        INVERT_RED + "bpy.ops.image.save_all_modified()",
        "bpy.data.images.new('Black', 8, 8).save(filepath=image.filepath_from_user()); image.reload()",
    ],
    ids=["save", "save all", "from another image"],
)
def test_rollback_reports_an_overwritten_texture_file(gui_client, read_texture_pixel, code):
    error = gui_client.expect_script_error(BIND_TEXTURE + code + "\n1 / 0")
    assert ROLLBACK_MESSAGE not in error
    assert "t.png" in error
    assert "its file was written over" in error
    assert read_texture_pixel() != [1, 0, 0, 1]


def test_redo_warns_that_only_the_first_tile_is_restored(gui_client, gui_blender):
    gui_client.run_script("""image = bpy.data.images.new('Tiles', 8, 8, tiled=True); image.use_fake_user = True
with bpy.context.temp_override(edit_image=image): bpy.ops.image.tile_add(number=1002, width=8, height=8)
image.pack()""")
    gui_client.run_script("image = bpy.data.images['Tiles']\n" + BAKE_NORMALS)
    assert "warnings" not in gui_client.call_tool("undo")
    assert gui_blender.eval_expression("bpy.data.images['Tiles'].pixels[:4]") == [0, 0, 0, 1]
    assert "only its first tile" in gui_client.call_tool("undo", redo=True)["warnings"][0]


def test_dirty_pixels_of_an_undisplayed_image_are_not_freed(gui_client, gui_blender):
    set_image_timeout(gui_blender, timeout_seconds=3)
    gui_client.run_script(CREATE_DIRTY_IMAGE)
    redraw_continuously(gui_blender, 6)
    assert gui_client.eval_script("bpy.data.images['Paint'].pixels[:]") == [1, 0, 1, 1]


def test_dirty_pixels_are_not_freed_after_an_undo(gui_client, gui_blender):
    set_image_timeout(gui_blender, timeout_seconds=120)
    paint_image_red(gui_client, gui_blender)
    gui_blender.apply_edit("pass")
    gui_client.call_tool("state")
    gui_blender.apply_edit("bpy.data.images['t.png']['note'] = 1")
    gui_blender.run_code("bpy.ops.ed.undo()")
    redraw_continuously(gui_blender, 2)
    assert_red_pixels_preserved(gui_blender)
