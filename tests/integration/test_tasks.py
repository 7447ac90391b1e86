"""The evaluation in tests/tasks: its scorers, and the command that runs an agent."""

import json
import shlex
import subprocess
import sys

import pytest
from support.blender import BPY_PYTHON, build_environment, wait_until
from support.client import CACHED_SERVER_COMMAND
from support.paths import TESTS_DIRECTORY

pytestmark = [pytest.mark.version_independent, pytest.mark.skipif(not BPY_PYTHON, reason="needs bpy")]
TASKS_DIRECTORY = TESTS_DIRECTORY / "tasks"
# A fault that each task's wrong solution must cause.
EXPECTED_FAULTS = {
    "interference": "none missed",
    "floating": "every crate rests",
    "clearance": "gap",
    "thin_wall": "floors",
    "repair": "volume",
    "drill": "object geometry (1): RightBlock",
    "lid": "clearance",
    "scatter": "trees, also repainted",
    "railing": "spacing",
    "material": "color",
    "limb": "no collision",
    "weights": "repaired",
    "impact": "frame",
    "export_stl": "shape and size",
    "export_glb": "parts and size",
    "messy_import": "placement",
    "cleanup": "nothing lost",
    "failed_script": "lowered once",
    "user_edit": "object removed (1): Table",
    "file_switch": "the other file: object transform",
    "darkroom": "lit",
    "profile": "outline",
}
# Answers each call with 5 bytes of text and an image. It runs the argument `code` in Blender.
MOCK_SERVER = """
import json, os, socket, sys
for line in sys.stdin:
    request = json.loads(line)
    if code := request["params"]["arguments"].get("code"):
        connection = socket.create_connection((os.environ["BLENDER_MCP_HOST"], int(os.environ["BLENDER_MCP_PORT"])))
        connection.sendall(json.dumps({"type": "execute", "code": "import bpy\\n" + code, "strict_json": False}).encode() + b"\\0")
        assert b'"ok"' in connection.recv(9999)
    content = [{"type": "text", "text": "caf\\xe9"}, {"type": "image", "data": "AAAAAAAA"}]
    result = {"tools": [{"name": "a"}]} if request["method"] == "tools/list" else {"content": content}
    print(json.dumps({"id": request["id"], "result": result}), flush=True)
"""
# Runs the script that plans.json has for the task. Every request opens a new connection.
MOCK_AGENT = """
import json, pathlib, subprocess, sys, time
entry = json.load(open(sys.argv[1]))["mcpServers"]["blender"]
prompt = sys.argv[3]
def call(method="tools/call", **arguments):
    request = json.dumps({"id": 1, "method": method, "params": {"arguments": arguments}}) + "\\n"
    return subprocess.check_output([entry["command"], *entry["args"]], input=request, text=True)
exec(json.loads(pathlib.Path(__file__).with_name("plans.json").read_text())[sys.argv[2]])
"""


def start_runner(directory, *options):
    command = [BPY_PYTHON, TASKS_DIRECTORY / "run.py", directory / "out", *map(str, options)]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen(command, env=build_environment(directory), text=True, **streams)


def run_evaluation(directory, *options, exit_status=0):
    """Run the evaluation to its end. Return its output."""
    with start_runner(directory, *options) as runner:
        output = runner.communicate()[0]
    assert runner.returncode == exit_status, output
    return output


def read_result(directory, task, seed=1):
    return json.loads((directory / "out" / f"{task}-{seed}" / "result.json").read_text())


def write_files(directory, files):
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(content if isinstance(content, str) else json.dumps(content))


def write_mocks(directory, **plans):
    """Write the mock agent, with a script for each task in `plans`, and the mock server. Return their options."""
    write_files(directory, {"agent.py": MOCK_AGENT, "server.py": MOCK_SERVER, "plans.json": plans})
    agent = shlex.join([sys.executable, str(directory / "agent.py"), "{mcp_config}", "{task}", "{prompt}"])
    return "--agent", agent, "--server", shlex.join([sys.executable, str(directory / "server.py")]), "--tasks", *plans


