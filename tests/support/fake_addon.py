"""A fake of the Blender Lab add-on that runs inside a real Blender.

It reproduces the add-on's wire format and limitations: a poll timer, one 4 KB read per poll, a request timeout of
10 s, responses truncated to the send buffer size, and no handling of SystemExit.
"""

import contextlib
import io
import json
import math
import socket
import sys
import traceback
import types


class FakeAddon:
    def __init__(self, port):
        self.listener = socket.create_server(("127.0.0.1", port), backlog=5)
        self.listener.setblocking(False)
        self.clients = []
        self.idle_poll_count = 0
        self.intervals = {"active": 0.25, "idle": 1.0, "idle_delay": 5.0}
        module = sys.modules["fake_addon.mcp_to_blender_server"] = types.ModuleType("fake_addon.mcp_to_blender_server")
        module.timer_internal_vars_calc = self.set_intervals

    def set_intervals(self, active=None, idle=None, idle_delay=None):
        overrides = {"active": active, "idle": idle, "idle_delay": idle_delay}
        self.intervals.update({name: value for name, value in overrides.items() if value is not None})

    def poll(self):
        """Accept and serve connections once. Return the interval until the next poll, in seconds."""
        self.idle_poll_count += 1
        with contextlib.suppress(OSError):
            while True:
                connection = self.listener.accept()[0]
                connection.setblocking(False)
                remaining_polls = math.ceil(10 / self.intervals["active"])
                # The server finds the request's socket through the attribute `conn`, as in the real add-on.
                self.clients.append(types.SimpleNamespace(conn=connection, data=b"", remaining_polls=remaining_polls))
        self.clients = [client for client in self.clients if self.serve_client(client)]
        is_idle = self.idle_poll_count * self.intervals["active"] > self.intervals["idle_delay"]
        return self.intervals["idle" if is_idle else "active"]

    def serve_client(self, client):
        """Read from `client`, and respond if its request is complete. Return True if the connection stays open."""
        client.remaining_polls -= 1
        response = {"status": "error", "message": "Client timed out"}
        with contextlib.suppress(OSError):
            if client.remaining_polls > 0:
                try:
                    chunk = client.conn.recv(4096)
                except BlockingIOError:
                    return True
                if not chunk:
                    raise ConnectionError
                client.data += chunk
                if b"\0" not in chunk:
                    return True
                response = execute_request(client.data.partition(b"\0")[0])
                self.idle_poll_count = 0
            client.conn.sendall(json.dumps(response, default=repr).encode() + b"\0")
        client.conn.close()
        return False


def execute_request(data):
    namespace = {"result": {}}
    stdout = io.StringIO()
    try:
        request = json.loads(data)
        assert request["type"] == "execute" and isinstance(request["strict_json"], bool)
        with contextlib.redirect_stdout(stdout):
            exec(request["code"], namespace)
        assert isinstance(namespace["result"], dict)
        response = {"status": "ok", "result": namespace["result"]}
    except Exception:
        response = {"status": "error", "message": traceback.format_exc()}
    return {**response, "stdout": stdout.getvalue()} if stdout.getvalue() else response
