"""The sidebar panel, operated with the mouse."""

import time

from support.blender import wait_until

MOVE_CUBE = "bpy.data.objects['Cube'].location.x += 1"
PAUSE_BUTTON_X = 420  # Resume replaces it
DISCONNECT_BUTTON_X = 545
SHOW_PANEL = """
area = next(area for area in bpy.context.window_manager.windows[0].screen.areas if area.type == 'VIEW_3D')
region = next(region for region in area.regions if region.type == 'UI')
region.active_panel_category = 'Agent'
region.tag_redraw()
"""
RESUME_FROM_TIMER = """
def resume():
    bpy.app.driver_namespace['has_run'] = True
    bpy.ops.mcp_agent.resume('INVOKE_DEFAULT')
bpy.app.timers.register(resume)
"""


def get_control_state(blender, name):
    return blender.run_code(f"import sys; value = sys.blender_mcp_user_control.{name}")


def click_button(blender, x, state_name, expected):
    blender.send_input(f"at {x - 3} 152", f"at {x} 153", "click 1")
    wait_until(lambda: get_control_state(blender, state_name) == expected)


def test_buttons_pause_disconnect_and_resume(gui_client, gui_blender, start_patched_client, tmp_path):
    initial_handler_count = gui_blender.eval_expression("len(bpy.app.handlers.load_post)")
    path = gui_client.call_tool("save", path="~/scene.blend")["file"]
    panel_id = gui_blender.eval_expression("id(bpy.types.MCP_AGENT_PT_control)")
    other_version = start_patched_client({"VERSION": "99.0.0"}, "--port", gui_blender.port)
    other_version.run_script(f"# Reopen\nbpy.ops.wm.open_mainfile(filepath={path!r})")
    assert gui_blender.eval_expression("id(bpy.types.MCP_AGENT_PT_control)") == panel_id
    assert get_control_state(gui_blender, "recent_calls[-1]")[0].endswith("exec Reopen")
    for key in ("ctrl+space", "n"):
        gui_blender.move_pointer_to_viewport()
        gui_blender.send_input(f"key {key}")
        time.sleep(1)
    gui_blender.run_code(SHOW_PANEL)

    gui_client.run_script(MOVE_CUBE)
    click_button(gui_blender, PAUSE_BUTTON_X, "is_paused", True)
    gui_blender.run_code(RESUME_FROM_TIMER)
    wait_until(lambda: gui_blender.eval_expression("'has_run' in bpy.app.driver_namespace"))
    assert "the user has paused" in gui_client.expect_script_error(MOVE_CUBE)
    click_button(gui_blender, PAUSE_BUTTON_X, "is_paused", False)
    assert gui_client.call_tool("undo")["changes"] == {"changed": ["Cube"]}  # so the buttons added no undo step

    # The deadline keeps the recovery copy of this edit pending, so only Disconnect can write it.
    slow_client = start_patched_client(
        {"RECOVERY_IDLE_SECONDS": 600, "RECOVERY_MAX_DELAY_SECONDS": 600}, "--port", gui_blender.port
    )
    slow_client.run_script("bpy.data.objects['Cube'].name = 'PendingWork'")
    click_button(gui_blender, DISCONNECT_BUTTON_X, "is_disconnected", True)
    assert "disconnected" in gui_client.expect_tool_error("state")
    assert gui_blender.eval_expression("len(bpy.app.handlers.load_post)") == initial_handler_count
    assert gui_blender.get_poll_interval() >= 0.25
    assert any(b"PendingWork" in copy.read_bytes() for copy in (tmp_path / ".blender-mcp" / "recovery").iterdir())
    click_button(gui_blender, PAUSE_BUTTON_X, "is_paused", False)
    assert "untracked" in gui_client.call_tool("state")["meanwhile"]
