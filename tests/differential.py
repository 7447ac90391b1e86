"""Run scripts with plain `exec` and with blender_exec in one Blender, and print every difference.

    python tests/differential.py scenes FILE ...      bpy scripts: compares the result, the scene and the time
    python tests/differential.py unittest FILE ...    unittest modules, such as CPython's: compares each test's outcome

The environment variables are those of bench.py. `scenes` needs a GUI; `unittest` uses the bpy module.
"""

from __future__ import annotations

import contextlib
import json
import re
import sys
import tempfile
import time
import tokenize
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from support.blender import BlenderProcess, open_display
from support.client import McpClient

MAX_TIME_RATIO = 1.25
TIME_ALLOWANCE_SECONDS = 0.05
PLAIN_TIMEOUT_SECONDS = 15  # a script that takes longer in plain Blender is skipped
TOLERANCE = 1e-4  # of a coordinate sum, relative to its magnitude
RESET_SCENE = "bpy.ops.wm.read_homefile(use_factory_startup=True, load_ui=False)"
# The same context and predefined names as blender_exec has, so that only the execution differs.
PLAIN_EXEC = """
import bmesh, contextlib, math, mathutils
namespace = dict(__name__='__main__', __file__='<script>', bpy=bpy, bmesh=bmesh, math=math, mathutils=mathutils)
window = next(iter(bpy.context.window_manager.windows))
area = next(area for area in window.screen.areas if area.type == 'VIEW_3D')
try:
    with bpy.context.temp_override(window=window, area=area, region=area.regions[-1]):
        exec(compile({source!r}, '<script>', 'exec'), namespace)
    value = [None, namespace.get('result')]
except BaseException as error:
    value = [type(error).__name__, None]
bpy.context.view_layer.update()
"""
DUMP_SCENE = """
import numpy as np
def sum_positions(obj):
    mesh = obj.evaluated_get(depsgraph).to_mesh() if obj.type in ('MESH', 'CURVE', 'FONT', 'SURFACE') else None
    positions = np.zeros(3 * len(mesh.vertices) if mesh else 0, 'f4')
    if mesh:
        mesh.vertices.foreach_get('co', positions)
    return [len(positions), float(abs(positions).sum(dtype='f8'))]
def list_numbers(value):
    return [value] if isinstance(value, (int, float)) else [part for item in value for part in list_numbers(item)]
depsgraph = bpy.context.evaluated_depsgraph_get()
value = {}
for obj in bpy.data.objects:
    names = [obj.type, obj.parent and obj.parent.name, obj.mode, *obj.material_slots.keys(), *obj.modifiers.keys()]
    value['object ' + obj.name] = [str(names), *list_numbers(obj.matrix_world), *sum_positions(obj)]
for material in bpy.data.materials:
    nodes = material.node_tree.nodes if material.node_tree else []
    sockets = [socket for node in nodes for socket in node.inputs if socket.type in ('VALUE', 'RGBA')]
    value['material ' + material.name] = [len(nodes), *list_numbers([socket.default_value for socket in sockets])]
for action in bpy.data.actions:
    bags = [bag for layer in action.layers for strip in layer.strips for bag in strip.channelbags]
    keys = [key.co for bag in bags for curve in bag.fcurves for key in curve.keyframe_points]
    value['action ' + action.name] = list_numbers(keys)
"""
SEED_RANDOM = "import random, numpy; random.seed(1); numpy.random.seed(1)"
RUN_TEST_CASES = """
def run_test_cases(namespace):
    import unittest
    cases = [item for item in namespace.values() if isinstance(item, type) and issubclass(item, unittest.TestCase)]
    suites = [unittest.defaultTestLoader.loadTestsFromTestCase(case) for case in cases if case.__module__ == '__main__']
    outcome = unittest.TestSuite(suites).run(unittest.TestResult())
    return [outcome.testsRun, sorted({test.id().split()[0] for test, _ in outcome.errors + outcome.failures})]
result = run_test_cases(dict(globals()))
"""


class PlainRunError(Exception):
    """Plain `exec` has timed out or crashed Blender, so there is nothing to compare."""


class ScriptRun(NamedTuple):
    error: str | None  # the exception's type
    result: object
    scene: dict
    seconds: float
    warnings: list


def are_values_close(first, second):
    if isinstance(first, str) or isinstance(second, str):
        return first == second
    return abs(first - second) <= TOLERANCE * max(1, abs(first))


def diff_scenes(first, second):
    """Return the names of the datablocks that differ between two results of DUMP_SCENE."""
    return [
        name
        for name in sorted(first.keys() | second.keys())
        if len(first.get(name, ())) != len(second.get(name, ()))
        or not all(map(are_values_close, first[name], second[name]))
    ]


