"""Shared fixtures. A test skips if a dependency is missing, or fails if REQUIRE_EQUIPMENT is set."""

import contextlib
import os
import shutil
import sys

import pytest
from support.blender import BLENDER_EXECUTABLE, BPY_PYTHON, BlenderProcess, find_free_port, open_display
from support.client import CACHED_SERVER_COMMAND, SERVER_PYTHON, McpClient, run_command
from support.constants import DESKTOP_CONFIG_PATH
from support.patched_server import write_patched_server


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.skipped and os.environ.get("REQUIRE_EQUIPMENT"):
        report.outcome = "failed"
    return report


def pytest_collection_modifyitems(items):
    for item in items:
        if "display_env" in item.fixturenames:
            item.add_marker("gui")


@pytest.fixture
def start_client(tmp_path):
    """Factory that starts a server and returns its McpClient. The default Blender port has no listener."""
    with contextlib.ExitStack() as exit_stack:

        def start(*options, **variables):
            defaults = {"command": CACHED_SERVER_COMMAND, "BLENDER_MCP_PORT": str(find_free_port())}
            client = McpClient(tmp_path, *options, **(defaults | variables))
            exit_stack.callback(client.close)
            return client

        yield start


@pytest.fixture
def start_patched_client(start_client, tmp_path):
    """As `start_client`, with the server's module constants replaced by the dict `constants`."""

    def start(constants, *options, **variables):
        script = write_patched_server(tmp_path / "patched", **constants)
        return start_client(*options, command=(SERVER_PYTHON, script), **variables)

    return start


@pytest.fixture
def headless_options():
    """The server options that select a headless Blender."""
    if not (BPY_PYTHON or BLENDER_EXECUTABLE):
        pytest.skip("needs bpy, or a Blender executable in BLENDER")
    return "--headless", "--blender", BPY_PYTHON or BLENDER_EXECUTABLE


@pytest.fixture
def headless_client(start_client, headless_options):
    """A client whose server runs its own headless Blender."""
    return start_client(*headless_options)


@pytest.fixture(scope="session")
def display_env():
    """The environment variables of the display that the session shares."""
    if not BLENDER_EXECUTABLE or (sys.platform == "linux" and not shutil.which("Xvfb")):
        pytest.skip("needs a Blender executable in BLENDER, and Xvfb on Linux")
    with open_display() as variables:
        yield variables


@pytest.fixture
def start_blender(request, tmp_path):
    """Factory that starts a BlenderProcess for this test. If ALWAYS_WINDOW is set, each has a GUI."""
    with contextlib.ExitStack() as exit_stack:

        def start(display_env=None, **options):
            if os.environ.get("ALWAYS_WINDOW"):
                display_env = request.getfixturevalue("display_env")
            if display_env is None and not BPY_PYTHON:
                pytest.skip("needs bpy")
            blender = BlenderProcess(tmp_path, display_env, **options)
            exit_stack.callback(blender.kill)
            return blender

        yield start


@pytest.fixture(scope="session")
def shared_blenders():
    """The processes that `shared_gui_blender` has started, oldest first."""
    blenders = []
    yield blenders
    for blender in blenders:
        blender.kill()


@pytest.fixture
def shared_gui_blender(display_env, shared_blenders, tmp_path_factory):
    """A GUI Blender, reset to the default scene. Tests share the process because startup is slow."""
    if not shared_blenders or shared_blenders[-1].process.poll() is not None:
        shared_blenders.append(BlenderProcess(tmp_path_factory.mktemp("home"), display_env))
    shared_blenders[-1].run_code("bpy.ops.wm.read_homefile(use_factory_startup=True)")
    return shared_blenders[-1]


@pytest.fixture
def shared_gui_client(start_client, shared_gui_blender):
    """A client whose server connects to `shared_gui_blender`."""
    return start_client("--port", shared_gui_blender.port)


@pytest.fixture
def gui_blender(start_blender, display_env):
    """A GUI Blender for this test alone, on a separate display so that it can receive key and mouse events."""
    if not shutil.which("xdotool"):
        pytest.skip("needs xdotool")
    with open_display() as variables:
        yield start_blender(variables)


@pytest.fixture
def gui_client(start_client, gui_blender):
    """A client whose server connects to `gui_blender`."""
    return start_client("--port", gui_blender.port)


@pytest.fixture(params=["headless", pytest.param("gui", marks=pytest.mark.gui)])
def blender_options(request):
    """The server options that select a Blender, parametrized over headless and `shared_gui_blender`."""
    if request.param == "gui":
        return "--port", request.getfixturevalue("shared_gui_blender").port
    return request.getfixturevalue("headless_options")


@pytest.fixture
def client(start_client, blender_options):
    """A client on the default scene, parametrized over headless and GUI."""
    return start_client(*blender_options)


@pytest.fixture
def marker_path(tmp_path):
    """The file that a script creates to signal that it has started."""
    return tmp_path / "started"


@pytest.fixture
def desktop_config(tmp_path):
    (path := tmp_path / DESKTOP_CONFIG_PATH).parent.mkdir(parents=True)
    return path


@pytest.fixture
def run_cli(tmp_path):
    """Function that runs the CLI, asserts its exit status, and returns stdout and stderr."""

    def run(status, *arguments, **variables):
        completed = run_command(tmp_path, *arguments, **variables)
        assert completed.returncode == status and "Traceback" not in completed.stderr, (
            completed.stdout + completed.stderr
        )
        return completed.stdout + completed.stderr

    return run
