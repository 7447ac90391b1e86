"""blender_job, and the queueing and cancellation of calls, in a GUI Blender."""

from support.blender import wait_until
from support.scripts import WAIT_FOR_MARKER_REMOVAL


def test_call_cancelled_while_another_server_blocks_blender_never_runs(start_client, shared_gui_blender, marker_path):
    blocking_client = start_client("--port", shared_gui_blender.port)
    client = start_client("--port", shared_gui_blender.port, "--wait", 2)
    client.wait_for_job(client.call_tool("state"))
    blocking_id = blocking_client.start_tool_call("exec", code=WAIT_FOR_MARKER_REMOVAL, args={"mark": str(marker_path)})
    wait_until(marker_path.exists)
    job_id = client.run_script("bpy.ops.object.add()")["job"]
    assert client.call_tool("job", job=job_id, cancel=True)["status"] == "stopping"
    marker_path.unlink()
    is_error, text = blocking_client.wait_for_tool_result(blocking_id)
    assert not is_error, text
    assert "Nothing ran" in client.expect_tool_error("job", job=job_id)
    assert blocking_client.get_object_names() == ["Camera", "Cone", "Cube", "Light"]
