"""The connection to Blender, including injected faults."""

import itertools
import os
import random
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.blender import BLENDER_EXECUTABLE, find_free_port, wait_until
from support.client import run_command
from support.helpers import can_edit_measure_and_save
from support.scripts import ADD_CONE_AND_MARKER, WAIT_FOR_MARKER_REMOVAL
from support.server_import import import_server
from support.sockets import forward_request, read_message, serve_proxy, serve_tcp

pytestmark = pytest.mark.version_independent
ADDON_READ_BYTES = 4096
# The add-on limits a request to a number of polls, so a short fixed interval keeps that limit and saves the wait.
FAST_TICK_SECONDS = 0.02
LOG_RUN = """
    bpy.app.driver_namespace.setdefault('runs', []).append(args['index'])
    [args['index'], 'é' * args['padding']]
"""
DEADLOCK_IN_NATIVE_CODE = """
import ctypes
mutex = ctypes.create_string_buffer(64)
for _ in range(2):
    ctypes.CDLL(None).pthread_mutex_lock(mutex)
"""


def run_logged_script(client, index, padding=0):
    """Run a script that logs `index` in Blender, and assert that its result of `padding` characters arrives intact."""
    assert client.eval_script(LOG_RUN, args={"index": index, "padding": padding}) == [index, "é" * padding]


def read_run_log(blender):
    return blender.eval_expression("bpy.app.driver_namespace.get('runs', [])")


def serve_remote_proxy(port, should_drop_upload=lambda: False):
    """Proxy to a Blender that cannot read the server's files, as if it were on another machine."""

    def handle_connection(connection):
        request = read_message(connection).replace(b"'path': '", b"'path': '/missing")
        if len(request) <= ADDON_READ_BYTES or not should_drop_upload():
            connection.sendall(forward_request(port, request))

    return serve_tcp(handle_connection)


def serve_logging_proxy(port, requests):
    """Proxy to `port` that appends each request to the list `requests`."""

    def deliver_response(connection, request, response):
        requests.append(request)
        connection.sendall(response)

    return serve_proxy(port, deliver_response)


def get_resident_megabytes(pid):
    with open(f"/proc/{pid}/statm") as file:
        return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


def has_exited(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True).stdout
    return state[:1] in (b"", b"Z")


def test_deadlocked_headless_blender_exits_after_server_is_killed(start_patched_client, headless_options, marker_path):
    client = start_patched_client({"ORPHAN_TIMEOUT_SECONDS": 1}, *headless_options)
    pid = client.eval_script("import os; os.getpid()")
    client.start_tool_call("exec", code=ADD_CONE_AND_MARKER + DEADLOCK_IN_NATIVE_CODE, args={"mark": str(marker_path)})
    wait_until(marker_path.exists)
    time.sleep(0.3)  # a cancellation before the deadlock would end the script normally
    assert not has_exited(pid)
    client.process.kill()
    wait_until(lambda: has_exited(pid))


def test_blender_executable_serves_headless(start_client):
    if not BLENDER_EXECUTABLE:
        pytest.skip("needs a Blender executable in BLENDER")
    assert can_edit_measure_and_save(start_client("--headless", BLENDER=BLENDER_EXECUTABLE))


def test_host_option_selects_address(start_client, start_blender):
    port = start_blender().port
    assert start_client("--host", "localhost", "--port", port).eval_script("1") == 1
    assert f"127.0.0.2:{port}" in start_client("--host", "127.0.0.2", "--port", port).expect_tool_error("state")


def test_closed_port_error_explains_setup(start_client):
    port = find_free_port()
    error = start_client("--port", port).expect_tool_error("state")
    for phrase in (f"listening at 127.0.0.1:{port}", "nothing ran", "running", "enabled", "Allow Online Access"):
        assert phrase in error


