"""Loss of the connection to a GUI Blender."""

from support.blender import wait_until
from support.scripts import INFINITE_LOOP


def test_script_is_rolled_back_when_server_is_killed(shared_gui_client, shared_gui_blender, marker_path):
    shared_gui_client.start_tool_call("exec", code=INFINITE_LOOP, args={"mark": str(marker_path)})
    wait_until(marker_path.exists)
    shared_gui_client.process.kill()
    assert shared_gui_blender.eval_expression("'Cone' in bpy.data.objects") is False
