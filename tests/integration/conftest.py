"""Fixtures that several integration test modules share."""

import contextlib
import shutil
import subprocess

import pytest
from support.blender import BLENDER_EXECUTABLE, BPY_PYTHON
from support.client import McpClient
from support.scenes import BOX_SCENE_PRELUDE
from support.scripts import CREATE_ASSET_FILES


def open_headless_client(home_directory):
    """Return a context manager for a headless client. Unlike `headless_client`, it can outlive a test."""
    if not (BPY_PYTHON or BLENDER_EXECUTABLE):
        pytest.skip("needs bpy, or a Blender executable in BLENDER")
    return contextlib.closing(McpClient(home_directory, "--headless", "--blender", BPY_PYTHON or BLENDER_EXECUTABLE))


@pytest.fixture(scope="module")
def module_headless_client(tmp_path_factory):
    with open_headless_client(tmp_path_factory.mktemp("home")) as client:
        yield client


@pytest.fixture
def shared_headless_client(module_headless_client):
    """A headless client, reset to the default scene. A module's tests share its processes to save the startup time.

    Its home directory is not `tmp_path`, and the server's history and caches persist between tests.
    """
    # The server refuses read_homefile while there are unsaved changes.
    module_headless_client.call_tool("save", path="~/previous_test.blend", overwrite=True)
    module_headless_client.run_script("bpy.ops.wm.read_homefile(use_factory_startup=True)")
    return module_headless_client


@pytest.fixture(scope="module")
def asset_directory(tmp_path_factory):
    """A directory of sample textures, an HDRI, and one model in each supported format."""
    directory = tmp_path_factory.mktemp("files")
    with open_headless_client(directory) as client:
        client.run_script(BOX_SCENE_PRELUDE + CREATE_ASSET_FILES)
    shutil.rmtree(directory / ".blender-mcp")
    return directory


@pytest.fixture
def certificate(tmp_path):
    """The paths of a self-signed certificate for 127.0.0.1 and of its key."""
    if not shutil.which("openssl"):
        pytest.skip("needs openssl")
    paths = tmp_path / "certificate.pem", tmp_path / "key.pem"
    command = "openssl req -x509 -newkey rsa:2048 -nodes -days 1 -subj /CN=mock -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*command.split(), "-out", paths[0], "-keyout", paths[1]], check=True, capture_output=True)
    return paths


@pytest.fixture
def check_scene(shared_headless_client):
    """Function that replaces the scene by running BOX_SCENE_PRELUDE and `script`, and returns the check result."""

    def build_and_check(script, **arguments):
        shared_headless_client.run_script(BOX_SCENE_PRELUDE + script)
        return shared_headless_client.call_tool("check", **arguments)

    return build_and_check