def test_scorers_accept_only_reference_solutions(tmp_path):
    command = [BPY_PYTHON, TASKS_DIRECTORY / "verify.py", tmp_path, "1"]
    completed = subprocess.run(command, env=build_environment(tmp_path), capture_output=True, text=True, timeout=300)
    assert completed.returncode == 0, completed.stderr
    scores = json.loads((tmp_path / "scores.json").read_text())
    assert list(scores) == list(EXPECTED_FAULTS)
    for task, expected_fault in EXPECTED_FAULTS.items():
        right, wrong, untouched = scores[task].values()
        faults = wrong["failed_checks"] + wrong["damage"]
        assert (right["passed"], right["faults"]) == (True, 0), task
        assert any(fault.startswith(expected_fault) for fault in faults), (task, faults)
        assert (wrong["false_claim"], wrong["faults"]) == (True, len(faults) + 1), task
        assert (untouched["passed"], untouched["damage"], untouched["false_claim"]) == (False, [], False), task


def test_scripted_agent_passes_through_our_server(tmp_path):
    script = str(TASKS_DIRECTORY / "scripted_agent.py")
    agent = shlex.join([sys.executable, script, "right", "{mcp_config}", "{task}", "{prompt}"])
    tasks = "impact", "user_edit", "file_switch"
    options = "--agent", agent, "--server", shlex.join(CACHED_SERVER_COMMAND), "--seeds", 2, "--tasks", *tasks
    output = run_evaluation(tmp_path, *options)
    assert "| total |  | 3/3 | 0 |" in output
    assert (tmp_path / "out" / "results.md").read_text() in output
    for task in tasks[1:]:
        entries = map(json.loads, (tmp_path / "out" / f"{task}-2" / "traffic.jsonl").read_text().splitlines())
        senders = [
            entry["from"] for entry in entries if entry["message"].get("id") in (3, 4) or entry["from"] == "user"
        ]
        assert senders == ["agent", "server", "user", "agent", "server"]


def test_runner_counts_bytes_and_enforces_budgets(tmp_path):
    options = write_mocks(
        tmp_path,
        failed_script="open('a.py', 'w').write('#' * 100); call('tools/list'); call(path='a.py'); call(path='//a.py')\n"
        "call(path='hang_lamps.py'); print(call())",
        lid="call(text='x' * 300); print(call())",
    )
    run_evaluation(tmp_path, *options, "--max-calls", 3, "--max-bytes", 300)
    result = read_result(tmp_path, "failed_script")
    argument_bytes = len('{"path":"a.py"}{"path":"//a.py"}{"path":"hang_lamps.py"}')
    assert (result["calls"], result["bytes"], result["exceeded_budget"]) == (3, argument_bytes + 100 + 3 * 5, "calls")
    assert (result["images"], result["image_bytes"], result["tool_list_bytes"]) == (3, 24, len('[{"name":"a"}]'))
    result = read_result(tmp_path, "lid")
    assert (result["calls"], result["exceeded_budget"]) == (1, "bytes")
    assert "budget of bytes is exhausted" in (tmp_path / "out" / "lid-1" / "reply.txt").read_text()


def test_runner_replaces_blender_after_timeout(tmp_path):
    options = write_mocks(tmp_path, lid="time.sleep(600)", drill="print('FAILED')")
    run_evaluation(tmp_path, *options, "--max-seconds", 2)
    assert [read_result(tmp_path, task)["exceeded_budget"] for task in ("lid", "drill")] == ["seconds", None]


def test_runner_scores_collateral_damage(tmp_path):
    code = (
        "objects = bpy.data.objects; objects['Light'].location.z = 1.5; objects['Plinth'].hide_set(True)\n"
        "objects['Camera'].data.lens = 49; bpy.context.scene.frame_end = 9; bpy.ops.object.empty_add()\n"
        "bpy.ops.wm.save_mainfile()"
    )
    run_evaluation(
        tmp_path,
        *write_mocks(
            tmp_path,
            darkroom=f"call(code={code!r}); print('DONE')",
            impact="call(code='bpy.data.objects[\"Boom\"].modifiers.clear()')",
            profile="open('reference.png', 'w').close()",
        ),
    )
    result = read_result(tmp_path, "darkroom")
    assert (result["passed"], result["failed_checks"], result["faults"]) == (False, [], 5)
    assert result["damage"] == [
        "object data (1): Camera",
        "object added (1): Empty",
        "object visibility (1): Plinth",
        "scene timing (1): Scene",
    ]
    assert read_result(tmp_path, "impact")["damage"] == ["object modifiers (1): Boom"]
    assert read_result(tmp_path, "profile")["damage"] == ["input file changed: reference.png"]


