"""Recording and replay of tool calls."""

import codecs
import json
from contextlib import closing
from pathlib import Path

import pytest
from support.client import run_command
from support.scripts import ADD_OBJECT, LIGHT_ENERGY, MOVE_LIGHT, SAVE_SCRIPT

HEADER = '{"format":"blender-mcp-recording","version":1}\n'
MARKER_ENTRY = json.dumps({"tool": "blender_exec", "arguments": {"code": "open('ran', 'w').close()"}}) + "\n"


@pytest.fixture
def run_headless(tmp_path, headless_options):
    """Function that runs the CLI with a headless Blender, asserts its exit status, and returns the process."""

    def run(expected_status, *arguments):
        completed = run_command(tmp_path, *headless_options, *arguments)
        assert completed.returncode == expected_status, completed.stdout + completed.stderr
        return completed

    return run


@pytest.fixture
def start_recording(start_client, headless_options):
    """Factory of a context manager for a client whose calls are recorded in calls.jsonl."""
    return lambda *options: closing(start_client(*headless_options, "--record", "calls.jsonl", *options))


def test_replay_reproduces_recorded_bounds(start_client, blender_options, run_headless, tmp_path):
    recording_path = tmp_path / "build.jsonl"
    script_path = tmp_path / "cone.py"
    script_path.write_text("bpy.ops.mesh.primitive_cone_add(location=args['location'])")
    client = start_client(*blender_options, "--record", recording_path, "--wait", 2)
    client.wait_for_job(client.call_tool("exec", path=str(script_path), args={"location": [0, 0, 5]}))
    client.expect_script_error("bpy.ops.mesh.primitive_cube_add(size=99); 1 / 0")
    client.expect_script_error("bpy.data.objects['Cube'].location.y = 4; 1 / 0", keep_partial=True)
    client.run_script("bpy.ops.mesh.primitive_cube_add(size=50)")
    client.call_tool("undo")
    job_id = client.run_script("bpy.ops.mesh.primitive_cube_add(size=70)\nwhile True: pass")["job"]
    client.expect_tool_error("job", job=job_id, cancel=True)
    blend_path = Path(client.call_tool("save", path=str(tmp_path / "a.blend"))["file"])
    client.wait_for_job(client.run_script("import time; time.sleep(2.2); bpy.data.objects['Cube'].scale.x = 3"))
    client.call_tool("save")
    assert client.get_bounds() == [-3, -1, -1, 3, 5, 6]
    expected_bounds = json.dumps(client.call_tool("bounds"), separators=(",", ":"))
    expected_content = blend_path.read_bytes()
    client.process.kill()
    script_path.unlink()

    # A text editor may add a byte order mark, CRLF line endings and blank lines.
    recording_path.write_bytes(codecs.BOM_UTF8 + recording_path.read_bytes().replace(b"\n", b"\r\n\r\n"))
    output = run_headless(0, "--wait", 1, "replay", recording_path).stdout
    assert output.splitlines()[-1].endswith(expected_bounds)
    assert blend_path.read_bytes() == expected_content


@pytest.mark.version_independent
@pytest.mark.parametrize(
    ("content", "expected_error"),
    [
        (MARKER_ENTRY, "line 1: a recording starts with"),
        (HEADER.replace("1", "2") + MARKER_ENTRY, "version is 2"),
        (HEADER + MARKER_ENTRY + MARKER_ENTRY[:30], "line 3: it is not JSON"),
        (HEADER + MARKER_ENTRY + "[]", "line 3: an entry must be an object"),
        (HEADER + MARKER_ENTRY + '\n{"tool": "blender_unknown"}', "line 4: `tool` must be"),
        (HEADER + MARKER_ENTRY + '{"tool": "blender_save", "status": "good"}', "`status` must be one of"),
        (HEADER + MARKER_ENTRY + '{"tool": "blender_save", "arguments": []}', "`arguments` must be an object"),
        (HEADER + MARKER_ENTRY + '{"tool": "blender_save", "scene": ["a"]}', "`scene` must be an array of two"),
        (HEADER + MARKER_ENTRY + '{"tool": "blender_save", "arguments": {"paht": "a"}}', "Did you mean `path`"),
    ],
    ids=["header", "version", "json", "entry", "tool", "status", "arguments", "scene", "argument_name"],
)
def test_invalid_recording_is_rejected_before_any_call(run_headless, tmp_path, content, expected_error):
    (tmp_path / "invalid.jsonl").write_text(content)
    assert expected_error in run_headless(1, "replay", "invalid.jsonl").stderr
    assert not (tmp_path / "ran").exists()


