"""The job scheduler, in process, with a fake Blender connection."""

import json
import math
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.blender import wait_until

pytestmark = pytest.mark.version_independent
SHORT_TIMEOUT = 0.05
LONG_TIMEOUT = 20


@pytest.fixture
def connection(server_module):
    """A connection that logs each committed request, and blocks before or after the commit while an event is clear."""

    class FakeConnection(server_module.BlenderConnection):
        def __init__(self):
            super().__init__()
            self.requests = []
            self.may_commit = threading.Event()
            self.may_commit.set()
            self.may_respond = threading.Event()
            self.may_respond.set()
            self.response_fields = {}

        def send_request(self, pending_request, request):
            assert self.may_commit.wait(LONG_TIMEOUT)
            pending_request.commit()
            self.requests.append(request)
            assert self.may_respond.wait(LONG_TIMEOUT)
            return server_module.RpcResponse(server_module.ToolResult(request.arguments), **self.response_fields)

        def list_scripts(self):
            return [request.arguments.get("code", request.operation) for request in self.requests]

    return FakeConnection()


@pytest.fixture
def scheduler(server_module, connection):
    yield server_module.JobScheduler(connection, server_module.ServiceSettings(LONG_TIMEOUT, quiet=True))
    connection.may_commit.set()
    connection.may_respond.set()


@pytest.fixture
def mcp_client(server_module):
    return server_module.Client()


@pytest.fixture
def submit(scheduler, mcp_client):
    """Function that submits a call of `blender_<tool>`, and returns a function that waits for its response."""

    def submit_call(tool="exec", timeout=None, cancel_event=None, **arguments):
        waiter = scheduler.submit_call(
            mcp_client, f"blender_{tool}", arguments, cancel_event or threading.Event(), timeout
        )
        return lambda: waiter(lambda status: None)

    return submit_call


@pytest.fixture
def start_background_job(submit, connection):
    """Function that blocks the connection with a script, and returns its job ID once the response timeout expires."""

    def start(code, **arguments):
        request_count = len(connection.requests)
        connection.may_respond.clear()
        wait_for_response = submit(code=code, timeout=0.001, **arguments)
        wait_until(lambda: len(connection.requests) > request_count)
        response = wait_for_response()
        assert response.result.fields["status"] == "running"
        assert response.result.fields["job"] == response.pending_job_id
        return response.pending_job_id

    return start


def wait_until_idle(scheduler):
    wait_until(lambda: not scheduler.has_unfinished_jobs())


def test_calls_run_one_at_a_time_in_arrival_order(submit, connection, scheduler):
    scripts = [str(index) for index in range(100)]
    connection.may_respond.clear()
    waiters = [submit(code=code) for code in scripts]
    wait_until(lambda: connection.requests)
    time.sleep(0.1)
    assert connection.list_scripts() == ["0"]
    connection.may_respond.set()
    assert [wait_for_response().result.fields["code"] for wait_for_response in waiters] == scripts
    assert connection.list_scripts() == scripts
    assert scheduler.registry.records == {}


def test_queued_call_starts_without_waiting_for_a_poll(server_module, submit, connection):
    server_module.CANCEL_POLL_SECONDS = server_module.STATUS_INTERVAL_SECONDS = LONG_TIMEOUT
    connection.may_respond.clear()
    submit(code="first")
    wait_for_response = submit(code="second")
    threading.Timer(0.1, connection.may_respond.set).start()
    start_time = time.monotonic()
    assert wait_for_response().result.fields == {"code": "second"}
    assert time.monotonic() - start_time < LONG_TIMEOUT / 2


def test_cancelled_queued_call_never_runs(submit, connection):
    connection.may_respond.clear()
    cancel_event = threading.Event()
    submit(code="first")
    wait_for_cancelled = submit(code="cancelled", cancel_event=cancel_event)
    wait_for_last = submit(code="last")
    cancel_event.set()
    assert "cancelled before it started" in wait_for_cancelled().error
    connection.may_respond.set()
    assert not wait_for_last().error
    assert connection.list_scripts() == ["first", "last"]


def test_uncommitted_call_is_withdrawn_at_timeout(submit, connection, scheduler):
    connection.may_commit.clear()
    assert submit(code="withdrawn", timeout=SHORT_TIMEOUT)().error == connection.timeout_message
    connection.may_commit.set()
    assert not submit(code="next")().error
    assert connection.list_scripts() == ["next"]
    assert submit("job")().result.fields == {"jobs": []}


