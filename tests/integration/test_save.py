"""blender_save, and saves made by scripts."""

import os
import shutil
import sys

import pytest
from pytest import approx
from support.resource_limits import limit_file_size
from support.scripts import LIGHT_ENERGY, SAVE_SCRIPT, build_move_script

REVERT_SCRIPT = "bpy.ops.wm.revert_mainfile()\n"


def test_script_save_clears_unsaved_flag_until_next_edit(client, tmp_path):
    client.run_script(
        build_move_script(1) + "\nbpy.ops.wm.save_as_mainfile(filepath=args['path'])",
        args={"path": str(tmp_path / "a.blend")},
    )
    assert not client.call_tool("state")["unsaved"]
    client.run_script("bpy.ops.wm.save_mainfile()\n" + build_move_script(2))
    assert client.call_tool("state")["unsaved"]


@pytest.mark.parametrize(
    "tool, arguments",
    [
        ("save", {}),
        ("save", {"path": "other.blend", "copy": True, "overwrite": True}),
        ("save", {"path": "new.blend"}),
        ("exec", {"code": "bpy.ops.wm.save_mainfile(compress=True)"}),
        ("exec", {"code": "bpy.data.libraries.write('new.blend', set(bpy.data.scenes), compress=True)"}),
    ],
)
def test_truncated_save_fails_and_keeps_all_files(headless_client, tmp_path, tool, arguments):
    headless_client.run_script("bpy.ops.wm.save_as_mainfile(filepath='scene.blend', compress=True)")
    headless_client.call_tool("save")
    headless_client.call_tool("save", path="other.blend", copy=True)
    headless_client.run_script(f"{LIGHT_ENERGY} = 3")
    expected = {path.name: path.read_bytes() for path in tmp_path.glob("?*.blend*")}
    assert {"scene.blend", "other.blend"} <= expected.keys()
    limit_file_size(headless_client)
    assert "Could not write" in headless_client.expect_tool_error(tool, **arguments)
    assert {path.name: path.read_bytes() for path in tmp_path.glob("?*.blend*")} == expected
    assert headless_client.call_tool("state")["unsaved"]


def test_save_succeeds_although_autopack_reports_a_missing_image(headless_client, start_client, headless_options):
    headless_client.run_script("""
        image = bpy.data.images.new('Missing', 1, 1); image.use_fake_user = True
        image.source = 'FILE'; image.filepath = '/missing.png'; bpy.data.use_autopack = True""")
    headless_client.call_tool("save", path="scene.blend")
    assert start_client(*headless_options, "--open", "scene.blend").eval_script("'Missing' in bpy.data.images") is True


def test_save_rotates_backups_by_preference(headless_client, tmp_path):
    headless_client.run_script("bpy.context.preferences.filepaths.save_version = 2")
    versions = []
    for energy in range(4):
        headless_client.run_script(f"{LIGHT_ENERGY} = {energy}")
        headless_client.call_tool("save", path="scene.blend")
        versions.insert(0, (tmp_path / "scene.blend").read_bytes())
    assert [path.read_bytes() for path in sorted(tmp_path.glob("scene.*"))] == versions[:3]


def test_file_modified_on_disk_needs_overwrite(headless_client, tmp_path):
    headless_client.call_tool("save", path="scene.blend")
    headless_client.run_script(f"{LIGHT_ENERGY} = 3")
    (path := tmp_path / "scene.blend").write_bytes(b"another program's version")
    assert "changed on disk" in headless_client.expect_tool_error("save")
    assert "changed on disk" in headless_client.expect_script_error(SAVE_SCRIPT)
    headless_client.call_tool("history", restore="start")
    assert "changed on disk" in headless_client.expect_tool_error("save")
    assert path.read_bytes() == b"another program's version"
    headless_client.call_tool("save", overwrite=True)
    headless_client.call_tool("save")


def test_libraries_write_replaces_only_files_of_same_client(headless_client, tmp_path):
    (tmp_path / "other.blend").write_bytes(b"another file")
    script = "bpy.data.libraries.write(args['path'], {bpy.data.lights[0]})"
    assert "other.blend exists" in headless_client.expect_script_error(script, args={"path": "other.blend"})
    assert (tmp_path / "other.blend").read_bytes() == b"another file"
    for _ in range(2):
        headless_client.run_script(script, args={"path": "new.blend"})


