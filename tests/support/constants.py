"""Expected values and paths that several test modules share."""

import sys

TOOL_NAMES = [
    "exec",
    "state",
    "bounds",
    "save",
    "undo",
    "job",
    "look",
    "render",
    "check",
    "api",
    "history",
    "assets",
    "import",
]
APP_CONFIG_DIRECTORY = "Library/Application Support" if sys.platform == "darwin" else ".config"
DESKTOP_CONFIG_PATH = f"{APP_CONFIG_DIRECTORY}/Claude/claude_desktop_config.json"
ROLLBACK_MESSAGE = "as it was"
