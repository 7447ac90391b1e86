"""The server's system access, audited against its module docstring."""

import ast
import json
import os
import re
from collections import defaultdict

import pytest
from support.blender import wait_until
from support.client import run_command
from support.paths import SERVER_SCRIPT

pytestmark = pytest.mark.version_independent
DOCSTRING = ast.get_docstring(ast.parse(SERVER_SCRIPT.read_text(encoding="utf-8")))
# A sitecustomize module that logs one [category, target] line per audit event.
AUDIT_HOOK_SOURCE = """
import json, os, sys
log_file = open(os.environ["AUDIT_LOG"], "a", buffering=1)
def log_event(event, args):
    if "bpy" in sys.modules:
        pass  # this is a headless Blender, not the server
    elif event == "open" and isinstance(args[0], str) and args[2] & (os.O_WRONLY | os.O_RDWR):
        print(json.dumps(["write", args[0]]), file=log_file)
    elif event in ("os.mkdir", "os.rename"):
        print(json.dumps(["write", os.fspath(args[1] if event == "os.rename" else args[0])]), file=log_file)
    elif event == "subprocess.Popen":
        print(json.dumps(["process", list(args[1])]), file=log_file)
    elif event in ("os.system", "os.exec", "os.fork", "os.spawn"):
        print(json.dumps(["process", [event]]), file=log_file)
    elif event in ("socket.connect", "socket.bind"):
        print(json.dumps([event, args[1]]), file=log_file)
sys.addaudithook(log_event)
"""


def read_audit_log(path):
    """Return the list of targets of each category."""
    targets = defaultdict(list)
    for category, target in map(json.loads, path.read_text().splitlines()):
        targets[category].append(target)
    return targets


def test_commands_use_only_documented_files_processes_and_sockets(
    tmp_path, start_client, start_blender, headless_options
):
    home, temporary_directory, hook_directory = (tmp_path / name for name in ("home", "temporary", "hooks"))
    for directory in (home, temporary_directory, hook_directory):
        directory.mkdir()
    (hook_directory / "sitecustomize.py").write_text(AUDIT_HOOK_SOURCE)
    variables = {
        "PYTHONPATH": str(hook_directory),
        "AUDIT_LOG": str(tmp_path / "audit.log"),
        "TMPDIR": str(temporary_directory),
        "PYTHONDONTWRITEBYTECODE": "1",
    }
    port = start_blender().port
    recording, bundle, config = (str(home / name) for name in ("calls.jsonl", "blender.mcpb", "config.json"))
    edit_args = "call", "exec", "code=bpy.ops.object.add()"
    for args in [
        ("install", "--config", config, "--port", port),
        ("doctor", "--config", config),
        ("--port", port, "--record", recording, *edit_args),
        (*headless_options, "replay", recording),
        (*headless_options, "call", "look", "size=64"),
        (*headless_options, "call", "assets", "limit=1"),
        (*headless_options, "--session", "a", *edit_args),
        ("sessions",),
        ("--session", "a", "close"),
        ("bundle", bundle),
        ("uninstall", "--config", config),
        (),
    ]:
        completed = run_command(home, *args, **variables)
        assert completed.returncode == 0, completed.stdout + completed.stderr
    http_server = start_client("--http", 0, HOME=str(home), **variables)
    wait_until(lambda: "/mcp" in (tmp_path / "server.log").read_text())
    http_server.process.terminate()

    targets = read_audit_log(tmp_path / "audit.log")
    data_directory = home / ".blender-mcp"
    documented_paths = [data_directory / name.rstrip("/,") for name in re.findall(r"~/\.blender-mcp/(\S+)", DOCSTRING)]
    allowed_prefixes = (*map(str, documented_paths), str(temporary_directory), os.devnull, recording, bundle, config)
    written_paths = set(targets["write"]) - {str(home), str(data_directory)}
    assert {recording, bundle, config} <= written_paths
    for path in written_paths:
        is_removed_draft = path.endswith(".new") and not os.path.exists(path)
        assert path.startswith(allowed_prefixes) or is_removed_draft, path
    data_paths = [str(path) for path in data_directory.rglob("*")]
    assert str(data_directory / "token") in data_paths
    assert [path for path in data_paths if not path.startswith(allowed_prefixes)] == []

    programs = {command[1] if "keep" in command else command[0] for command in targets["process"]}
    assert programs == {headless_options[2], str(SERVER_SCRIPT)}
    assert {address[0] for address in targets["socket.connect"] + targets["socket.bind"]} == {"127.0.0.1"}
    assert len(targets["socket.bind"]) == 2  # the session, and --http


def test_docstring_lists_the_handlers_left_in_blender(headless_client):
    events = headless_client.eval_script("""
        lists = {event: getattr(bpy.app.handlers, event) for event in dir(bpy.app.handlers)}
        [event for event, handlers in lists.items() if isinstance(handlers, list)
         if any(handler.__module__.startswith("blender_mcp") for handler in handlers)]
    """)
    handler_text = DOCSTRING.partition("handlers:")[2].partition("timers:")[0]
    assert events
    assert set(events) == set(re.findall(r"\w+_(?:pre|post)\b", handler_text))