@pytest.mark.parametrize(
    "code, is_unsaved",
    [
        (f"def main():\n {LIGHT_ENERGY} = 3\n {SAVE_SCRIPT}\n print('done')\nmain()", False),
        (f"def main():\n {SAVE_SCRIPT}\n {LIGHT_ENERGY} = 3\nmain()", True),
        (f"def save(): {SAVE_SCRIPT}\nsave(); {LIGHT_ENERGY} = 3", True),
        (f"for energy in (1, 2):\n {LIGHT_ENERGY} = energy\n if energy == 1: {SAVE_SCRIPT}", True),
    ],
)
def test_unsaved_flag_after_script_save(headless_client, code, is_unsaved):
    headless_client.call_tool("save", path="scene.blend")
    headless_client.run_script(code)
    assert headless_client.call_tool("state")["unsaved"] == is_unsaved


def test_copy_contains_painted_pixels_and_preserves_image_users(headless_client, start_client, headless_options):
    headless_client.run_script("""
        image = bpy.data.images.new('Paint', 1, 1); image.pixels = 1, 0, 1, 1
        material = bpy.data.materials['Material']; material.use_nodes = True
        material.node_tree.nodes.new('ShaderNodeTexImage').image = image""")
    headless_client.call_tool("save", path="copy.blend", copy=True)
    probe = """image = bpy.data.materials['Material'].node_tree.nodes['Image Texture'].image
[image.name, image.pixels[:], sum(other.source != 'VIEWER' for other in bpy.data.images), image.is_dirty]"""
    assert headless_client.eval_script(probe) == ["Paint", [1, 0, 1, 1], 1, True]
    copy_client = start_client(*headless_options, "--open", "copy.blend")
    assert copy_client.eval_script(probe) == ["Paint", [1, 0, 1, 1], 1, False]


@pytest.mark.parametrize("copy", [False, True])
def test_saved_float_image_keeps_its_translucent_pixels(headless_client, start_client, headless_options, copy):
    headless_client.run_script("""
        image = bpy.data.images.new('Paint', 1, 1, alpha=True, float_buffer=True)
        image.pixels = 0.5, 0.25, 0.125, 0.5; image.use_fake_user = True""")
    headless_client.call_tool("save", path="scene.blend", copy=copy)
    for client in (headless_client, start_client(*headless_options, "--open", "scene.blend")):
        assert client.eval_script("bpy.data.images['Paint'].pixels[:]") == [0.5, 0.25, 0.125, 0.5]


def test_save_expands_path_and_adds_extension(headless_client, tmp_path):
    directory = tmp_path / "new directory"
    assert headless_client.call_tool("save", path="~/new directory/é")["file"] == str(directory / "é.blend")
    expected = directory / "v1.2.blend"
    assert headless_client.call_tool("save", path="//v1.2")["file"] == str(expected)
    result = headless_client.call_tool("save")
    assert (result["file"], result["bytes"]) == (str(expected), expected.stat().st_size)


def test_invalid_path_is_rejected_without_writing(client, tmp_path):
    assert "untitled. Pass `path`" in client.expect_tool_error("save")
    assert "`copy` requires a file name" in client.expect_tool_error("save", copy=True)
    assert "absolute" in client.expect_tool_error("save", path="//a.blend")
    assert "is a directory" in client.expect_tool_error("save", path=str(tmp_path))
    for name in ("a.blend1", "a.blend12", "quit.blend", "quit", "a_123_autosave.blend"):
        assert "ordinary .blend" in client.expect_tool_error("save", path=str(tmp_path / name), overwrite=True)
    (other := tmp_path / "other.blend").write_text("another file")
    assert "exists. Pass overwrite=true" in client.expect_tool_error("save", path=str(tmp_path / "other"))
    assert list(tmp_path.glob("*.blend*")) == [other] and other.read_text() == "another file"
    assert client.call_tool("save", path=str(other), overwrite=True)["bytes"] > 10_000