@pytest.mark.parametrize(
    ("response", "expected_error"),
    [
        (None, "silent"),
        (b"", "closed the connection, which is not the Blender Lab add-on's protocol"),
        (b"HTTP/1.1 400 Bad Request\r\n\r\n", "not the Blender Lab add-on's protocol"),
        (b'{"status":"ok","result":{}}\0', "not the Blender Lab add-on's protocol"),
        (b'{"status":"error","message":"Trace\\nNo such command"}\0', "No such command"),
    ],
    ids=["silent", "closed", "http", "empty_result", "error"],
)
def test_other_program_on_port_is_reported_and_receives_no_script(start_client, response, expected_error):
    requests = []

    def handle_connection(connection):
        requests.append(read_message(connection))
        if response is None:
            connection.recv(1)
        else:
            connection.sendall(response)

    with serve_tcp(handle_connection) as port:
        error = start_client("--port", port, "--wait", 1).expect_script_error("secret = 1")
    assert expected_error in error
    assert str(port) in error
    assert "nothing ran" in error.lower()
    (request,) = requests
    assert len(request) <= ADDON_READ_BYTES
    assert b"secret" not in request


def test_handshake_loads_source_from_file_and_shortens_poll_interval(start_client, start_blender):
    blender = start_blender()
    requests = []
    with serve_logging_proxy(blender.port, requests) as port:
        for client in (start_client("--port", port), start_client("--port", port)):
            assert [client.eval_script("1"), client.eval_script("2")] == [1, 2]
    assert len(requests) == 6  # one handshake and two calls per client
    assert max(map(len, requests)) <= ADDON_READ_BYTES
    assert blender.get_poll_interval() == 0.005


@pytest.mark.parametrize("options", [(), ("--stock-timer",)], ids=["fast_timer", "stock_timer"])
def test_source_is_uploaded_to_remote_blender(start_client, start_blender, options):
    with serve_remote_proxy(start_blender(tick=FAST_TICK_SECONDS).port) as port:
        assert start_client("--port", port, *options).eval_script("6 * 7") == 42


def test_failed_source_upload_runs_nothing_and_is_repeated(start_client, start_blender):
    blender = start_blender()
    upload_indices = itertools.count()
    with serve_remote_proxy(blender.port, lambda: next(upload_indices) == 0) as port:
        client = start_client("--port", port)
        assert "Nothing ran" in client.expect_script_error(LOG_RUN, args={"index": 1, "padding": 0})
        run_logged_script(client, 2)
    assert read_run_log(blender) == [2]


def test_throttled_blender_gets_few_requests_and_one_warning(start_patched_client, start_blender):
    requests = []
    with serve_logging_proxy(start_blender(tick=1).port, requests) as port:
        client = start_patched_client({"THROTTLE_THRESHOLD_SECONDS": 0.4}, "--port", port)
        assert "NSAppSleepDisabled" in client.call_tool("state")["warnings"][-1]
        assert "warnings" not in client.call_tool("bounds")
    assert len(requests) == 3


@pytest.mark.parametrize(
    ("missing_hooks", "options"), [([], ["--stock-timer"]), (["timer"], [])], ids=["by_option", "hook_missing"]
)
def test_large_script_runs_with_stock_timer(start_client, start_blender, missing_hooks, options):
    blender = start_blender(hooks_missing=missing_hooks, tick=FAST_TICK_SECONDS)
    client = start_client("--port", blender.port, *options)
    assert client.eval_script(f"len('{'x' * 2**20}')") == 2**20
    assert blender.get_poll_interval() >= 0.25


def test_response_larger_than_send_buffer_arrives_intact(start_client, start_blender):
    client = start_client("--port", start_blender(buffer=8192).port)
    assert client.eval_script("'é\"' * 6000") == 'é"' * 6000


