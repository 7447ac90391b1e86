"""blender_exec: timeouts and interruption."""

import pytest
from support.blender import wait_until
from support.scripts import INFINITE_LOOP


@pytest.mark.parametrize(
    "loop",
    [
        "while True:\n try:\n  while True:\n   try: time.sleep(0.01)\n   except: pass\n except BaseException: pass",
        "while True:\n with contextlib.suppress(BaseException): time.sleep(0.01)",
        "errors = []\nwhile True:\n try: time.sleep(0.01)\n except BaseException as error: errors.append(error)",
    ],
)
def test_timeout_interrupts_a_script_that_suppresses_exceptions(headless_client, loop):
    assert "timeout of 0.2 s" in headless_client.expect_script_error("import contextlib, time\n" + loop, timeout=0.2)


def test_timeout_runs_finally_blocks(headless_client):
    code = "try:\n count = 0\n while True: count += 1\nfinally:\n print('first')\n print('second')"
    assert headless_client.expect_script_error(code, timeout=0.2).endswith("first\nsecond\n")


def test_timeout_interrupts_and_rolls_back_an_infinite_loop(client, marker_path):
    text = client.expect_script_error(INFINITE_LOOP, args={"mark": str(marker_path)}, timeout=0.3)
    assert "timeout of 0.3 s" in text and "Rolled back" in text and "Cone" not in client.get_object_names()


@pytest.mark.parametrize(
    "statement",
    [
        "bpy.ops.object.select_all()",
        "bpy.context.scene.frame_set(3)",
        "bpy.context.object.location.x += 1; bpy.context.view_layer.update()",
    ],
)
@pytest.mark.parametrize("with_handlers", [False, True])
def test_timeout_interrupts_a_loop_of_native_calls(client, statement, with_handlers):
    """The first Python code to run after the timeout is then a handler, whose exceptions Blender suppresses."""
    script = "bpy.context.object.modifiers.new('Slow', 'REMESH').voxel_size = 0.03\n"
    if with_handlers:
        script += "for event in ('depsgraph_update_pre', 'frame_change_pre', 'depsgraph_update_post'):\n"
        script += "    getattr(bpy.app.handlers, event).insert(0, lambda *_: __import__('time').sleep(0.02))\n"
    text = client.expect_script_error(f"{script}while True: {statement}", timeout=0.5)
    assert "timeout of 0.5 s" in text and "as it was" in text


def test_keep_partial_reports_the_last_operator_before_a_timeout(client):
    client.run_script("""
        for _ in range(20):
            bpy.ops.mesh.primitive_cube_add()
        for obj in bpy.data.objects[2:-1]:
            obj.modifiers.new('Slow', 'REMESH').voxel_size = 0.02
    """)
    script = """
        for obj in bpy.data.objects[2:-1]:
            with bpy.context.temp_override(selected_editable_objects=[obj], active_object=obj):
                bpy.ops.object.shade_smooth()
        while True: pass
    """
    text = client.expect_script_error(script, timeout=0.3, keep_partial=True)
    smooth_names = client.eval_script("[obj.name for obj in bpy.data.objects[2:-1] if obj.data.polygons[0].use_smooth]")
    assert smooth_names and all(f'"{name}"' in text for name in smooth_names), text
    assert "Error in" not in text


def test_timeout_during_save_or_open_reports_the_file_operation(client, tmp_path):
    paths = {name: str(tmp_path / f"{name}.blend") for name in ("first", "second")}
    client.run_script("bpy.ops.mesh.primitive_grid_add(x_subdivisions=1000, y_subdivisions=1000)")
    save_script = "bpy.ops.wm.save_as_mainfile(filepath=args['first'], compress=True)\nwhile True: pass"
    text = client.expect_script_error(save_script, args=paths, timeout=0.1)
    assert ("save stays on disk" in text) == (tmp_path / "first.blend").exists() and "Error in" not in text
    client.call_tool("save", path=paths["first"], overwrite=True)
    client.call_tool("save", path=paths["second"])
    text = client.expect_script_error(
        "bpy.ops.wm.open_mainfile(filepath=args['first'])\nwhile True: pass", args=paths, timeout=0.02
    )
    assert ("opened a file" in text) == (client.call_tool("state")["file"] == paths["first"]) and "Error in" not in text


def test_no_other_thread_runs_during_operators_before_python_3_12(headless_client, marker_path):
    """The crash is intermittent, so this tests for its cause: another thread that uses CPU time."""
    script = """
import sys, threading, time
def get_thread_cpu_times():
    thread_ids = [thread.ident for thread in threading.enumerate() if thread is not threading.current_thread()]
    return {(thread_id, time.clock_gettime_ns(time.pthread_getcpuclockid(thread_id))) for thread_id in thread_ids}
time.sleep(0.5)
sys.get_thread_cpu_times, sys.initial_cpu_times = get_thread_cpu_times, get_thread_cpu_times()
open(args['mark'], 'w').close()
while True: bpy.ops.object.select_all()
"""
    request_id = headless_client.start_tool_call("exec", code=script, args={"mark": str(marker_path)})
    wait_until(marker_path.exists)
    headless_client.cancel_request(request_id)
    active_thread_count, can_crash = headless_client.eval_script(
        "import sys; len(sys.initial_cpu_times - sys.get_thread_cpu_times()), sys.version_info < (3, 12)"
    )
    assert active_thread_count == (0 if can_crash else 1)  # where it is safe, one thread polls for cancellation
