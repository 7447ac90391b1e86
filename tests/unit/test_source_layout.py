"""The server's source matches the claims of its module docstring, on which an audit relies."""

import ast
import re
import shutil
import subprocess
import symtable

import pytest
from support.paths import SERVER_SCRIPT

pytestmark = pytest.mark.version_independent
SOURCE = SERVER_SCRIPT.read_text(encoding="utf-8")
MODULE = ast.parse(SOURCE)
DOCSTRING = ast.get_docstring(MODULE)
BANNER = re.compile(r"# =+ (.*) =+")
SECTION_TITLES = {
    line_number: match[1] for line_number, line in enumerate(SOURCE.split("\n"), 1) if (match := BANNER.fullmatch(line))
}

# Modules that can write files, start processes, use sockets or reach native memory, and their members that cannot.
RESTRICTED_MODULES = {
    "os": "access environ fsdecode fsencode getcwd getpid listdir name path sep SEEK_END stat urandom walk W_OK",
    "shutil": "which",
    "subprocess": "list2cmdline",
    "urllib": "parse",
    "zipfile": "ZipFile ZIP_DEFLATED",  # ZipFile is checked by its arguments
    **dict.fromkeys("_thread ctypes fcntl http msvcrt pathlib socket socketserver ssl tempfile".split(), ""),
}
RESTRICTED_BUILTINS = {"exec", "eval", "__import__"}
BLEND_FILE_WRITERS = {"save_as_mainfile", "save_mainfile", "save_homefile", "save_userpref"}


def get_section_title(line_number):
    return next((title for start, title in reversed(SECTION_TITLES.items()) if start < line_number), "header")


def opens_file_for_writing(call):
    function_name = ast.unparse(call.func)
    if function_name not in ("open", "io.open", "io.FileIO", "zipfile.ZipFile"):
        return False
    modes = [*call.args[1:2], *(keyword.value for keyword in call.keywords if keyword.arg == "mode")]
    is_read_only = all(ast.unparse(mode) in ("'r'", "'rb'") for mode in modes)
    is_in_memory = function_name == "zipfile.ZipFile" and "buffer" in ast.unparse(call.args[0])
    return not (is_read_only or is_in_memory)


def is_restricted(node):
    if isinstance(node, ast.Attribute):
        module_name = getattr(node.value, "id", None)
        is_restricted_member = node.attr not in RESTRICTED_MODULES.get(module_name, node.attr).split()
        return is_restricted_member or node.attr in BLEND_FILE_WRITERS
    if isinstance(node, ast.ImportFrom):
        return node.module.partition(".")[0] in RESTRICTED_MODULES
    if isinstance(node, ast.Name):
        return node.id in RESTRICTED_BUILTINS
    return isinstance(node, ast.Call) and opens_file_for_writing(node)


@pytest.mark.parametrize(
    "code",
    ["open(p, 'w')", "open(p, mode=m)", "os.remove(p)", "subprocess.run(c)", "socket.socket()", "ctypes.CDLL(n)"]
    + ["exec(c)", "from shutil import rmtree", "urllib.request.urlopen(u)", "bpy.ops.wm.save_as_mainfile()"],
)
def test_restricted_operation_is_detected(code):
    assert any(map(is_restricted, ast.walk(ast.parse(code))))


def test_restricted_operations_occur_only_in_audit_sections():
    nodes = [node for node in ast.walk(MODULE) if is_restricted(node)]
    assert len(nodes) > 50
    violations = [
        f"{get_section_title(node.lineno)}, line {node.lineno}: {ast.unparse(node)}"
        for node in nodes
        if not get_section_title(node.lineno).endswith("(audit)")
    ]
    assert violations == []


def test_docstring_lists_sections_in_order():
    rows = re.findall(r"^  (.) (\S.*?)  ", DOCSTRING.partition("\nSections")[2], re.MULTILINE)
    assert [f"{title} (audit)" if mark == "*" else title for mark, title in rows] == list(SECTION_TITLES.values())


def list_global_references(table):
    names = {symbol.get_name() for symbol in table.get_symbols() if symbol.is_global() and symbol.is_referenced()}
    return names.union(*map(list_global_references, table.get_children()))


def test_no_section_uses_a_name_from_a_later_section():
    sources = re.split(rf"^{BANNER.pattern}$", SOURCE, flags=re.MULTILINE)
    later_names = set()
    violations = {}
    for title, source in reversed(list(zip(sources[1::2], sources[2::2]))):
        table = symtable.symtable(source, title, "exec")
        defined_names = {symbol.get_name() for symbol in table.get_symbols() if symbol.is_assigned()}
        violations[title] = (list_global_references(table) - defined_names) & later_names
        later_names |= defined_names
    assert "main" in later_names
    assert violations == dict.fromkeys(SECTION_TITLES.values(), set())


def test_mypy_rejects_misspelled_attributes(tmp_path):
    if not shutil.which("mypy"):
        pytest.skip("needs mypy, with numpy and Blender's stubs")
    variables = {"response": "RpcResponse", "render_options": "RenderOptions", "options": "Options", "obj": "Object"}
    expressions = ["response.result.imgae", "render_options.sampels", "options.readonly", "np.fmni", "obj.visble_get"]
    lines = [
        "import numpy as np",
        "from bpy.types import Object",
        "from blender_mcp_server import Options, RenderOptions, RpcResponse",
        *(f"{name}: {type_name}" for name, type_name in variables.items()),
        *expressions,
    ]
    (tmp_path / "misspelled.py").write_text("\n".join(lines))
    command = ["mypy", tmp_path / "misspelled.py"]
    output = subprocess.run(command, cwd=SERVER_SCRIPT.parent, capture_output=True, text=True).stdout
    assert re.findall(r'has no attribute "(\w+)"', output) == [code.rpartition(".")[2] for code in expressions]