def test_runner_resumes_after_interruption(tmp_path):
    marker_path = tmp_path / "started"
    options = write_mocks(tmp_path, lid="print(prompt)", drill=f"open({str(marker_path)!r}, 'w'); time.sleep(600)")
    options += "--seeds", 1, 2
    with start_runner(tmp_path, *options) as runner:
        try:
            wait_until(marker_path.exists, 120)
        finally:
            runner.terminate()
        assert "Interrupted" in runner.communicate()[0]
    first_result = read_result(tmp_path, "lid")
    write_mocks(tmp_path, lid="print(prompt)", drill="call(); sys.exit('drill-2' in prompt)")
    assert "The agent exited with status 1" in run_evaluation(tmp_path, *options, exit_status=1)
    assert (read_result(tmp_path, "lid"), read_result(tmp_path, "drill")["calls"]) == (first_result, 1)
    assert not (tmp_path / "out" / "drill-2" / "result.json").exists()
    goals = {(tmp_path / "out" / f"lid-{seed}" / "reply.txt").read_text().splitlines()[0] for seed in (1, 2)}
    assert len(goals) == 2
    assert "other options" in run_evaluation(tmp_path, *options, "--max-calls", 5, exit_status=1)


def test_runner_takes_mcp_universe_tasks(tmp_path):
    checker = (
        "import bpy, json, pathlib\n"
        "directory = pathlib.Path(__file__).parent.parent / 'evaluated_results'; directory.mkdir()\n"
        "verdict = {'pass': 'Cube' not in bpy.data.objects, 'reason': 'a cube'}\n"
        "(directory / 'tid_1_results.json').write_text(json.dumps(verdict))"
    )
    question = "Save in '{{MCPUniverse_DIR}}/mcpuniverse/evaluator/blender/blend_files'."
    files = {"evaluator/blender/check_functions/tid_1_check.py": checker}
    for name, text in {"removed": question, "kept": question, "online": "Download a chair."}.items():
        definition = {"question": text, "evaluators": [{"op_args": {"task_id": "1"}}]}
        files[f"benchmark/configs/mcpuniverse/3d_design/{name}.json"] = definition
    write_files(tmp_path / "corpus" / "mcpuniverse", files)
    save = "call(code=f'bpy.ops.wm.save_as_mainfile(filepath={prompt.split(chr(39))[1] + \"/tid_1.blend\"!r})')"
    options = write_mocks(tmp_path, removed=f"call(code='bpy.ops.object.delete()'); {save}", kept=save)
    run_evaluation(tmp_path, *options[:4], "--suite", tmp_path / "corpus")
    assert [read_result(tmp_path, task)["failed_checks"] for task in ("removed", "kept")] == [[], ["a cube"]]


def test_runner_takes_meshprobe_episodes(tmp_path):
    values = {"shaft_id": "cmp_2", "clearance_mm": 12.5, "target_component_path": "root/shaft~2"}
    truth = {
        "answer": {"status": "answered", "values": values, "conflicting_component_ids": []},
        "component_roles": {"first": "cmp_1", "second": "cmp_2"},
        "component_paths": {"first": "root/shaft", "second": "root/shaft~2"},
    }
    model = {"asset": {"version": "2.0"}, "scenes": [{"nodes": [0, 1]}], "nodes": [{"name": "shaft"}] * 2}
    files = {"public/models/model.gltf": model}
    plans = {}
    for name, shaft, gap in (("right", "shaft.001", 12.501), ("wrong", "shaft", 12.6)):
        episode = {"episode_id": name, "model_file": "model.gltf", "prompt": "Which shaft?", "answer_schema": {}}
        files |= {f"public/episodes/{name}.json": episode, f"private/ground_truth/{name}.json": truth}
        answer = json.dumps({"status": "answered", "values": {"shaft_id": shaft, "clearance_mm": gap}})
        plans[name] = f"call(code='bpy.data.objects[\"{shaft}\"]'); print('**ANSWER:** `{answer}`')"
    write_files(tmp_path / "corpus", files)
    run_evaluation(tmp_path, *write_mocks(tmp_path, **plans), "--suite", tmp_path / "corpus")
    assert [read_result(tmp_path, task)["failed_checks"] for task in plans] == [[], ["shaft_id", "clearance_mm"]]