def test_corrupt_responses_lose_no_result_and_repeat_no_script(start_patched_client, start_blender):
    blender = start_blender()
    generator = random.Random(3)
    pending_faults = []

    def deliver_response(connection, request, response):
        fault = pending_faults.pop() if pending_faults else "none"
        offset = generator.randrange(len(response) - 1)
        if fault == "none":
            connection.sendall(response)
        elif fault == "truncated":
            connection.sendall(response[:offset])
        elif fault == "corrupted":
            wrong_byte = generator.choice([b"\xff", b"7", b"}", b"\0"])
            connection.sendall(response[:offset] + wrong_byte + response[offset + 1 :])
        elif fault == "delayed":
            connection.sendall(response[:offset])
            time.sleep(0.3)
            connection.sendall(response[offset:])
        elif fault == "silent":
            connection.recv(1)

    with serve_proxy(blender.port, deliver_response) as port:
        client = start_patched_client({"FIRST_CHUNK_TIMEOUT_SECONDS": 1}, "--port", port)
        client.call_tool("state")
        for index in range(120):
            if index % 60 == 0:
                pending_faults[:] = ["silent"]
            elif index % 30 == 1:
                pending_faults[:] = ["delayed"]
            else:
                pending_faults[:] = generator.choices(["truncated", "corrupted", "dropped", "none", "none"], k=3)
            run_logged_script(client, index, padding=generator.choice([0, 0, 3000]))
    assert read_run_log(blender) == list(range(120))


def test_operators_are_refused_without_operator_hook(start_client, start_blender, tmp_path):
    port = start_blender(hooks_missing=["operators"]).port
    client = start_client("--port", port)
    assert "cannot be guarded" in client.expect_script_error("bpy.ops.wm.read_homefile()")
    assert client.run_script("bpy.data.objects['Cube'].location.x = 1")["changes"] == {"changed": ["Cube"]}
    assert "FAIL Operators cannot be guarded" in run_command(tmp_path, "doctor", "--port", port).stdout


def test_cancelled_script_is_undone_without_socket_hook(start_client, start_blender, tmp_path, marker_path):
    port = start_blender(hooks_missing=["connection"]).port
    assert "FAIL The add-on's connection" in run_command(tmp_path, "doctor", "--port", port).stdout
    client = start_client("--port", port, "--wait", 2)
    job_id = client.run_script(WAIT_FOR_MARKER_REMOVAL, args={"mark": str(marker_path)})["job"]
    wait_until(marker_path.exists)
    assert client.call_tool("job", job=job_id, cancel=True)["status"] == "stopping"
    marker_path.unlink()
    wait_until(lambda: client.call_tool("job")["jobs"][-1]["status"] == "cancelled")
    assert "was undone" in client.expect_tool_error("job", job=job_id)
    assert client.get_object_names() == ["Camera", "Cube", "Light"]


def test_restart_between_calls_is_reported_once(start_client, start_blender):
    blender = start_blender()
    client = start_client("--port", blender.port)
    client.call_tool("save", path="~/a.blend")
    blender.kill()
    blender = start_blender(port=blender.port)
    error = client.expect_script_error(LOG_RUN, args={"index": 1, "padding": 0})
    for phrase in ("Another Blender", "a.blend", "untitled"):
        assert phrase in error
    run_logged_script(client, 2)
    assert read_run_log(blender) == [2]


def test_two_servers_share_one_blender(start_client, start_blender):
    blender = start_blender()

    def run_scripts(client, indices):
        for index in indices:
            run_logged_script(client, index)

    clients = [start_client("--port", blender.port) for _ in range(2)]
    with ThreadPoolExecutor() as pool:
        list(pool.map(run_scripts, clients, [range(60), range(60, 120)]))
    assert sorted(read_run_log(blender)) == list(range(120))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_use_is_stable_over_thousands_of_calls(start_client, start_blender):
    blender = start_blender()
    client = start_client("--port", blender.port)

    def run_calls_and_measure(call_count):
        for index in range(call_count):
            is_edit = index % 10 == 0
            client.run_script(f"bpy.data.objects['Cube'].location.x = {index}" if is_edit else f"print({index})")
        return get_resident_megabytes(client.process.pid), get_resident_megabytes(blender.process.pid)

    server_before, blender_before = run_calls_and_measure(1000)
    server_after, blender_after = run_calls_and_measure(2000)
    assert server_after - server_before < 1
    assert blender_after - blender_before < 5


