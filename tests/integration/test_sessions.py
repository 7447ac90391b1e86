"""Persistent command-line sessions (--session)."""

import contextlib
import http.client
import json
import os
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support.blender import build_environment, wait_until
from support.client import SERVER_PYTHON, run_command
from support.patched_server import write_patched_server
from support.paths import SERVER_SCRIPT
from support.scenes import BOX_SCENE_PRELUDE
from support.scripts import ADD_CONE, LIGHT_ENERGY


class Session:
    """Runs commands in the session "test". Only the first one names a Blender, since the session stores it."""

    def __init__(self, home_directory, blender_options):
        self.home_directory = home_directory
        self.options = ("--session", "test", *blender_options)
        self.address_path = home_directory / ".blender-mcp" / "sessions" / "test" / "address.json"

    def run_command(self, *args, status=0, **keywords):
        """Assert the exit `status`, and return standard output, parsed if it is a JSON object."""
        options = ("--session", "test") if self.address_path.with_name("options.json").exists() else self.options
        completed = run_command(self.home_directory, *options, *args, **keywords)
        assert completed.returncode == status, completed.stdout + completed.stderr
        return json.loads(completed.stdout) if completed.stdout.startswith("{") else completed.stdout

    def run_script(self, code, **keywords):
        return self.run_command("call", "exec", "-", stdin=code, **keywords)

    def get_state(self):
        return self.run_command("call", "state")

    def read_address(self):
        return json.loads(self.address_path.read_text())

    def get_listing(self):
        return run_command(self.home_directory, "sessions").stdout


@pytest.fixture
def session(tmp_path, headless_options):
    yield Session(tmp_path, headless_options[1:])
    run_command(tmp_path, "--session", "test", "close")


@pytest.mark.version_independent
def test_queued_calls_use_their_own_working_directories(session, tmp_path, marker_path):
    def start_call(directory_name, code):
        directory = tmp_path / directory_name
        directory.mkdir()
        code = f"import os\n{code}\nos.path.basename(os.getcwd())"
        command = [SERVER_PYTHON, SERVER_SCRIPT, *session.options, "call", "exec", f"code={code}"]
        return subprocess.Popen(command, env=build_environment(tmp_path), cwd=directory, stdout=subprocess.PIPE)

    processes = [start_call("a", f"open('{marker_path}', 'w').close()\nwhile os.path.exists('{marker_path}'): pass")]
    wait_until(marker_path.exists, 60)
    processes += [start_call(name, "") for name in "bc"]
    descriptors = Path(f"/proc/{session.read_address()['pid']}/fd")
    wait_until(lambda: sum("socket" in str(link.resolve()) for link in descriptors.iterdir()) >= 4)  # with the listener
    marker_path.unlink()
    assert [json.loads(process.communicate()[0])["result"] for process in processes] == ["a", "b", "c"]


@pytest.mark.version_independent
def test_mcp_client_gets_ordering_progress_cancellation_and_images(session, start_client, marker_path):
    client = start_client(*session.options)
    code = "order = bpy.app.driver_namespace.setdefault('order', []); order.append(args['index'])"
    request_ids = [client.start_tool_call("exec", code=code, args={"index": index}) for index in range(20)]
    assert [client.wait_for_tool_result(request_id)[0] for request_id in request_ids] == [False] * 20
    assert client.eval_script("bpy.app.driver_namespace['order']") == list(range(20))

    arguments = {"code": f"{ADD_CONE}; open('{marker_path}', 'w').close()\nwhile True: pass"}
    request_id = client.send_request("tools/call", name="blender_exec", arguments=arguments, _meta={"progressToken": 7})
    progress = client.read_message()["params"]
    assert progress["progressToken"] == 7
    assert json.loads(progress["message"])["status"] == "running"
    wait_until(marker_path.exists)
    client.cancel_request(request_id)
    assert client.get_object_names() == ["Camera", "Cube", "Light"]

    client.call_tool("look", size=64, shading="wireframe")
    assert client.image.startswith(b"\x89PNG")


@pytest.mark.version_independent
def test_replay_in_a_session_compares_fingerprints(session, run_cli, headless_options):
    run_cli(0, *headless_options, "--record", "calls.jsonl", "call", "exec", f"code={ADD_CONE}")
    session.run_command("replay", "calls.jsonl")
    assert "began from another scene" in run_cli(1, *session.options, "replay", "calls.jsonl")


@pytest.mark.parametrize("is_modified", [False, True])
def test_restored_session_detects_a_file_modified_on_disk(session, tmp_path, is_modified):
    session.run_command("call", "save", "path=scene.blend")
    session.run_script(f"{LIGHT_ENERGY} = 3")
    session.run_command("close")
    if is_modified:
        (tmp_path / "scene.blend").write_bytes(b"another program's version")
    output = session.run_command("call", "save", status=int(is_modified))
    assert ("changed on disk" in str(output)) == is_modified


