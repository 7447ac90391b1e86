"""Relays one task's MCP traffic between an agent and a stdio server. It logs, counts, and enforces the budget."""

import contextlib
import dataclasses
import json
import os
import re
import socket
import socketserver
import subprocess
import threading
import time

SCRIPT_PATH_PATTERN = re.compile(r"""[^\s'"(),=]+\.py\b""")
SERVER_EXIT_TIMEOUT = 10


@dataclasses.dataclass
class Usage:
    calls: int = 0
    bytes: int = 0  # arguments, the text of results, and script files that the arguments name
    images: int = 0
    image_bytes: int = 0  # base64
    tool_list_bytes: int = 0
    tool_seconds: float = 0


def count_json_bytes(value):
    return len(json.dumps(value, separators=(",", ":"), ensure_ascii=False).encode(errors="replace"))


def count_text_bytes(response):
    """Return the size of the text in a tools/call `response`. Structured content counts only if there is no text."""
    if "error" in response:
        return count_json_bytes(response["error"])
    result = response["result"]
    texts = [block["text"] for block in result.get("content", ()) if block["type"] == "text"]
    if not texts and "structuredContent" in result:
        return count_json_bytes(result["structuredContent"])
    return len("".join(texts).encode(errors="replace"))


def parse_message(line):
    """Return the JSON object in `line`. Any other line becomes {"invalid": text}, so that it is still logged."""
    with contextlib.suppress(ValueError):
        if isinstance(message := json.loads(line), dict):
            return message
    return {"invalid": line.decode(errors="replace")}


class Meter:
    """Logs and counts the traffic of all connections of `task`, and applies the task's user edit in `blender`."""

    def __init__(self, task, blender, log, max_calls, max_bytes):
        self.task = task
        self.blender = blender
        self.log = log
        self.max_calls = max_calls
        self.max_bytes = max_bytes
        self.usage = Usage()
        self.exceeded_budget = None
        self.has_user_edited = False
        self.completed_calls = 0
        self.counted_scripts = set()
        self.start_time = time.monotonic()
        self.lock = threading.Lock()

    def write_log(self, sender, message):
        entry = {"seconds": round(time.monotonic() - self.start_time, 3), "from": sender, "message": message}
        print(json.dumps(entry), file=self.log, flush=True)

    def count_script_bytes(self, arguments):
        """Return the size of the scripts that `arguments` name. Each content counts once, and task inputs never."""
        byte_count = 0
        for text in (value for value in arguments.values() if isinstance(value, str)):
            for name in {text, *SCRIPT_PATH_PATTERN.findall(text)}:
                path = self.task.directory / name.removeprefix("//")
                if path.suffix == ".py" and os.path.isfile(path) and path not in self.task.input_files:
                    source = path.read_bytes()
                    byte_count += 0 if source in self.counted_scripts else len(source)
                    self.counted_scripts.add(source)
        return byte_count

    def apply_user_edit(self):
        self.has_user_edited = True
        self.write_log("user", {"code": self.task.user_edit})
        try:
            self.blender.apply_edit(self.task.user_edit)
        except (OSError, ValueError, AssertionError) as error:  # the agent may have removed what the edit refers to
            self.write_log("user", {"error": repr(error)})

    def admit_request(self, request):
        """Record `request`. Return None to forward it, or the response that refuses it."""
        with self.lock:
            if request.get("method") != "tools/call":
                self.write_log("agent", request)
                return None
            if self.usage.calls >= self.max_calls or self.usage.bytes >= self.max_bytes:
                self.exceeded_budget = "calls" if self.usage.calls >= self.max_calls else "bytes"
                text = f"The task's budget of {self.exceeded_budget} is exhausted. Nothing ran. Give your final reply."
                result = {"isError": True, "content": [{"type": "text", "text": text}]}
                self.write_log("relay", {"refused": request})
                return {"jsonrpc": "2.0", "id": request.get("id"), "result": result}
            # The edit is applied just before a call, so that the agent always has a chance to notice it.
            if self.task.user_edit and not self.has_user_edited and self.completed_calls >= self.task.user_edit_after:
                self.apply_user_edit()
            self.write_log("agent", request)
            arguments = request.get("params", {}).get("arguments") or {}
            self.usage.calls += 1
            self.usage.bytes += count_json_bytes(arguments) + self.count_script_bytes(arguments)
            return None

    def record_response(self, response, method, seconds):
        """Record a server message. `method` is that of the request that it answers after `seconds`, or None."""
        with self.lock:
            self.write_log("server", response)
            result = response.get("result", {})
            if method == "tools/list":
                self.usage.tool_list_bytes = count_json_bytes(result.get("tools", []))
            elif method == "tools/call":
                images = [block["data"] for block in result.get("content", ()) if block["type"] == "image"]
                self.completed_calls += 1
                self.usage.bytes += count_text_bytes(response)
                self.usage.images += len(images)
                self.usage.image_bytes += sum(map(len, images))
                self.usage.tool_seconds += seconds


class ConnectionHandler(socketserver.StreamRequestHandler):
    """Serves one connection from connect.py with a server process of its own."""

    disable_nagle_algorithm = True

    def handle(self):
        self.pending_requests = {}
        self.write_lock = threading.Lock()
        process = self.server.start_server_process(self.connection)
        response_thread = threading.Thread(target=self.forward_responses, args=(process,), daemon=True)
        response_thread.start()
        try:
            with contextlib.suppress(ConnectionError), process.stdin:
                self.forward_requests(process)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(SERVER_EXIT_TIMEOUT)
        finally:
            process.kill()
            process.wait()
            response_thread.join(SERVER_EXIT_TIMEOUT)

    def send_line(self, line):
        with self.write_lock, contextlib.suppress(OSError):
            self.wfile.write(line)

    def forward_requests(self, process):
        for line in self.rfile:
            request = parse_message(line)
            if refusal := self.server.meter.admit_request(request):
                self.send_line(json.dumps(refusal).encode() + b"\n")
                continue
            if "method" in request and "id" in request:
                self.pending_requests[request["id"]] = request["method"], time.monotonic()
            process.stdin.write(line)
            process.stdin.flush()

    def forward_responses(self, process):
        for line in process.stdout:
            response = parse_message(line)
            request_id = None if "method" in response else response.get("id")
            method, start_time = self.pending_requests.pop(request_id, (None, 0))
            self.server.meter.record_response(response, method, time.monotonic() - start_time)
            self.send_line(line)
        with contextlib.suppress(OSError):  # the agent sees the server's exit as the end of the stream
            self.connection.shutdown(socket.SHUT_RDWR)


class Relay(socketserver.ThreadingTCPServer):
    """A context manager that listens on loopback. Each connection runs `command` with Popen's `process_options`."""

    def __init__(self, meter, command, **process_options):
        super().__init__(("127.0.0.1", 0), ConnectionHandler)
        self.meter = meter
        self.command = command
        self.process_options = process_options
        self.connections = []
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def start_server_process(self, connection):
        self.connections.append(connection)
        return subprocess.Popen(self.command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, **self.process_options)

    def __exit__(self, *exception):
        self.shutdown()
        for connection in self.connections:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        self.server_close()
