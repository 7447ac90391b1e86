"""Adapters for two outside benchmarks. Their prompts, models and checkers are read from the user's own copy."""

import contextlib
import functools
import io
import json
import math
import re

import bpy
from task import Task

UNIVERSE_OUTPUT_DIRECTORY = "{{MCPUniverse_DIR}}/mcpuniverse/evaluator/blender/blend_files"


def read_json(path):
    return json.loads(path.read_text(encoding="utf-8"))


class UniverseTask(Task):
    """A task of MCP-Universe. It starts from Blender's default scene, and its own checker gives one verdict."""

    def __init__(self, root, definition, *arguments):
        super().__init__(*arguments)
        self.question = definition["question"]
        self.task_id = definition["evaluators"][0]["op_args"]["task_id"]
        self.checker_path = root / f"mcpuniverse/evaluator/blender/check_functions/tid_{self.task_id}_check.py"

    def build_scene(self):
        bpy.ops.wm.read_factory_settings()

    def build_prompt(self):
        question = self.question.replace(UNIVERSE_OUTPUT_DIRECTORY, str(self.directory))
        return f"{question}\n\nEnd your reply with DONE if you succeeded, or FAILED if you did not."

    def list_damage(self):
        return []

    def run_checks(self):
        path = self.directory / f"tid_{self.task_id}.blend"
        if not path.exists():
            return {f"{path.name} exists": False}
        bpy.ops.wm.open_mainfile(filepath=str(path))
        # A checker writes its verdict relative to `__file__`. This value keeps concurrent runs apart.
        namespace = {"__name__": "__main__", "__file__": str(self.directory.parent / "checker" / "check.py")}
        with contextlib.redirect_stdout(io.StringIO()), contextlib.suppress(SystemExit):
            exec(compile(self.checker_path.read_bytes(), self.checker_path, "exec"), namespace)
        verdict = read_json(self.directory.parent / "evaluated_results" / f"tid_{self.task_id}_results.json")
        return {str(verdict.get("reason")): verdict["pass"]}


class MeshProbeTask(Task):
    """An episode of MeshProbe. Only its answer is scored, because its evidence rules name MeshProbe's own tools."""

    file_instruction = Task.READ_ONLY
    answer_format = "<JSON object>"

    def __init__(self, root, episode, *arguments):
        super().__init__(*arguments)
        self.episode = episode
        self.model_path = root / "public" / "models" / episode["model_file"]
        self.truth = read_json(root / "private" / "ground_truth" / f"{episode['episode_id']}.json")
        self.object_names = {}

    def build_scene(self):
        bpy.ops.import_scene.gltf(filepath=str(self.model_path))
        for role, component_id in self.truth["component_roles"].items():
            # MeshProbe writes the second sibling of one name as "name~2", and Blender as "name.001".
            name, _, ordinal = self.truth["component_paths"][role].rpartition("/")[2].partition("~")
            self.object_names[component_id] = f"{name}.{int(ordinal) - 1:03}" if int(ordinal or 1) > 1 else name

    def describe_goal(self):
        return (
            f"{self.episode['prompt']}\n\nThe model is already imported. Renders, MeshProbe operations and "
            "target_component_path are not required. A component's ID is its object name in Blender. "
            f"The answer schema: {json.dumps(self.episode['answer_schema'], separators=(',', ':'))}\n\n"
        )

    def run_checks(self):
        answer = json.loads(self.answer)
        expected = self.truth["answer"]
        conflicting_names = {self.object_names[item] for item in expected["conflicting_component_ids"]}
        checks = {
            "status": answer.get("status") == expected["status"],
            "conflicting_component_ids": set(answer.get("conflicting_component_ids", ())) == conflicting_names,
        }
        for field, value in expected["values"].items():
            actual = answer.get("values", {}).get(field)
            if isinstance(value, float):
                checks[field] = isinstance(actual, (int, float)) and math.isclose(actual, value, rel_tol=1e-3)
            elif field != "target_component_path":
                checks[field] = actual == self.object_names.get(value, value)
        return checks


def load_mcp_universe(root):
    """Return the tasks under `root` that need no download."""
    paths = sorted(root.glob("mcpuniverse/benchmark/configs/mcpuniverse/3d_design/*.json"))
    definitions = {path.stem: read_json(path) for path in paths}
    return {
        name: functools.partial(UniverseTask, root, definition)
        for name, definition in definitions.items()
        if not re.search(r"\bdownload", definition["question"], re.IGNORECASE)
    }


def load_meshprobe(root):
    paths = sorted(root.glob("public/episodes/*.json"))
    return {path.stem: functools.partial(MeshProbeTask, root, read_json(path)) for path in paths}
