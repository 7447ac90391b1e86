"""Finds the tasks of a suite. A suite maps each task name to a callable that takes (name, seed, directory)."""

import importlib
import runpy
from pathlib import Path

from external import load_mcp_universe, load_meshprobe

BUILT_IN_MODULES = ("assemblies", "printing", "node_trees", "animation", "exchange", "collaboration", "images")


def load_suite(location=None):
    """Return the suite at `location`, or the built-in suite if it is None."""
    if location is None:
        modules = [importlib.import_module(f"scenarios.{name}") for name in BUILT_IN_MODULES]
        return {name: task_class for module in modules for name, task_class in module.TASKS.items()}
    path = Path(location).resolve()
    if path.suffix == ".py" and path.is_file():
        return runpy.run_path(str(path))["TASKS"]
    if suite := load_mcp_universe(path) or load_meshprobe(path):
        return suite
    raise ValueError(f"--suite {location} is not a .py file, and contains neither mcpuniverse/ nor public/episodes/")