def test_committed_call_becomes_background_job_at_timeout(submit, connection, start_background_job):
    job_id = start_background_job("slow")
    assert submit("job", job=job_id, timeout=SHORT_TIMEOUT)().pending_job_id == job_id
    connection.may_respond.set()
    for _ in range(2):
        assert submit("job", job=job_id)().result.fields == {"code": "slow"}
    assert submit("job")().result.fields == {"jobs": [{"job": job_id, "status": "done"}]}
    assert connection.list_scripts() == ["slow"]


def test_background_job_refuses_queued_and_new_calls(submit, connection, scheduler):
    connection.may_respond.clear()
    wait_for_slow = submit(code="slow", timeout=SHORT_TIMEOUT)
    wait_for_queued = submit(code="queued")
    wait_until(lambda: connection.requests)
    job_id = wait_for_slow().pending_job_id
    assert f"busy with job {job_id}" in wait_for_queued().error
    assert f"busy with job {job_id}" in submit(code="new")().error
    connection.may_respond.set()
    wait_until_idle(scheduler)
    assert connection.list_scripts() == ["slow"]


def test_call_runs_exactly_when_it_is_not_reported_as_not_run(submit, connection, scheduler):
    """Race the commit against the response timeout."""
    generator = random.Random(1)
    expected_scripts = []
    for index in range(200):
        connection.may_commit.clear()
        timer = threading.Timer(generator.uniform(0, 0.004), connection.may_commit.set)
        timer.start()
        response = submit(code=str(index), timeout=generator.uniform(0.0001, 0.004))()
        if not response.error:
            expected_scripts.append(str(index))
        timer.join()
        scheduler.wait_for_jobs(scheduler.registry.list_unfinished_jobs(), LONG_TIMEOUT)
    assert connection.list_scripts() == expected_scripts
    assert 0 < len(expected_scripts) < 200


@pytest.mark.parametrize("keep_partial", [False, True])
def test_call_completed_after_cancellation_is_undone(submit, connection, start_background_job, keep_partial):
    connection.response_fields = {"pushed_undo_step": True}
    job_id = start_background_job("edit", keep_partial=keep_partial)
    assert submit("job", job=job_id, cancel=True, timeout=SHORT_TIMEOUT)().result.fields["status"] == "stopping"
    connection.may_respond.set()
    assert ("was undone" in submit("job", job=job_id)().error) is not keep_partial
    assert connection.list_scripts() == (["edit"] if keep_partial else ["edit", "blender_undo"])


def test_call_saved_before_cancellation_is_not_undone(submit, connection, start_background_job):
    job_id = start_background_job("edit", save=True)
    connection.response_fields = {"pushed_undo_step": True}
    connection.requests[0].arguments["saved"] = True  # the connection returns the arguments as its result
    submit("job", job=job_id, cancel=True, timeout=SHORT_TIMEOUT)()
    connection.may_respond.set()
    assert submit("job", job=job_id)().result.fields["saved"]
    assert connection.list_scripts() == ["edit"]


def test_detached_job_rejoins_at_end_of_queue(server_module, submit, connection):
    may_rejoin = threading.Event()

    @server_module.tool(20, "Download", target=server_module.ExecutionTarget.HOST)
    def blender_download(call):
        call.release_queue_slot()
        assert may_rejoin.wait(LONG_TIMEOUT)
        return call.call_in_blender(server_module.blender_exec, code="import")

    wait_for_download = submit("download")
    connection.may_respond.clear()
    submit(code="first")
    submit(code="second")
    wait_until(lambda: connection.requests)
    may_rejoin.set()
    time.sleep(0.1)
    assert connection.list_scripts() == ["first"]
    connection.may_respond.set()
    assert wait_for_download().result.fields == {"code": "import"}
    assert connection.list_scripts() == ["first", "second", "import"]


def test_full_queue_refuses_call(server_module, submit, connection):
    server_module.MAX_QUEUED_JOBS = 2
    connection.may_respond.clear()
    waiters = [submit(code=code) for code in ("running", "a", "b")]
    assert "2 calls are already queued" in submit(code="refused")().error
    connection.may_respond.set()
    assert [wait_for_response().error for wait_for_response in waiters] == [""] * 3


def test_only_latest_finished_jobs_are_retained(server_module, submit, connection, scheduler, start_background_job):
    server_module.MAX_FINISHED_JOBS = 2
    job_ids = []
    for code in "abc":
        job_ids.append(start_background_job(code))
        connection.may_respond.set()
        wait_until_idle(scheduler)
    assert [status["job"] for status in submit("job")().result.fields["jobs"]] == job_ids[1:]
    assert "There is no job" in submit("job", job=job_ids[0])().error


