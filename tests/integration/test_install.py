"""Installation, the doctor command and the bundle."""

import json
import os
import shutil
import subprocess
import sys
import zipfile

import pytest
from support.blender import find_free_port
from support.constants import APP_CONFIG_DIRECTORY, DESKTOP_CONFIG_PATH
from support.helpers import can_edit_measure_and_save
from support.paths import SERVER_SCRIPT

pytestmark = pytest.mark.version_independent


@pytest.mark.parametrize(
    ("client_name", "config_path", "servers_key"),
    [
        ("claude-desktop", DESKTOP_CONFIG_PATH, "mcpServers"),
        ("cursor", ".cursor/mcp.json", "mcpServers"),
        ("vscode", f"{APP_CONFIG_DIRECTORY}/Code/User/mcp.json", "servers"),
    ],
)
def test_installed_entry_runs(run_cli, start_client, headless_options, tmp_path, client_name, config_path, servers_key):
    run_cli(0, "install", "--client", client_name, *headless_options, "--record", "log.jsonl")
    entry = json.loads((tmp_path / config_path).read_text())[servers_key]["blender"]
    assert entry["args"][0] == str(tmp_path / ".blender-mcp" / SERVER_SCRIPT.name)
    assert entry["args"][-1] == str(tmp_path / "log.jsonl")
    assert os.path.isabs(entry["command"])
    assert can_edit_measure_and_save(start_client(command=[entry["command"], *entry["args"]]))


def test_doctor_reports_each_check_and_invalid_script_paths(run_cli, desktop_config, start_blender, tmp_path):
    assert "Allow Online Access" in run_cli(1, "doctor", "--port", find_free_port())
    port = start_blender().port
    run_cli(0, "install", "--port", port)
    check_names = [line.split()[1].rstrip(":") for line in run_cli(0, "doctor").splitlines()]
    assert check_names[:6] == ["Python", "Entry", "Port", "Add-on", "Blender", "Round"]
    (tmp_path / "Downloads").mkdir()
    for script_path, expected in [
        ("~/" + SERVER_SCRIPT.name, "has a ~"),
        (tmp_path / SERVER_SCRIPT.name, "no script"),
        (shutil.copy(SERVER_SCRIPT, tmp_path / "Downloads"), "protected"),
    ]:
        entry = {"command": sys.executable, "args": [str(script_path)]}
        desktop_config.write_text(json.dumps({"mcpServers": {"blender": entry}}))
        failures = [line for line in run_cli(1, "doctor", "--port", port).splitlines() if line.startswith("FAIL")]
        assert expected in failures[0]


def test_doctor_requires_an_entry_and_checks_every_entry(run_cli, desktop_config, start_blender):
    blender = start_blender()
    assert "FAIL No entry for this server" in run_cli(1, "doctor", "--port", blender.port)
    blender.run_code(f"bpy.ops.wm.save_as_mainfile(filepath={str(desktop_config.parent / 'room.blend')!r})")
    unused_port = find_free_port()
    run_cli(0, "install", "--port", blender.port)
    run_cli(0, "install", "--name", "second", "--port", unused_port)
    output = run_cli(1, "doctor")
    assert "room.blend open" in output
    assert f"Nothing is listening at 127.0.0.1:{unused_port}" in output


def test_bundle_is_valid_and_runs(run_cli, start_client, start_blender, tmp_path):
    if not shutil.which("mcpb"):
        pytest.skip("needs the mcpb command")
    run_cli(0, "bundle", "blender.mcpb")
    directory = tmp_path / "extracted"
    with zipfile.ZipFile(tmp_path / "blender.mcpb") as archive:
        archive.extractall(directory)
    subprocess.run(["mcpb", "validate", directory / "manifest.json"], check=True)
    args = json.loads((directory / "manifest.json").read_text())["server"]["mcp_config"]["args"]
    port = str(start_blender().port)
    args = [arg.replace("${__dirname}", str(directory)).replace("${user_config.port}", port) for arg in args]
    assert can_edit_measure_and_save(start_client(command=[sys.executable, *args]))


@pytest.mark.parametrize("method", ["copy", "copy with CRLF and a BOM", "clone"])
def test_script_runs_standalone_from_a_non_ascii_path(start_client, headless_options, tmp_path, method):
    directory = tmp_path / "Mes modèles 3D"
    directory.mkdir()
    script_path = directory / SERVER_SCRIPT.name
    if method == "clone":
        subprocess.run(["git", "clone", "-q", SERVER_SCRIPT.parent, directory], check=True)
    elif method == "copy":
        shutil.copy(SERVER_SCRIPT, script_path)
    else:
        script_path.write_bytes(b"\xef\xbb\xbf" + SERVER_SCRIPT.read_bytes().replace(b"\n", b"\r\n"))
    assert can_edit_measure_and_save(start_client(*headless_options, command=[sys.executable, "-I", "-S", script_path]))


@pytest.mark.version_independent
def test_doctor_checks_the_services_of_the_entry(run_cli, desktop_config):
    url = f"http://127.0.0.1:{find_free_port()}"
    args = [str(SERVER_SCRIPT), "--port", str(find_free_port())]
    entry = {"command": sys.executable, "args": args, "env": {"COMFYUI_URL": url}}
    desktop_config.write_text(json.dumps({"mcpServers": {"blender": entry}}))
    assert any(line.startswith("FAIL") and "ComfyUI" in line for line in run_cli(1, "doctor").splitlines())