def test_save_into_open_backup_is_rejected(client, tmp_path):
    client.call_tool("save", path=str(tmp_path / "a.blend"))
    original_bytes = shutil.copy(tmp_path / "a.blend", tmp_path / "a.blend1").read_bytes()
    client.run_script("bpy.ops.wm.open_mainfile(filepath=bpy.data.filepath + '1')")
    assert "is a backup" in client.expect_tool_error("save")
    assert "is a backup" in client.expect_script_error("save = bpy.ops.wm.save_mainfile; save()")
    assert (tmp_path / "a.blend1").read_bytes() == original_bytes


def test_save_follows_symlink(client, tmp_path):
    (target := tmp_path / "target.blend").write_text("old")
    (link := tmp_path / "link.blend").symlink_to(target)
    assert client.call_tool("save", path=str(link), overwrite=True)["file"] == str(target)
    assert link.is_symlink() and target.stat().st_size > 10_000


def test_copy_preserves_open_path_and_unsaved_flag(client, tmp_path):
    client.call_tool("save", path=str(tmp_path / "a.blend"))
    client.run_script("bpy.data.objects['Cube'].location.x = 1")
    client.call_tool("save", path="//b", copy=True)
    state = client.call_tool("state")
    assert (state["file"], state["unsaved"]) == (str(tmp_path / "a.blend"), True) and (tmp_path / "b.blend").exists()


def test_relative_paths_stay_valid_after_save_as_and_rollback(client, tmp_path):
    client.call_tool("save", path=str(tmp_path / "a.blend"))
    client.run_script("""
        image = bpy.data.images.new('Wood', 1, 1)
        image.filepath_raw, image.use_fake_user = '//wood.png', True
        image.save()
    """)
    client.call_tool("save", path="//deeper/b.blend")
    client.expect_script_error("bpy.data.objects['Cube'].location.x = 1; 1 / 0")
    assert client.eval_script("bpy.data.images['Wood'].filepath") == "//../wood.png"


def test_save_packs_painted_images_and_reports_unused_data(client, tmp_path):
    client.run_script("""
        image = bpy.data.images.new('Paint', 1, 1)
        image.pixels, image.use_fake_user = (1, 0, 1, 1), True
        bpy.data.materials.new('Unused')
    """)
    warnings = " ".join(client.call_tool("save", path=str(tmp_path / "a.blend"))["warnings"])
    assert "Material 'Unused'" in warnings and "packed into the file: 'Paint'" in warnings
    assert client.eval_script(REVERT_SCRIPT + "bpy.data.images['Paint'].pixels[:]") == approx([1, 0, 1, 1])


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_full_disk_preserves_old_file_and_unsaved_edits(client, tmp_path):
    client.call_tool("save", path=str(path := tmp_path / "a.blend"))
    original_bytes = path.read_bytes()
    client.run_script("bpy.data.objects['Cube'].location.x = 5")
    os.symlink("/dev/full", f"{path}@")  # Blender writes there first, then renames
    text = client.expect_tool_error("save")
    assert "No space left" in text and path.read_bytes() == original_bytes
    assert client.call_tool("state")["unsaved"] and client.get_bounds("Cube")[0] == 4


def test_save_does_not_warn_of_data_that_a_deletion_has_orphaned(headless_client):
    headless_client.run_script("bpy.data.objects.remove(bpy.data.objects['Light'])")
    headless_client.run_script("bpy.ops.mesh.primitive_cone_add(); bpy.ops.object.delete()")
    headless_client.run_script("bpy.data.meshes.remove(bpy.data.meshes['Cube'])")
    assert "warnings" not in headless_client.call_tool("save", path="scene.blend")
    headless_client.run_script("bpy.data.meshes.new('Spare')")
    headless_client.run_script("bpy.data.objects.remove(bpy.data.objects['Camera']); bpy.data.materials.new('Brass')")
    (warning,) = headless_client.call_tool("save")["warnings"]
    assert "(2)" in warning and "Material 'Brass'" in warning and "Mesh 'Spare'" in warning