def test_unexpected_exception_does_not_block_queue(server_module, submit):
    @server_module.tool(20, "Fail", target=server_module.ExecutionTarget.HOST)
    def blender_fail(call):
        raise KeyError("key")

    assert "The server failed (KeyError('key'))" in submit("fail")().error
    assert submit(code="next")().result.fields == {"code": "next"}


def test_call_options_apply_to_one_call(server_module, scheduler, connection, mcp_client):
    options = server_module.CallOptions("/project", True, "/project/a.blend")
    scheduler.call_and_wait(mcp_client, "blender_state", {}, options=options)
    scheduler.call_and_wait(mcp_client, "blender_state", {})
    assert [
        (request.working_directory, request.is_traced, request.recorded_filepath, request.is_macro)
        for request in connection.requests
    ] == [options, ("", False, None, False)]


def test_request_carries_identity_known_at_submission(server_module, submit, connection):
    identity = server_module.BlenderIdentity("instance", 1, "a.blend", False, "")
    connection.response_fields = {"known_identity": identity}
    for wait_for_response in [submit(code="first"), submit(code="concurrent")]:
        wait_for_response()
    submit(code="later")()
    assert [request.known_identity for request in connection.requests] == [None, None, identity]


def test_close_waits_for_foreground_call(submit, connection, scheduler):
    connection.may_respond.clear()
    cancel_event = threading.Event()
    wait_for_response = submit(code="quick", cancel_event=cancel_event)
    threading.Timer(0.1, connection.may_respond.set).start()
    scheduler.close(grace_seconds=LONG_TIMEOUT)
    assert not cancel_event.is_set()
    assert not wait_for_response().error


def test_close_cancels_background_job_immediately(connection, scheduler, start_background_job):
    cancel_event = threading.Event()
    start_background_job("slow", cancel_event=cancel_event)
    with ThreadPoolExecutor() as pool:
        pool.submit(scheduler.close, LONG_TIMEOUT)
        assert cancel_event.wait(LONG_TIMEOUT / 2)
        connection.may_respond.set()


def test_response_timeout_is_unlimited_without_blender_job(server_module):
    assert server_module.ServiceSettings(tools=["blender_exec"]).get_response_timeout(1) == math.inf
    assert server_module.ServiceSettings(response_timeout=7).get_response_timeout(None) == 7


def test_recording_has_one_entry_per_call(server_module, connection, mcp_client, tmp_path):
    path = tmp_path / "calls.jsonl"
    with server_module.open_recording(str(path)) as recording:
        scheduler = server_module.JobScheduler(connection, server_module.ServiceSettings(quiet=True), recording)
        scheduler.call_and_wait(mcp_client, "blender_exec", {"code": "1"})
        scheduler.call_and_wait(mcp_client, "blender_job", {})
    assert list(map(json.loads, path.read_text().splitlines()[1:])) == [
        {"tool": "blender_exec", "status": "ok", "arguments": {"code": "1"}, "reply_bytes": len('{"code":"1"}')}
    ]
    assert connection.requests[0].is_traced


def test_calls_in_one_stdio_write_do_not_learn_from_each_others_responses(
    server_module, scheduler, connection, mcp_client, tmp_path, monkeypatch
):
    connection.response_fields = {"known_identity": server_module.BlenderIdentity("1", 2, "other.blend", False, "")}
    call = {"jsonrpc": "2.0", "method": "tools/call", "params": {"name": "blender_save"}}
    (tmp_path / "stdin").write_text("".join(json.dumps({**call, "id": index}) + "\n" for index in range(3)))
    parse_message = server_module.parse_message

    def parse_slowly(*arguments):
        time.sleep(SHORT_TIMEOUT)  # the previous call finishes meanwhile
        return parse_message(*arguments)

    monkeypatch.setattr(server_module, "parse_message", parse_slowly)
    with open(tmp_path / "stdin") as stdin, open(tmp_path / "stdout", "w") as stdout, monkeypatch.context() as patch:
        patch.setattr("sys.stdin", stdin)
        patch.setattr("sys.stdout", stdout)
        server_module.serve_stdio(server_module.McpSession(scheduler, mcp_client))
    assert [request.known_identity for request in connection.requests] == [None] * 3
    assert mcp_client.known_identity.filepath == "other.blend"
