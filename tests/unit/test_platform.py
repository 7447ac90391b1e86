"""Behavior that depends on macOS, Claude Desktop or the version of Blender."""

import errno
import json
import plistlib
import zipfile
from types import SimpleNamespace

import pytest

pytestmark = pytest.mark.version_independent


def test_user_policy_overrides_machine_policy(server_module, tmp_path, monkeypatch):
    monkeypatch.setenv("LOGNAME", "alice")
    filename = "com.anthropic.claudefordesktop.plist"
    machine_policy = {
        "isLocalDevMcpEnabled": True,
        "isDesktopExtensionEnabled": False,
        "isDesktopExtensionSignatureRequired": True,
    }
    user_policy = {"isLocalDevMcpEnabled": False, "isDesktopExtensionSignatureRequired": False}
    (tmp_path / filename).write_bytes(plistlib.dumps(machine_policy))
    (tmp_path / "alice").mkdir()
    (tmp_path / "alice" / filename).write_bytes(plistlib.dumps(user_policy, fmt=plistlib.FMT_BINARY))
    restrictions = server_module.find_policy_restrictions(str(tmp_path))
    assert restrictions.keys() == {"isLocalDevMcpEnabled", "isDesktopExtensionEnabled"}


@pytest.mark.parametrize(
    ("executable", "expected"),
    [
        ("/Library/Developer/CommandLineTools/usr/bin/python3", "/usr/bin/python3"),
        ("/Applications/Xcode.app/Contents/Developer/usr/bin/python3", "/usr/bin/python3"),
        ("/Users/me/Developer/env/bin/python", "/Users/me/Developer/env/bin/python"),
    ],
)
def test_only_apple_python_is_replaced_by_its_launcher(server_module, monkeypatch, executable, expected):
    monkeypatch.setattr(server_module.sys, "platform", "darwin")
    monkeypatch.setattr(server_module.sys, "executable", executable)
    assert server_module.get_stable_python_path() == expected


@pytest.mark.parametrize(
    ("value", "is_enabled"),
    [("false", False), ("False", False), ("0", False), (0, False), ("true", True), ("1", True), (1, True)],
)
def test_policy_boolean_may_be_a_string(server_module, tmp_path, value, is_enabled):
    policy = {"isLocalDevMcpEnabled": value, "isDesktopExtensionSignatureRequired": value}
    (tmp_path / "com.anthropic.claudefordesktop.plist").write_bytes(plistlib.dumps(policy))
    expected_key = "isDesktopExtensionSignatureRequired" if is_enabled else "isLocalDevMcpEnabled"
    assert list(server_module.find_policy_restrictions(str(tmp_path))) == [expected_key]


@pytest.mark.parametrize(
    ("modes", "expected_directory"),
    [
        ({"Claude-3p": "3p"}, "Claude-3p"),
        ({"Claude": "3p"}, "Claude-3p"),
        ({"Claude": "3p", "Claude-3p": "1p"}, "Claude"),
        ({"Claude-3p": None}, "Claude"),
    ],
)
def test_deployment_mode_selects_the_config(server_module, tmp_path, monkeypatch, modes, expected_directory):
    monkeypatch.setattr(server_module.sys, "platform", "darwin")
    monkeypatch.setattr(server_module.os.path, "expanduser", lambda path: str(tmp_path))
    monkeypatch.delenv("LOCALAPPDATA", raising=False)
    root = tmp_path / "Library" / "Application Support"
    for name, mode in modes.items():
        (root / name).mkdir(parents=True)
        (root / name / "claude_desktop_config.json").write_text(json.dumps({"deploymentMode": mode}))
    expected_path = root / expected_directory / "claude_desktop_config.json"
    assert server_module.get_default_config_path("claude-desktop") == str(expected_path)


def test_newest_installed_blender_is_selected(server_module, tmp_path, monkeypatch):
    versions = {"Blender.app": "4.5.3", "Blender 5.2.app": "5.2.2", "Blender 5.10.app": "5.10.0", "Blender X.app": None}
    executables = []
    for name, version in versions.items():
        contents = tmp_path / name / "Contents"
        (contents / "MacOS").mkdir(parents=True)
        data = plistlib.dumps({"CFBundleShortVersionString": version}) if version else b"<plist><dict"
        (contents / "Info.plist").write_bytes(data)
        executables.append(str(contents / "MacOS" / "Blender"))
    monkeypatch.setattr(server_module.glob, "glob", lambda pattern: executables)
    assert "Blender 5.10.app" in server_module.find_blender_executable("")


def test_sessions_ignores_finder_metadata(server_module, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(server_module, "SESSIONS_DIRECTORY", str(tmp_path))
    (tmp_path / ".DS_Store").touch()
    (tmp_path / "room").mkdir()
    server_module.print_sessions()
    assert capsys.readouterr().out == "room: closed, untitled\n"


def test_bundle_declares_privacy_policies_and_service_settings(server_module, tmp_path):
    server_module.write_bundle(str(tmp_path / "blender.mcpb"))
    with zipfile.ZipFile(tmp_path / "blender.mcpb") as archive:
        manifest = json.loads(archive.read("manifest.json"))
    assert manifest["privacy_policies"] == ["https://polyhaven.com/privacy", "https://fal.ai/privacy"]
    # The mcpb library substitutes only the settings that have a value or a default.
    defaults = {f"${{user_config.{key}}}": setting["default"] for key, setting in manifest["user_config"].items()}
    environment = {name: defaults[value] for name, value in manifest["server"]["mcp_config"]["env"].items()}
    expected_names = ["FAL_KEY", "COMFYUI_URL", "BLENDER_MCP_VISION_URL", "BLENDER_MCP_VISION_MODEL"]
    assert environment == dict.fromkeys(expected_names, "")
    assert manifest["user_config"]["fal_key"]["sensitive"]


def test_public_undo_stack_is_read(server_module, monkeypatch):
    """The mock has the properties that Blender 5.3 defines in rna_wm_undo.cc."""
    steps = [
        SimpleNamespace(name="Move", type="GLOBAL_UNDO", is_substep=False, as_pointer=lambda address=address: address)
        for address in (16, 32, 48)
    ]
    window_manager = SimpleNamespace(undo_stack=None)
    bpy = SimpleNamespace(context=SimpleNamespace(window_manager=window_manager))
    monkeypatch.setattr(server_module, "bpy", bpy, raising=False)
    assert server_module.read_undo_stack() == ([], "")
    window_manager.undo_stack = SimpleNamespace(steps=steps, active=steps[1], active_index=1)
    stack = server_module.read_undo_stack()
    assert len(set(stack.steps)) == 3 and stack.steps.index(stack.active) == 1


def test_denied_working_directory_is_a_tool_error(server_module, tmp_path, monkeypatch):
    def deny_access():
        raise PermissionError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(server_module, "SESSIONS_DIRECTORY", str(tmp_path))
    service = server_module.SessionService("room", server_module.parse_options([]))
    with monkeypatch.context() as patch:
        patch.setattr(server_module.os, "getcwd", deny_access)
        response = service.call_and_wait(server_module.Client(), "blender_state", {})
    assert "working directory (Operation not permitted)" in response.error


def test_recording_stores_each_description_once(server_module, tmp_path):
    path = str(tmp_path / "calls.jsonl")
    for description in ("", "Stühle\nand tables", "Stühle\nand tables", "Lamps", ""):
        server_module.open_recording(path, description).close()
    assert server_module.read_recording(path) == ([], ["Stühle\nand tables", "Lamps"])