class Comparison:
    """Runs a script in `blender` twice: directly through the add-on, and through the server of `client`."""

    def __init__(self, blender, client):
        self.blender = blender
        self.client = client

    def reset_scene(self):
        self.blender.run_code(RESET_SCENE + "\n" + SEED_RANDOM)
        self.client.call_tool("state")
        self.blender.run_code("pass")

    def run_plain(self, source):
        self.reset_scene()
        start_time = time.perf_counter()
        try:
            error, result = self.blender.run_code(PLAIN_EXEC.format(source=source), PLAIN_TIMEOUT_SECONDS)
        except (OSError, ValueError):
            raise PlainRunError from None
        seconds = time.perf_counter() - start_time
        return ScriptRun(error, result, self.blender.run_code(DUMP_SCENE), seconds, [])

    def run_through_server(self, source):
        self.reset_scene()
        start_time = time.perf_counter()
        is_error, text = self.client.wait_for_tool_result(
            self.client.start_tool_call("exec", code=source + "\nNone", keep_partial=True)
        )
        seconds = time.perf_counter() - start_time
        scene = self.blender.run_code(DUMP_SCENE)
        if is_error:
            match = re.search(r"^(\w+): ", text, re.MULTILINE)
            return ScriptRun(match[1] if match else text[:200], None, scene, seconds, [])
        response = json.loads(text)
        return ScriptRun(None, response.get("result"), scene, seconds, response.get("warnings", []))

    def find_differences(self, source):
        """Return the differences between the two runs of `source`, the plain run and the server run."""
        plain_run = self.run_plain(source)
        server_run = self.run_through_server(source)
        differences = [f"scene: {name}" for name in diff_scenes(plain_run.scene, server_run.scene)]
        if (plain_run.error, plain_run.result) != (server_run.error, server_run.result):
            differences.insert(
                0, f"outcome: {plain_run.error or plain_run.result} != {server_run.error or server_run.result}"
            )
        return differences, plain_run, server_run

    def find_undo_differences(self, initial_scene):
        _, text = self.client.wait_for_tool_result(self.client.start_tool_call("undo"))
        differences = [f"after undo: {name}" for name in diff_scenes(initial_scene, self.blender.run_code(DUMP_SCENE))]
        if '"warnings":' in text:
            differences.append(text)
        return differences


def read_source(path, mode):
    with tokenize.open(path) as file:
        source = file.read()
    if mode == "unittest":
        return re.sub(r"""(?m)^if __name__ ?== ?['"]__main__['"]:""", "if False:", source) + RUN_TEST_CASES
    return source.replace("wm.read_factory_settings(", "wm.read_homefile(load_ui=False, ")  # the add-on refuses it


def compare_file(blender, path, mode):
    """Print one line about the file at `path`, and return its statuses."""
    source = read_source(path, mode)
    blender.run_code(f"import os; os.chdir({str(blender.home_directory)!r})\n{RESET_SCENE}")
    initial_scene = blender.run_code(DUMP_SCENE)
    with contextlib.closing(McpClient(blender.home_directory, "--port", blender.port, "--wait", 170)) as client:
        comparison = Comparison(blender, client)
        differences, plain_run, server_run = comparison.find_differences(source)
        if "read_homefile" not in source:
            differences += comparison.find_undo_differences(initial_scene)
    statuses = ["DIFFERENT" if differences else "same"]
    if server_run.seconds > MAX_TIME_RATIO * plain_run.seconds + TIME_ALLOWANCE_SECONDS:
        statuses.append("SLOW")
    times = f"{plain_run.seconds:.3f} s, {server_run.seconds:.3f} s"
    outcome = plain_run.error or str(plain_run.result)[:60]
    print(
        Path(path).name, " ".join(statuses), times, outcome, differences[:4], server_run.warnings, sep=" | ", flush=True
    )
    return statuses


def compare_files(mode, paths):
    """Return the number of files with each status."""
    counts = Counter()
    with tempfile.TemporaryDirectory() as home_directory, open_display() as variables:
        display_env = variables if mode == "scenes" else None
        blender = BlenderProcess(home_directory, display_env)
        try:
            for path in paths:
                try:
                    counts.update(compare_file(blender, path, mode))
                except (PlainRunError, OSError, ValueError) as error:
                    status = "skipped" if isinstance(error, PlainRunError) else "DIFFERENT"
                    print(Path(path).name, status, repr(error), sep=" | ", flush=True)
                    counts[status] += 1
                    blender.kill()
                    blender = BlenderProcess(home_directory, display_env)
        finally:
            blender.kill()
    return counts


if __name__ == "__main__":
    if len(sys.argv) < 3 or sys.argv[1] not in ("scenes", "unittest"):
        sys.exit(__doc__)
    status_counts = compare_files(sys.argv[1], sys.argv[2:])
    print(dict(status_counts))
    sys.exit(bool(status_counts["DIFFERENT"]))
