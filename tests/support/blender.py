"""Blender processes that serve the add-on's socket, and the executables that the environment configures."""

import contextlib
import importlib.util
import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

BPY_PYTHON = sys.executable if importlib.util.find_spec("bpy") else None
BLENDER_EXECUTABLE = os.environ.get("BLENDER")
LAB_ADDON = os.environ.get("LAB_ADDON", "").rstrip("/")
VIEWPORT_OVERRIDE = """
window = bpy.context.window_manager.windows[0]
area = next(area for area in window.screen.areas if area.type == 'VIEW_3D')
with bpy.context.temp_override(window=window, area=area): """


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(condition, timeout=20):
    """Poll `condition` and return its first truthy value. Fail after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"`condition` is still false after {timeout} s"
        time.sleep(0.03)
    return value


def build_environment(home_directory, **variables):
    """Return the environment for a subprocess with a temporary `home_directory` and additional `variables`."""
    inherited = {key: value for key, value in os.environ.items() if not key.startswith(("BLENDER", "XDG_", "FAL_"))}
    # The shader cache persists between runs, but two versions of Mesa crash if they share one.
    cache_name = "shaders-window" if "DISPLAY" in variables else "shaders"
    return {
        "MESA_SHADER_CACHE_DIR": os.path.expanduser(f"~/.cache/blender-mcp-tests/{cache_name}"),
        **inherited,
        "HOME": str(home_directory),
        "USERPROFILE": str(home_directory),
        **variables,
    }


@contextlib.contextmanager
def open_display():
    """Yield the environment variables that a GUI process needs. On Linux, start Xvfb for it."""
    if sys.platform != "linux":
        yield {}
        return
    command = ["Xvfb", "-displayfd", "1", "-screen", "0", "1280x1024x24", "-nolisten", "tcp", "-noreset"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as xvfb:
        try:
            yield {"DISPLAY": ":" + xvfb.stdout.readline().strip()}
        finally:
            xvfb.terminate()


class BlenderProcess:
    """A Blender that serves the add-on's socket: with a GUI if `display_env` is given, else as the bpy module."""

    def __init__(self, home_directory, display_env=None, port=None, backend="opengl", **faults):
        """`faults` are passed to blender_startup.py: `buffer`, `tick` and `hooks_missing`."""
        self.home_directory = Path(home_directory)
        self.port = port or find_free_port()
        self.display_env = display_env
        script = str(Path(__file__).with_name("blender_startup.py"))
        if display_env is None:
            command = [BPY_PYTHON, script]
        else:
            backend_options = ["--gpu-backend", backend] if sys.platform == "linux" else []
            gui_options = ["--factory-startup", "--offline-mode", "-p", "0", "0", "640", "480"]
            command = [BLENDER_EXECUTABLE, *backend_options, *gui_options, "--python", script]
        options = json.dumps({"port": self.port, "addon": LAB_ADDON, **faults})
        with open(self.home_directory / "blender.log", "ab") as log:
            self.process = subprocess.Popen(
                command,
                env=build_environment(home_directory, HOST_OPTIONS=options, **display_env or {}),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        wait_until(self.is_responding, 120)

    def is_responding(self):
        assert self.process.poll() is None, (self.home_directory / "blender.log").read_text()
        with contextlib.suppress(OSError):
            return self.run_code("value = True")

    def run_code(self, code, timeout=300):
        """Run `code` through the add-on, bypassing the MCP server as a user would. Return its variable `value`."""
        code = f"import bpy\nvalue = None\n{code}\nresult = {{'value': value}}"
        with socket.create_connection(("127.0.0.1", self.port), timeout=timeout) as connection:
            connection.sendall(json.dumps({"type": "execute", "code": code, "strict_json": False}).encode() + b"\0")
            response = json.loads(connection.makefile("rb").read().rstrip(b"\0"))
        assert response["status"] == "ok", response
        return response["result"]["value"]

    def get_poll_interval(self):
        """Return the interval, in seconds, that the add-on's timer last requested."""
        return self.run_code("import sys; value = sys.last_poll_interval")

    def apply_edit(self, code):
        """Simulate a UI edit: run `code`, push an undo step, and let the event loop run."""
        self.run_code(code + "\nbpy.ops.ed.undo_push(message='Edit')")
        time.sleep(0.3)

    def run_operator(self, statement):
        """Run `statement` in the context of the 3D viewport, and let the event loop run."""
        self.run_code(VIEWPORT_OVERRIDE + statement)
        time.sleep(0.3)

    def eval_expression(self, expression):
        return self.run_code("value = " + expression)

    def send_input(self, *commands):
        """Send key and mouse events as xdotool `commands`. `at X Y` moves the pointer relative to the window."""
        for command in commands:
            if command.startswith("at "):
                command = "search --onlyvisible --name Blender mousemove --window %1" + command[2:]
            subprocess.run(["xdotool", *command.split()], env={**os.environ, **self.display_env}, check=True)
            time.sleep(0.35)

    def move_pointer_to_viewport(self):
        self.send_input("at 260 250", "at 263 253")

    def kill(self):
        self.process.kill()
        self.process.wait()
