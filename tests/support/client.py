"""A minimal MCP client that runs the server as a subprocess over stdio."""

import base64
import contextlib
import itertools
import json
import os
import queue
import subprocess
import sys
import textwrap
import threading
from pathlib import Path

from .blender import build_environment
from .paths import SERVER_SCRIPT

SERVER_PYTHON = os.environ.get("SERVER_PYTHON", sys.executable)
# Python caches the bytecode of a module but not of a script, so this saves half a second at each start.
CACHED_SERVER_COMMAND = (
    SERVER_PYTHON,
    "-c",
    f"import runpy, sys; sys.dont_write_bytecode = False; sys.path[0] = {str(SERVER_SCRIPT.parent)!r}; "
    f"runpy.run_module({SERVER_SCRIPT.stem!r}, run_name='__main__', alter_sys=True)",
)
# The `_meta` of a request in the stateless protocol revision.
STATELESS_META = {
    "io.modelcontextprotocol/protocolVersion": "2026-07-28",
    "io.modelcontextprotocol/clientCapabilities": {},
}


def run_command(home_directory, *arguments, stdin="", script=SERVER_SCRIPT, timeout=120, **variables):
    """Run the server's CLI with `arguments` and the environment `variables`. Return the CompletedProcess."""
    return subprocess.run(
        [SERVER_PYTHON, str(script), *map(str, arguments)],
        env=build_environment(home_directory, **variables),
        cwd=home_directory,
        input=stdin,
        capture_output=True,
        encoding="utf-8",
        timeout=timeout,
    )


def reject_json_constant(constant):
    raise AssertionError(f"{constant} is not valid JSON")


class McpClient:
    """Starts the server with the command-line `options` and the environment `variables`."""

    def __init__(self, home_directory, *options, command=(SERVER_PYTHON, SERVER_SCRIPT), **variables):
        self.home_directory = Path(home_directory)
        self.request_ids = itertools.count(1)
        self.stdout_queue = queue.Queue()
        self.buffered_responses = {}
        self.notifications = []
        with open(self.home_directory / "server.log", "ab") as log:
            self.process = subprocess.Popen(
                list(map(str, (*command, *options))),
                env=build_environment(home_directory, **variables),
                cwd=home_directory,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
            )
        self.reader_thread = threading.Thread(target=self.read_stdout, daemon=True)
        self.reader_thread.start()

    def read_stdout(self):
        for line in self.process.stdout:
            self.stdout_queue.put(line)

    def write_message(self, message):
        """Write `message` as one line: bytes unchanged, any other value as JSON."""
        data = message if isinstance(message, bytes) else json.dumps(message).encode()
        self.process.stdin.write(data + b"\n")
        self.process.stdin.flush()

    def read_message(self, timeout=180):
        return json.loads(self.stdout_queue.get(timeout=timeout), parse_constant=reject_json_constant)

    def send_request(self, method, **params):
        """Send a request without waiting for the response. Return the request ID."""
        request_id = next(self.request_ids)
        self.write_message({"jsonrpc": "2.0", "id": request_id, "method": method, "params": params})
        return request_id

    def wait_for_response(self, request_id):
        while request_id not in self.buffered_responses:
            message = self.read_message()
            if "id" in message:
                assert message["id"] not in self.buffered_responses, f"duplicate response to request {message['id']}"
                self.buffered_responses[message["id"]] = message
            else:
                self.notifications.append(message)
        return self.buffered_responses.pop(request_id)

    def call_method(self, method, **params):
        """Send a request and return its JSON-RPC response."""
        return self.wait_for_response(self.send_request(method, **params))

    def cancel_request(self, request_id):
        self.write_message({"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": request_id}})

    def start_tool_call(self, tool, **arguments):
        """Call `blender_<tool>` without waiting for the result. Return the request ID."""
        return self.send_request("tools/call", name="blender_" + tool, arguments=arguments)

    def wait_for_tool_result(self, request_id):
        """Return (isError, text) of a tool call. Store its image, or None, in `self.image`."""
        result = self.wait_for_response(request_id)["result"]
        text, *images = result["content"]
        assert len(text["text"]) <= 24_000 and len(json.dumps(result)) < 2**20
        self.image = base64.b64decode(images[0]["data"]) if images else None
        return result["isError"], text["text"]

    def call_tool(self, tool, **arguments):
        """Call `tool`, assert that it succeeds, and return its parsed result."""
        is_error, text = self.wait_for_tool_result(self.start_tool_call(tool, **arguments))
        assert not is_error, text
        return json.loads(text, parse_constant=reject_json_constant)

    def expect_tool_error(self, tool, **arguments):
        """Call `tool`, assert that it fails without an internal error, and return the error text."""
        is_error, text = self.wait_for_tool_result(self.start_tool_call(tool, **arguments))
        assert is_error and "blender_mcp_server.py" not in text and "failed inside Blender" not in text, text
        return text

    def wait_for_job(self, result):
        """Poll `blender_job` while `result` refers to a job. Return the final result."""
        while "job" in result:
            result = self.call_tool("job", job=result["job"])
        return result

    def run_script(self, code, **arguments):
        return self.call_tool("exec", code=textwrap.dedent(code), **arguments)

    def eval_script(self, code, **arguments):
        """Run `code` and return the `result` field of the tool result, or None."""
        return self.run_script(code, **arguments).get("result")

    def expect_script_error(self, code, **arguments):
        return self.expect_tool_error("exec", code=textwrap.dedent(code), **arguments)

    def get_script_warnings(self, code):
        """Run `code` and return its warnings as one string."""
        return " ".join(self.run_script(code).get("warnings", ()))

    def get_object_names(self):
        return sorted(self.eval_script("bpy.data.objects.keys()"))

    def get_bounds(self, *objects, **arguments):
        """Return the total bounds of `objects` as [min_x, min_y, min_z, max_x, max_y, max_z]."""
        total = self.call_tool("bounds", objects=objects, **arguments)["total"]
        return total["min"] + total["max"]

    def close(self):
        """Close the server's stdin and return its exit status."""
        with contextlib.suppress(OSError):
            self.process.stdin.close()
        try:
            return self.process.wait(20)
        finally:
            self.process.kill()
            self.reader_thread.join(5)
