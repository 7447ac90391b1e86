"""The server as a module in the test process."""

import importlib.util

from .paths import SERVER_SCRIPT


def import_server():
    """Return a new module object for the server, which the caller may modify."""
    spec = importlib.util.spec_from_file_location("blender_mcp_server", SERVER_SCRIPT)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
