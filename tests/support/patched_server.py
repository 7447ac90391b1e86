"""Copies of the server with other limits, so that a test need not reach the real ones."""

import re

from .paths import SERVER_SCRIPT


def write_patched_server(directory, **constants):
    """Write the server into `directory` with its one-line module `constants` replaced. Return the path."""
    source = SERVER_SCRIPT.read_text(encoding="utf-8")
    for name, value in constants.items():
        source, match_count = re.subn(rf"^{name} = .*$", f"{name} = {value!r}", source, flags=re.MULTILINE)
        assert match_count == 1, f"the server has {match_count} definitions of {name}"
    directory.mkdir(exist_ok=True)
    path = directory / SERVER_SCRIPT.name
    path.write_text(source, encoding="utf-8")
    return path
