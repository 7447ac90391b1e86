"""Paths in the repository."""

from pathlib import Path

TESTS_DIRECTORY = Path(__file__).parents[1]
DATA_DIRECTORY = TESTS_DIRECTORY / "data"
SERVER_SCRIPT = TESTS_DIRECTORY.parent / "blender_mcp_server.py"
