"""Recovery copies and crash handling."""

import shutil

import pytest
from support.blender import wait_until
from support.client import run_command
from support.helpers import list_recovery_copies, read_object_names
from support.resource_limits import limit_file_size
from support.scripts import ADD_CONE, ADD_OBJECT, KILL_BLENDER, LIGHT_ENERGY, build_move_script


def find_copies_containing(home_directory, name):
    return [path for path in (home_directory / ".blender-mcp").rglob("*.blend") if name.encode() in path.read_bytes()]


def test_crashed_headless_blender_restarts_with_the_saved_file(headless_client, tmp_path):
    headless_client.run_script("bpy.ops.object.add()")
    headless_client.call_tool("save", path="~/room.blend")
    headless_client.run_script(ADD_CONE)
    (copy_path,) = wait_until(lambda: list_recovery_copies(tmp_path))
    error = headless_client.expect_script_error(KILL_BLENDER)
    assert "died during this call" in error
    assert str(copy_path) in error
    assert "room.blend as it was last saved" in error
    assert headless_client.get_object_names() == ["Camera", "Cube", "Empty", "Light"]


def test_exit_writes_a_recovery_copy_of_unsaved_work(headless_client, start_client, headless_options, tmp_path):
    headless_client.run_script(ADD_CONE)
    headless_client.close()
    assert "Cone" in read_object_names(start_client, headless_options, list_recovery_copies(tmp_path)[-1])


def test_exit_writes_no_recovery_copy_of_saved_work(headless_client, tmp_path):
    headless_client.run_script(ADD_CONE)
    headless_client.call_tool("save", path="~/room.blend")
    headless_client.close()
    assert list_recovery_copies(tmp_path) == []


@pytest.mark.version_independent
def test_recovery_copies_are_limited_in_count_and_size(start_patched_client, headless_options, tmp_path):
    client = start_patched_client({"RECOVERY_IDLE_SECONDS": 0}, *headless_options)
    directory = tmp_path / ".blender-mcp" / "recovery"
    directory.mkdir(parents=True)
    for file_count, file_size in ((60, 1), (3, 2**30)):
        for index in range(file_count):
            with open(directory / f"old-{file_size}-{index}.blend", "wb") as file:
                file.truncate(file_size)
        for _ in range(4):
            old_paths = set(list_recovery_copies(tmp_path))
            client.run_script(ADD_CONE)
            wait_until(lambda old_paths=old_paths: set(list_recovery_copies(tmp_path)) - old_paths)
        client.call_tool("state")  # Blender responds only after the eviction has finished
        paths = list_recovery_copies(tmp_path)
        assert len(paths) <= 40
        assert sum(path.stat().st_size for path in paths) <= 2**31
        assert 2 <= len(list(directory.glob("untitled*"))) <= 4  # the newest, and one for each doubling of age


def test_opening_a_file_writes_a_recovery_copy_of_unsaved_work(client, tmp_path):
    path = str(tmp_path / "a.blend")
    open_file = "bpy.ops.wm.open_mainfile(filepath=args['file']); "
    open_and_read_x = open_file + "bpy.context.active_object.location.x"
    client.call_tool("save", path=path)
    assert "recovery" not in client.run_script("bpy.ops.wm.revert_mainfile()")
    assert not client.call_tool("state")["unsaved"]

    client.run_script(build_move_script(4))
    result = client.run_script(open_and_read_x, args={"file": path})
    assert result["result"] == 0
    assert client.eval_script(open_and_read_x, args={"file": result["recovery"]}) == 4
    assert "recovery copy" in client.expect_tool_error("save")

    error = client.expect_script_error(f"{build_move_script(5)}\nbpy.ops.wm.revert_mainfile(); {ADD_CONE}; 1 / 0")
    assert "opened a file" in error
    assert '"added":["Cone"]' in error
    assert "unsaved work from before" in error

    error = client.expect_script_error(open_file + "1 / 0", args={"file": path})
    assert "opened a file" in error
    assert "a.blend is open" in error
    assert "as it was" not in error


@pytest.mark.version_independent
def test_last_recovery_copy_of_a_session_survives_the_count_limit(start_patched_client, headless_options, tmp_path):
    run_command(tmp_path, *headless_options, "call", "exec", "-", stdin=ADD_OBJECT)
    (only_copy_path,) = find_copies_containing(tmp_path, "UserWork")
    client = start_patched_client({"MAX_RECOVERY_FILES": 3}, *headless_options)
    client.call_tool("save", path="part.blend")
    for index in range(5):
        client.run_script(f"{LIGHT_ENERGY} = {index}")
        assert "recovery" in client.run_script("bpy.ops.wm.revert_mainfile()")
    assert only_copy_path.exists()


def test_script_that_opens_several_files_reports_the_copy_of_the_original_scene(headless_client, tmp_path):
    headless_client.call_tool("save", path="scene.blend")
    part_path = str(shutil.copy(tmp_path / "scene.blend", tmp_path / "part.blend"))
    headless_client.run_script(ADD_OBJECT)
    script = f"for index in range(3):\n bpy.ops.wm.open_mainfile(filepath={part_path!r})\n {LIGHT_ENERGY} = index"
    assert headless_client.run_script(script)["recovery"] in map(str, find_copies_containing(tmp_path, "UserWork"))


def test_failed_recovery_copy_is_reported(headless_client):
    limit_file_size(headless_client)
    headless_client.run_script(f"{LIGHT_ENERGY} = 3")
    warnings = wait_until(lambda: headless_client.call_tool("bounds").get("warnings"))
    assert "no current recovery copy" in warnings[0]


def test_recovery_copy_includes_dirty_pixels_and_leaves_the_image_dirty(
    headless_client, start_client, headless_options, tmp_path
):
    headless_client.run_script("image = bpy.data.images.new('Paint', 1, 1); image.pixels = 1, 0, 1, 1")
    (copy_path,) = wait_until(lambda: list_recovery_copies(tmp_path))
    query = "image = bpy.data.images['Paint']; [image.pixels[:], image.is_dirty, bool(image.packed_file), image.source]"
    assert headless_client.eval_script(query) == [[1, 0, 1, 1], True, False, "GENERATED"]
    assert start_client(*headless_options, "--open", copy_path).eval_script(query)[0] == [1, 0, 1, 1]