def test_headless_blender_is_isolated_from_stdio_and_exits_with_server(headless_client):
    pid = headless_client.eval_script("import os; os.write(1, b'noise\\n'); assert os.read(0, 9) == b''; os.getpid()")
    assert headless_client.close() == 0
    assert headless_client.stdout_queue.empty()
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)


def test_headless_startup_failure_reports_cause(tmp_path, headless_options):
    python_without_bpy = tmp_path / "python-without-bpy"
    python_without_bpy.write_text(f'#!/bin/sh\nexec {sys.executable} -S -I "$@"\n')
    python_without_bpy.chmod(0o755)
    for options, expected_error in [
        (("--headless", "--blender", tmp_path / "missing"), "no program"),
        (("--headless", "--blender", python_without_bpy), "No module named 'bpy'"),
        ((*headless_options, "--open", "missing.blend"), "missing.blend"),
    ]:
        completed = run_command(tmp_path, *options, "call", "state")
        assert completed.returncode == 1
        assert expected_error in completed.stdout
        assert "Traceback" not in completed.stdout + completed.stderr


def test_failed_restart_still_reports_the_crash(start_client, headless_options, tmp_path):
    (tmp_path / "model.obj").write_text("v 0 0 0\nv 1 0 0\nv 0 1 0\nf 1 2 3\n")
    client = start_client(*headless_options, "--open", tmp_path / "model.obj")
    error = client.expect_script_error("import os; os.remove('model.obj'); os._exit(1)")
    assert "died during this call" in error
    assert "Its restart failed" in error


def test_cancellation_ends_a_blender_that_hangs_after_reading_its_program(start_client, tmp_path):
    executable = tmp_path / "blender"
    executable.write_text("#!/bin/sh\nhead -n 1 > /dev/null\necho $$ > pid\nexec sleep 600\n")
    executable.chmod(0o755)
    client = start_client("--headless", "--blender", executable)
    request_id = client.start_tool_call("state")
    wait_until(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text())
    client.cancel_request(request_id)
    wait_until(lambda: subprocess.run(["kill", "-0", (tmp_path / "pid").read_text().strip()]).returncode != 0)


def test_poll_interval_beyond_first_chunk_timeout_is_reported(start_patched_client, start_blender, tmp_path):
    """App Nap delays timers by 5 to 10 s, which exceeds both timeouts. All durations are scaled by 0.1."""
    constants = {
        "THROTTLE_THRESHOLD_SECONDS": 0.15,
        "FIRST_CHUNK_TIMEOUT_SECONDS": 0.4,
        "FETCH_TIMEOUTS_SECONDS": (0.5, 6),
    }
    port = start_blender(tick=1).port
    assert "NSAppSleepDisabled" in start_patched_client(constants, "--port", port).call_tool("state")["warnings"][-1]
    completed = run_command(tmp_path, "doctor", "--port", port, script=tmp_path / "patched" / "blender_mcp_server.py")
    assert "FAIL Round trip" in completed.stdout and "NSAppSleepDisabled" in completed.stdout


def test_host_that_vanishes_during_a_call_ends_the_wait(monkeypatch):
    """Unanswered keepalive probes close the call's socket, and new connections time out."""
    server = import_server()

    def time_out():
        raise server.ConnectTimeoutError

    with socket.create_server(("127.0.0.1", 0)) as listener:
        connection = server.AddonConnection("127.1", listener.getsockname()[1], use_fast_timer=False)
        with connection.open_socket() as call_socket:
            assert call_socket.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
            listener.accept()[0].close()
            monkeypatch.setattr(connection, "open_socket", time_out)
            with pytest.raises(server.ToolError, match="became unreachable"):
                connection.collect_response(server.PendingRequest(threading.Event()), call_socket, None, 0)


def test_worker_crash_names_its_signal(headless_client):
    error = headless_client.eval_script("""
        import sys
        server = next(module for name, module in sys.modules.items() if name.startswith('blender_mcp_half_'))
        worker = server.Worker()
        worker.start(server.run_copy_worker, [])
        worker.process.kill()
        worker.process.wait()
        worker.get_response().error
    """)
    assert ("exit status 1" if os.name == "nt" else "out of memory") in error
