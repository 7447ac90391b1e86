"""The command-line interface."""

import json
import subprocess

import pytest
from support.blender import build_environment, find_free_port
from support.client import SERVER_PYTHON, run_command
from support.paths import SERVER_SCRIPT

pytestmark = pytest.mark.version_independent


@pytest.mark.parametrize(
    "args", [("call", "exec", "-"), ("replay", "/dev/stdin"), ("--record", "large", "call", "state")]
)
def test_oversized_line_is_rejected_within_a_memory_limit(tmp_path, args):
    with open(tmp_path / "large", "wb") as file:
        file.truncate(2**31)
    limited_shell = ["bash", "-c", 'ulimit -v 1000000; exec "$@" <large', "bash"]
    command = [*limited_shell, SERVER_PYTHON, SERVER_SCRIPT, "--port", str(find_free_port()), *args]
    completed = subprocess.run(command, env=build_environment(tmp_path), cwd=tmp_path, capture_output=True, text=True)
    assert completed.returncode == 1
    assert "over the limit" in completed.stderr


def test_unsaved_headless_edit_has_a_warning(tmp_path, headless_options):
    completed = run_command(tmp_path, *headless_options, "call", "exec", "code=bpy.ops.object.add()")
    assert "This edit was not saved" in json.loads(completed.stdout)["warnings"][0]


@pytest.mark.parametrize("filename", ["invalid.blend", "invalid.glb", "invalid.stl"])
def test_unreadable_startup_file_is_named_in_the_error(tmp_path, headless_options, filename):
    (tmp_path / filename).write_text("not a scene")
    completed = run_command(tmp_path, *headless_options, "--open", filename, "call", "state")
    assert completed.returncode == 1
    assert f"cannot read {tmp_path / filename}" in completed.stdout
    assert "Could not start" not in completed.stdout


def test_help_is_short_and_has_examples(run_cli):
    output = run_cli(0, "--help")
    assert "examples:" in output
    assert len(output.splitlines()) < 45


def test_call_reads_stdin_or_json_and_waits_for_the_result(run_cli, headless_options):
    assert '{"result":"é"}' in run_cli(0, *headless_options, "call", "exec", "-", stdin="\ufeff'é'\r\n")
    assert '"size":[2,2,2]' in run_cli(0, "call", "blender_bounds", '{"objects": "Cube"}', *headless_options)
    assert "ZeroDivisionError" in run_cli(1, *headless_options, "call", "exec", '{"code": "1 / 0"}')
    assert '"floating":0' in run_cli(0, *headless_options, "call", "exec", "check=true", "-", stdin="pass")
    slow_script = "import time; time.sleep(0.5); 2"
    assert '"result":2' in run_cli(0, *headless_options, "--wait", 0.1, "call", "exec", "-", stdin=slow_script)


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        (["call"], "operands of 'call' must be between 1 and 99"),
        (["call", "boundz"], "closest match is blender_bounds"),
        (["--tools", "boundz"], "closest match is blender_bounds"),
        (["call", "state", "{"], "got '{'"),
        (["unknown"], "no command 'unknown'"),
        (["--port", "x"], "between 0 and 65535, got 'x'"),
        (["--open", "a.blend"], "require --headless or --session"),
    ],
)
def test_invalid_usage_exits_with_status_2(run_cli, args, expected):
    assert expected in run_cli(2, *args)


def test_tools_option_disables_the_other_tools(start_client):
    client = start_client("--tools", "save,exec,blender_state")
    tool_names = [tool["name"] for tool in client.call_method("tools/list")["result"]["tools"]]
    assert tool_names == ["blender_exec", "blender_state", "blender_save"]
    assert "--tools" in client.expect_tool_error("look")
