"""Recording and replay of tool calls, in a GUI Blender."""

import pytest
from support.client import run_command
from support.paths import DATA_DIRECTORY


def test_version_1_recording_replays_in_gui(shared_gui_client, shared_gui_blender, tmp_path):
    recording_path = DATA_DIRECTORY / "table.jsonl"
    assert run_command(tmp_path, "--port", shared_gui_blender.port, "replay", recording_path).returncode == 0
    assert (shared_gui_blender.home_directory / "blender-mcp-table.blend").exists()
    assert shared_gui_client.get_bounds() == pytest.approx([-0.8, -0.4, 0, 0.8, 0.4, 0.75])
