"""blender_job, and the queueing and cancellation of calls."""

import queue

import pytest
from support.blender import wait_until
from support.scripts import ADD_CONE_AND_MARKER, INFINITE_LOOP, LIGHT_ENERGY, WAIT_FOR_MARKER_REMOVAL

DEFAULT_OBJECT_NAMES = ["Camera", "Cube", "Light"]
WAIT_IN_NATIVE_CODE = """
import os, shlex
os.system(f"while [ -e {shlex.quote(args['mark'])} ]; do sleep 0.05; done")
"""


@pytest.fixture
def short_wait_client(start_client, blender_options):
    """A client with a response timeout of 2 s, whose Blender has started."""
    client = start_client(*blender_options, "--wait", 2)
    client.wait_for_job(client.call_tool("state"))
    return client


@pytest.mark.version_independent
def test_cancellation_honors_keep_partial(start_client, headless_options):
    client = start_client(*headless_options, "--wait", 2)
    client.wait_for_job(client.call_tool("state"))
    job_id = client.run_script(f"{LIGHT_ENERGY} = 3\nwhile True: pass", keep_partial=True)["job"]
    assert "Kept, as asked" in client.expect_tool_error("job", job=job_id, cancel=True)
    assert client.eval_script(LIGHT_ENERGY) == 3


@pytest.mark.version_independent
def test_call_is_awaited_if_blender_job_is_disabled(start_client, headless_options):
    client = start_client(*headless_options, "--tools", "exec", "--wait", 0.2)
    assert client.run_script("import time; time.sleep(0.6); 'finished'") == {"result": "finished"}


@pytest.mark.version_independent
def test_slow_call_becomes_job_and_blocks_other_calls(short_wait_client, marker_path):
    client = short_wait_client
    slow_id = client.start_tool_call("exec", code=WAIT_FOR_MARKER_REMOVAL, args={"mark": str(marker_path)})
    queued_id = client.start_tool_call("exec", code="bpy.ops.object.add()")
    assert '"status":"running"' in client.wait_for_tool_result(slow_id)[1]
    status = client.call_tool("job")["jobs"][-1]  # the call that started Blender may be an earlier job
    job_id = status["job"]
    for error in (client.wait_for_tool_result(queued_id)[1], client.expect_tool_error("state")):
        assert f"busy with job {job_id}" in error
        assert "cone_add" in error
    assert client.call_tool("job", job=job_id)["status"] == "running"

    marker_path.unlink()
    result = client.wait_for_job(status)
    assert result["result"] == "through"
    assert result["changes"]["added"] == ["Cone"]
    assert client.get_object_names() == sorted([*DEFAULT_OBJECT_NAMES, "Cone"])
    assert client.call_tool("job", job=job_id, cancel=True) == result
    assert job_id in client.expect_tool_error("job", job="unknown")


def test_cancelled_job_is_rolled_back(short_wait_client, marker_path):
    job_id = short_wait_client.run_script(INFINITE_LOOP, args={"mark": str(marker_path)})["job"]
    error = short_wait_client.expect_tool_error("job", job=job_id, cancel=True)
    assert "cancelled" in error
    assert "Rolled back" in error
    assert short_wait_client.get_object_names() == DEFAULT_OBJECT_NAMES


def test_cancellation_is_pending_during_native_call(short_wait_client, marker_path):
    client = short_wait_client
    job_id = client.run_script(ADD_CONE_AND_MARKER + WAIT_IN_NATIVE_CODE, args={"mark": str(marker_path)})["job"]
    try:
        status = client.call_tool("job", job=job_id, cancel=True)
    finally:
        marker_path.unlink()
    assert status["status"] == "stopping"
    assert "pending" in status["note"]
    wait_until(lambda: client.call_tool("job")["jobs"][-1]["status"] == "cancelled")
    assert client.get_object_names() == DEFAULT_OBJECT_NAMES


def test_cancelled_requests_get_no_response_and_queued_one_never_runs(client, marker_path):
    args = {"mark": str(marker_path)}
    running_id = client.start_tool_call("exec", code=INFINITE_LOOP, args=args)
    queued_id = client.start_tool_call("exec", code="open(args['mark'], 'w').write('ran')", args=args)
    wait_until(marker_path.exists)
    client.cancel_request(queued_id)
    client.cancel_request(running_id)
    assert client.get_object_names() == DEFAULT_OBJECT_NAMES
    assert marker_path.read_text() == ""
    assert not client.buffered_responses
    with pytest.raises(queue.Empty):
        client.read_message(0.3)