@pytest.mark.version_independent
def test_undo_steps_globals_and_jobs_persist_between_calls(session):
    session.run_script("def add_mesh(name): getattr(bpy.ops.mesh, name)()\nadd_mesh('primitive_cone_add')")
    assert session.run_command("call", "undo")["changes"]["removed"] == ["Cone"]
    assert session.run_script("add_mesh.__name__")["result"] == "add_mesh"
    job_id = session.run_command("--wait", 0.3, "call", "exec", "code=import time; time.sleep(1.5); 7")["job"]
    assert session.run_command("call", "job", f"job={job_id}") == {"result": 7}


@pytest.mark.version_independent
def test_closed_session_is_restored_with_its_scene(session):
    session.run_script(ADD_CONE)
    assert "test: running, untitled, with unsaved work" in session.get_listing()
    blender_pid = session.get_state()["pid"]
    session.run_command("close")
    with pytest.raises(ProcessLookupError):
        os.kill(blender_pid, 0)
    assert "test: closed" in session.get_listing()
    state = session.get_state()
    assert "Cone" in state["object_names"]
    assert (state["file"], state["unsaved"]) == (None, True)
    assert "restored with its scene" in state["warnings"][-1]
    assert "warnings" not in session.get_state()


@pytest.mark.version_independent
def test_idle_session_exits_but_not_during_a_call(session, tmp_path):
    script = write_patched_server(tmp_path / "patched", SESSION_IDLE_TIMEOUT_SECONDS=1.5)
    assert session.run_script("import time; time.sleep(2); 7", script=script) == {"result": 7}
    wait_until(lambda: not session.address_path.exists())


@pytest.mark.version_independent
@pytest.mark.parametrize("killed_process", ["blender", "session"])
def test_crash_loses_no_finished_call(session, killed_process):
    filepath = session.run_command("call", "save", "path=a.blend")["file"]
    session.run_script(ADD_CONE)
    pid = session.get_state()["pid"] if killed_process == "blender" else session.read_address()["pid"]
    os.kill(pid, signal.SIGKILL)
    result = session.run_script("[bpy.data.filepath, 'Cone' in bpy.data.objects]")
    assert result["result"] == [filepath, True]
    assert "undo steps and script globals are lost" in result["warnings"][0]


@pytest.mark.version_independent
def test_concurrent_calls_start_one_blender_and_ignore_a_stale_address(session):
    with socket.create_server(("127.0.0.1", 0)) as other_listener:
        stale_address = {"version": 2, "port": other_listener.getsockname()[1], "token": "stale", "pid": 0}
        session.address_path.parent.mkdir(parents=True)
        session.address_path.write_text(json.dumps(stale_address))
        with ThreadPoolExecutor(4) as pool:
            states = list(pool.map(lambda _: session.run_command("call", "state", timeout=60), range(4)))
        assert len({state["pid"] for state in states}) == 1
        other_listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            other_listener.accept()


@pytest.mark.version_independent
def test_process_with_another_address_format_is_replaced(session):
    session.run_script(ADD_CONE)
    old_address = session.read_address()
    del old_address["version"]
    session.address_path.write_text(json.dumps(old_address))
    assert "Cone" in session.get_state()["object_names"]
    assert session.read_address()["pid"] != old_address["pid"]


@pytest.mark.version_independent
def test_session_requires_its_private_token(session, tmp_path):
    session.get_state()
    assert [path.stat().st_mode & 0o077 for path in (session.address_path.parent, session.address_path)] == [0, 0]
    meta = {"blender-mcp/call": {"timeout": 30, "options": {}}}
    params = {"name": "blender_exec", "arguments": {"code": "open('ran', 'w').close()"}, "_meta": meta}
    body = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params})
    address = session.read_address()
    for token, expected_status in [("wrong", 401), (address["token"], 200)]:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", address["port"], timeout=60)) as connection:
            headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
            connection.request("POST", "/mcp", body, headers)
            assert connection.getresponse().status == expected_status
        assert (tmp_path / "ran").exists() == (expected_status == 200)


@pytest.mark.version_independent
def test_message_size_limit_allows_for_json_escapes(session, tmp_path):
    script = write_patched_server(tmp_path / "patched", MAX_MESSAGE_BYTES=10_000)
    assert session.run_script("\n" * 9000 + "7", script=script) == {"result": 7}
    error = session.run_script("#" + "é" * 4000, script=script, status=1)
    assert "Nothing ran" in error
    assert "limit of 20000 bytes" in error


@pytest.mark.version_independent
def test_open_and_read_only_options_persist_after_close(session, headless_client):
    code = "add_box('Part', ((0, 0, 0), (1, 2, 3))); bpy.ops.wm.stl_export(filepath='part.stl')"
    headless_client.run_script(BOX_SCENE_PRELUDE + code)
    assert session.run_command("--read-only", "--open", "part.stl", "call", "bounds")["total"]["size"] == [1, 2, 3]
    assert "running without that --offline" in session.run_command("--offline", "call", "state", status=1)
    session.run_command("close")
    assert "--read-only" in session.run_command("call", "save", status=1)
    assert session.get_state()["object_names"] == ["part"]