@pytest.mark.version_independent
def test_replay_stops_at_first_failure(run_headless, tmp_path):
    failing_entry = MARKER_ENTRY.replace("open", "undefined")
    (tmp_path / "calls.jsonl").write_text(HEADER + "\n" + failing_entry + MARKER_ENTRY)
    error = run_headless(1, "replay", "calls.jsonl").stderr
    assert "line 3" in error
    assert "NameError" in error
    assert not (tmp_path / "ran").exists()


@pytest.mark.version_independent
def test_record_appends_to_recording_without_final_newline(run_headless, tmp_path):
    path = tmp_path / "calls.jsonl"
    path.write_text(HEADER + MARKER_ENTRY.rstrip())
    run_headless(0, "--record", path, "call", "state")
    tool_names = [json.loads(line).get("tool") for line in path.read_text().splitlines()]
    assert tool_names == [None, "blender_exec", "blender_state"]


@pytest.mark.version_independent
def test_record_refuses_other_file(run_headless, tmp_path):
    path = tmp_path / "notes.txt"
    path.write_text("my notes")
    assert "Cannot record" in run_headless(1, "--record", path, "call", "state").stderr
    assert path.read_text() == "my notes"


def test_replay_refuses_script_save_to_unrecorded_file(run_headless, start_recording, tmp_path):
    run_headless(0, "call", "save", "path=first.blend")
    with start_recording("--open", "first.blend") as client:
        client.call_tool("save", path="second.blend")
        client.run_script(f"{LIGHT_ENERGY} = 3\n{SAVE_SCRIPT}")
    expected_content = (tmp_path / "first.blend").read_bytes()
    assert "the recorded call did not save" in run_headless(1, "--open", "first.blend", "replay", "calls.jsonl").stderr
    assert (tmp_path / "first.blend").read_bytes() == expected_content


@pytest.mark.version_independent
def test_version_1_recording_without_file_fields_replays(run_headless, tmp_path):
    entry = {"tool": "blender_exec", "arguments": {"code": f"{ADD_OBJECT}; {SAVE_SCRIPT}"}}
    (tmp_path / "calls.jsonl").write_text(HEADER + json.dumps(entry))
    run_headless(0, "call", "save", "path=scene.blend")
    run_headless(0, "--open", "scene.blend", "replay", "calls.jsonl")
    assert "UserWork" in run_headless(0, "--open", "scene.blend", "call", "state").stdout


def test_replay_preserves_file_that_recording_did_not_save(
    headless_client, headless_options, start_recording, tmp_path
):
    first_path, second_path = (headless_client.call_tool("save", path=f"~/{name}.blend")["file"] for name in "ab")
    with start_recording("--open", first_path) as client:
        client.expect_script_error(f"bpy.ops.wm.open_mainfile(filepath={second_path!r})\nbpy.data.objects['Missing']")
        client.run_script("bpy.data.objects.remove(bpy.data.objects['Cube'])")
        saved_path = client.call_tool("save")["file"]
    unsaved_path = Path(first_path if saved_path == second_path else second_path)
    expected_content = unsaved_path.read_bytes()
    completed = run_command(tmp_path, *headless_options, "--open", first_path, "replay", "calls.jsonl")
    assert "Nothing was replayed" not in completed.stderr
    assert "Traceback" not in completed.stderr
    assert unsaved_path.read_bytes() == expected_content


