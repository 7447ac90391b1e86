"""Editing of MCP client configuration files."""

import json

import pytest
from support.paths import SERVER_SCRIPT

pytestmark = pytest.mark.version_independent
EXISTING_CONFIG = {"theme": "dárk", "mcpServers": {"files": {"command": "npx", "args": ["files"]}}}


@pytest.fixture
def installed_script(tmp_path):
    return tmp_path / ".blender-mcp" / SERVER_SCRIPT.name


def read_entry(config_path, name="blender"):
    return json.loads(config_path.read_text())["mcpServers"][name]


@pytest.mark.parametrize("prefix", ["", "\ufeff", "\r\n\r\n"])
def test_install_backs_up_config_and_uninstall_reverses_it(run_cli, desktop_config, installed_script, prefix):
    original = (prefix + json.dumps(EXISTING_CONFIG, indent=1, ensure_ascii=False).replace("\n", "\r\n")).encode()
    desktop_config.write_bytes(original)
    desktop_config.chmod(0o640)
    run_cli(0, "install")
    assert [path.read_bytes() for path in desktop_config.parent.glob("*.bak")] == [original]
    assert desktop_config.stat().st_mode & 0o777 == 0o640
    run_cli(0, "install", "--name", "second", "--port", 9877)
    assert read_entry(desktop_config, "second")["args"][1:] == ["--port", "9877"]
    run_cli(0, "uninstall")
    assert installed_script.exists()
    run_cli(0, "uninstall", "--name", "second")
    assert json.loads(desktop_config.read_text()) == EXISTING_CONFIG
    assert not installed_script.exists()


def test_reinstall_upgrades_script_and_preserves_config(run_cli, desktop_config, installed_script):
    desktop_config.write_text("")
    run_cli(0, "install", "--read-only")
    expected = desktop_config.read_text()
    installed_script.write_text("# an older version")
    run_cli(0, "install")
    run_cli(0, "install", script=installed_script)
    assert desktop_config.read_text() == expected
    assert installed_script.read_bytes() == SERVER_SCRIPT.read_bytes()


def test_reinstall_merges_options_and_preserves_other_keys(run_cli, desktop_config):
    run_cli(0, "install", "--read-only", "--port", 1)
    entry = read_entry(desktop_config) | {"env": {"NAME": "value"}}
    desktop_config.write_text(json.dumps({"mcpServers": {"blender": entry}}))
    run_cli(0, "install", "--port", 19877, "--tools", "state,look")
    assert read_entry(desktop_config)["args"][1:] == ["--port", "19877", "--read-only", "--tools", "state,look"]
    assert read_entry(desktop_config)["env"] == {"NAME": "value"}


@pytest.mark.parametrize(
    ("text", "cause", "forced_status"),
    [
        ('{\n"a": 1,\n"b" 2}', "line 3", 1),
        ("[]", "JSON object", 1),
        ('{"mcpServers": {"blender": {"command": "uvx"}}}', "--force", 0),
    ],
)
def test_invalid_config_or_foreign_entry_is_not_modified(run_cli, desktop_config, text, cause, forced_status):
    desktop_config.write_text(text)
    assert cause in run_cli(1, "install")
    run_cli(1, "uninstall")
    assert desktop_config.read_text() == text
    run_cli(forced_status, "install", "--force")


def test_uneditable_configs_get_manual_instructions(run_cli, tmp_path):
    output = run_cli(0, "install", "--client", "claude-code", "--name", "my blender")
    assert "claude mcp add --scope user 'my blender' -- /" in output
    output = run_cli(0, "install", "--client", "codex", "--port", 1234)
    assert "[mcp_servers.blender]\ncommand = " in output
    assert f'{SERVER_SCRIPT.name}","--port","1234"]' in output
    assert [path.name for path in tmp_path.iterdir()] == [".blender-mcp"]


@pytest.mark.parametrize(
    ("client_name", "text"),
    [
        (
            "vscode",
            '{\n  // my servers\n  "servers": {\n    "notes": {"url": "http://localhost/a//b"}, /* , */\n  },\n}\n',
        ),
        ("claude-desktop", '{"a": 1, "a": 1e999, "mcpServers": {\n"x": {"args": ["}", "\\""]}}}'),
    ],
)
def test_install_and_uninstall_preserve_all_other_bytes(run_cli, desktop_config, client_name, text):
    desktop_config.write_text(text)
    for _ in range(2):
        run_cli(0, "install", "--client", client_name, "--config", desktop_config)
    assert desktop_config.read_text().count(SERVER_SCRIPT.name) == 1
    run_cli(0, "uninstall", "--client", client_name, "--config", desktop_config)
    assert desktop_config.read_text() == text


def test_install_finds_config_of_microsoft_store_build(run_cli, tmp_path):
    directory = tmp_path / "Packages" / "Claude_abc" / "LocalCache" / "Roaming" / "Claude"
    directory.mkdir(parents=True)
    run_cli(0, "install", LOCALAPPDATA=str(tmp_path))
    assert SERVER_SCRIPT.name in (directory / "claude_desktop_config.json").read_text()
