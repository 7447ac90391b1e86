"""blender_exec: preconditions and blocked operations."""

import pytest
from support.helpers import get_cube_x, link_cube_from_library
from support.scripts import MOVE_LIGHT, build_move_script


def test_script_cannot_exit_or_reset_blender(client):
    client.run_script(build_move_script(1))
    for code, expected in {
        "bpy.ops.wm.read_homefile()": "batch_remove",
        "from bpy.ops import wm; reset = getattr(wm, 'read_' + 'factory_settings'); reset()": "batch_remove",
        "bpy.ops.wm.quit_blender()": "let the user quit",
        "bpy.ops.ed.undo()": "blender_undo",
        "raise SystemExit(3)": "SystemExit",
        "import sys; sys.exit('Invalid size')": "Invalid size",
        "raise KeyboardInterrupt": "KeyboardInterrupt",
        "input('Size?')": "EOFError",
    }.items():
        assert expected in client.expect_script_error(code)
    assert client.eval_script("# bpy.ops.wm.read_homefile()\n'quit_blender()'") == "quit_blender()"
    assert get_cube_x(client) == 1


@pytest.mark.version_independent
def test_expect_file_must_match_the_open_file(client, tmp_path):
    open_path = str(tmp_path / "a.blend")
    code = build_move_script(1)
    assert "an untitled scene is open" in client.expect_script_error(code, expect_file=open_path)
    client.call_tool("save", path=open_path)
    assert "a.blend is open" in client.expect_script_error(code, expect_file=str(tmp_path / "b.blend"))
    assert get_cube_x(client) == 0
    assert client.run_script(code, expect_file=open_path)["changes"] == {"changed": ["Cube"]}


@pytest.mark.version_independent
def test_read_only_option_disables_mutating_tools(start_client, blender_options):
    client = start_client(*blender_options, "--read-only")
    tool_names = [tool["name"] for tool in client.call_method("tools/list")["result"]["tools"]]
    assert tool_names == [f"blender_{name}" for name in ("state", "bounds", "job", "look", "check", "api", "assets")]
    for tool in ("exec", "save", "undo", "render", "history", "import"):
        assert "--read-only" in client.expect_tool_error(tool)
    assert client.get_bounds() == [-1, -1, -1, 1, 1, 1]


def test_factory_reset_is_allowed_only_without_unsaved_work(headless_client):
    reset_script = "bpy.ops.wm.read_factory_settings(use_empty=True)\nbpy.ops.mesh.primitive_cone_add()"
    headless_client.run_script(reset_script)
    assert headless_client.call_tool("state")["object_names"] == ["Cone"]
    assert "unsaved work" in headless_client.expect_script_error(reset_script)


def test_script_cannot_overwrite_an_existing_file(headless_client):
    existing_path = headless_client.home_directory / "existing.blend"
    headless_client.call_tool("save", path=str(existing_path), copy=True)
    original_bytes = existing_path.read_bytes()
    assert ".blend exists" in headless_client.expect_script_error(
        f"{MOVE_LIGHT}\nbpy.ops.wm.save_as_mainfile(filepath={str(existing_path)!r})"
    )
    assert existing_path.read_bytes() == original_bytes


def test_edit_of_linked_data_is_rolled_back(headless_client):
    link_cube_from_library(headless_client)
    text = headless_client.expect_script_error("bpy.context.scene.objects[0].location.z = 5")
    assert "is linked from a library" in text and "override_create" in text
    assert headless_client.call_tool("bounds")["total"]["center"][2] == 0


def test_script_can_overwrite_its_copy_unless_externally_modified(headless_client):
    copy_path = headless_client.home_directory / "copy.blend"
    save_script = f"bpy.ops.wm.save_as_mainfile(filepath={str(copy_path)!r}, copy=True)"
    headless_client.run_script(save_script)
    headless_client.run_script(save_script)
    copy_path.write_bytes(b"external content")
    assert ".blend exists" in headless_client.expect_script_error(save_script)
    assert copy_path.read_bytes() == b"external content"