@pytest.mark.version_independent
def test_replay_fails_at_unrepeatable_call(run_headless, start_recording):
    with start_recording() as client:
        client.expect_script_error("bpy.ops.mesh.primitive_cone_add()\nwhile True: pass", timeout=1, keep_partial=True)
        client.run_script("'Cone' in bpy.data.objects")
        client.call_tool("state")
    assert "cannot be repeated" in run_headless(1, "replay", "calls.jsonl").stderr


@pytest.mark.version_independent
def test_replay_from_different_scene_fails_unless_lines_are_selected(headless_client, run_headless, start_recording):
    headless_client.run_script(MOVE_LIGHT)
    blend_path = headless_client.call_tool("save", path="~/a.blend")["file"]
    with start_recording("--open", blend_path) as client:
        for primitive in ("cone", "torus", "plane"):
            client.run_script(f"bpy.ops.mesh.primitive_{primitive}_add()")
        client.call_tool("state")
    assert "began from another scene" in run_headless(1, "replay", "calls.jsonl").stderr
    output = run_headless(0, "replay", "calls.jsonl", "--lines", "3-5").stdout
    assert "Torus" in output
    assert "Cone" not in output


@pytest.mark.version_independent
def test_macro_runs_on_another_scene_and_never_saves(headless_client, run_headless, start_recording, tmp_path):
    path = Path(headless_client.call_tool("save", path="~/scene.blend")["file"])
    with start_recording("--open", path, "--description=-Adds a cone") as client:
        client.run_script("bpy.ops.mesh.primitive_cone_add()", save=True, expect_file=str(path))
        client.run_script(f"{SAVE_SCRIPT}\nbpy.ops.mesh.primitive_torus_add()")
        (tmp_path / "part.obj").write_text("v 0 0 0\nv 1 0 0\nv 0 1 0\nf 1 2 3\n")
        client.call_tool("import", source="~/part.obj", save=True)
        client.call_tool("save", path="~/copy.blend", copy=True, overwrite=True)
        client.call_tool("save")
        client.call_tool("state")
    (tmp_path / "copy.blend").unlink()
    expected_content = path.read_bytes()
    output = run_headless(0, "--open", path, "replay", "calls.jsonl", "--force").stdout
    assert "Adds a cone" in output and "Cone.001" in output and "Torus.001" in output
    assert path.read_bytes() == expected_content
    assert "Torus" in run_headless(0, "replay", "calls.jsonl", "--force").stdout  # despite `expect_file`
    assert not (tmp_path / "copy.blend").exists()


@pytest.mark.version_independent
def test_replay_saves_only_recorded_scene_and_file(headless_client, run_headless, start_recording, tmp_path):
    (tmp_path / "part.obj").write_text("v 0 0 0\nv 1 0 0\nv 0 1 0\nf 1 2 3\n")
    first, second = (Path(headless_client.call_tool("save", path=f"~/{name}.blend")["file"]) for name in "ab")
    first_content, second_content = first.read_bytes(), second.read_bytes()
    with start_recording("--open", first) as client:
        client.call_tool("import", source="part.obj", save=True)
        client.run_script(ADD_OBJECT, save=True)
    saved_content = first.read_bytes()
    assert "another scene" in run_headless(1, "--open", first, "replay", "calls.jsonl").stderr
    assert first.read_bytes() == saved_content
    assert run_headless(0, "--open", second, "replay", "calls.jsonl").stdout.count("not the one that it saved") == 2
    assert second.read_bytes() == second_content
    first.write_bytes(first_content)
    run_headless(0, "--open", first, "replay", "calls.jsonl")
    headless_client.run_script(f"bpy.ops.wm.open_mainfile(filepath={str(first)!r})")
    assert "UserWork" in headless_client.get_object_names()
