"""Startup script for Blender that serves the add-on's socket, configured by the JSON in HOST_OPTIONS.

It runs the real add-on if `addon` names its directory, else the fake add-on. These options inject faults into either:
`buffer` (send buffer size in bytes), `tick` (fixed poll interval in seconds) and `hooks_missing` (hooks to disable).
"""

import importlib
import json
import os
import socket
import sys
import time

import bpy

options = json.loads(os.environ["HOST_OPTIONS"])
missing_hooks = options.get("hooks_missing", ())
if addon_directory := options["addon"]:
    sys.path.insert(0, os.path.dirname(addon_directory))
    server = importlib.import_module(os.path.basename(addon_directory) + ".mcp_to_blender_server")
    server.timer_internal_vars_calc(active=0.25, idle=1.0, idle_delay=5.0)
    server.start("127.0.0.1", options["port"])
    poll = importlib.import_module(os.path.basename(addon_directory) + ".execute_interactive").run
else:
    sys.path.insert(0, os.path.dirname(__file__))
    poll = importlib.import_module("fake_addon").FakeAddon(options["port"]).poll
    server = sys.modules["fake_addon.mcp_to_blender_server"]


class SocketProxy:
    """A socket wrapper that is not an instance of `socket.socket`, so the server cannot find the connection."""

    def __init__(self, connection):
        self.recv = connection.recv
        self.sendall = connection.sendall
        self.close = connection.close
        self.setblocking = connection.setblocking


def accept_connection(listener, original_accept=socket.socket.accept):
    connection, address = original_accept(listener)
    if "buffer" in options:  # Linux doubles the value of SO_SNDBUF
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, options["buffer"] // 2)
    return SocketProxy(connection) if "connection" in missing_hooks else connection, address


def poll_addon():
    sys.last_poll_interval = poll()
    return options.get("tick", sys.last_poll_interval)


socket.socket.accept = accept_connection
sys.last_poll_interval = 0.25
if "timer" in missing_hooks:
    server.timer_internal_vars_calc = lambda rate: None
if "operators" in missing_hooks:
    with open(bpy.ops.__file__) as file:  # simulate a Blender version that renames the function
        exec(file.read().replace("_bpy_ops_submodule__getattr__", "_renamed"), vars(bpy.ops))
    del bpy.ops._bpy_ops_submodule__getattr__

if bpy.app.background:  # timers do not run in background mode
    while True:
        time.sleep(poll_addon())
bpy.context.preferences.view.show_splash = False
bpy.context.preferences.system.viewport_aa = "OFF"  # otherwise software OpenGL redraws for seconds after each edit
bpy.app.timers.register(poll_addon, persistent=True)
