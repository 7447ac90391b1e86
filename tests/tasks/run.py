"""Run an agent on scored Blender tasks through an MCP server, and write a table. This Python needs bpy 5.

    python tests/tasks/run.py results --seeds 1 2 --server "python3 $PWD/blender_mcp_server.py" \\
        --agent "claude -p {prompt} --mcp-config {mcp_config} --strict-mcp-config --allowedTools mcp__blender"

Both commands run in the task's directory, so their paths must be absolute. The agent's stdout is its final reply. The
server finds Blender through BLENDER_MCP_HOST and BLENDER_MCP_PORT. Blender has a window if BLENDER names an executable,
and runs the real add-on if LAB_ADDON names its directory. Repeat the command to resume an interrupted run.
"""

import argparse
import contextlib
import dataclasses
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

sys.path.insert(1, str(Path(__file__).resolve().parents[1]))

from relay import Meter, Relay
from report import format_table
from suites import load_suite
from support.blender import BLENDER_EXECUTABLE, BlenderProcess, build_environment, open_display

CONNECT_SCRIPT = Path(__file__).resolve().with_name("connect.py")
# A run resumes only with the same values of these options, so that one table never mixes two configurations.
FIXED_OPTIONS = ("agent", "server", "suite", "max_calls", "max_bytes", "max_seconds")


class BlenderHost:
    """Keeps one Blender for consecutive tasks, and replaces it after a crash or a timeout."""

    def __init__(self, home_directory, display_env):
        self.home_directory = home_directory
        self.display_env = display_env
        self.blender = None

    def open_scene(self, path):
        if self.blender is None:
            self.home_directory.mkdir(exist_ok=True)
            self.blender = BlenderProcess(self.home_directory, self.display_env)
        self.blender.run_code(f"import os; os.chdir({str(path.parent)!r})")
        self.blender.run_code(f"bpy.ops.wm.open_mainfile(filepath={str(path)!r})")
        return self.blender

    def save_copy(self, path):
        """Write the open file to `path`. Return the open file's own path, or None if Blender does not respond."""
        code = f"bpy.ops.wm.save_as_mainfile(filepath={str(path)!r}, copy=True)\nvalue = bpy.data.filepath"
        try:
            return self.blender.run_code(code, timeout=60)
        except (OSError, ValueError, AssertionError):
            self.close()
            return None

    def close(self):
        if self.blender:
            self.blender.kill()
        self.blender = None


def run_agent(template, placeholders, task, output_directory, timeout):
    """Run the command `template` and write its stdout to reply.txt. Return its exit status, or None on timeout."""
    pattern = re.compile(r"\{(" + "|".join(placeholders) + r")\}")
    command = [pattern.sub(lambda match: placeholders[match[1]], word) for word in shlex.split(template)]
    with open(output_directory / "reply.txt", "wb") as reply, open(output_directory / "agent.log", "wb") as log:
        streams = {"stdin": subprocess.DEVNULL, "stdout": reply, "stderr": log}
        process = subprocess.Popen(command, cwd=task.directory, env=os.environ, start_new_session=True, **streams)
    try:
        return process.wait(timeout)
    except subprocess.TimeoutExpired:
        return None
    finally:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def build_server_environment(home_directory, port):
    home_directory.mkdir()
    variables = {"BLENDER_MCP_HOST": "127.0.0.1", "BLENDER_MCP_PORT": str(port)}
    if BLENDER_EXECUTABLE:  # some tools of the official server start a Blender of their own
        variables["BLENDER_PATH"] = BLENDER_EXECUTABLE
    return build_environment(home_directory, **variables)


def run_task(task, output_directory, host, options):
    """Prepare `task`, run the agent on it, and return its score and usage."""
    task.prepare_files()
    prompt = task.build_prompt()
    (output_directory / "prompt.txt").write_text(prompt, encoding="utf-8")
    blender = host.open_scene(task.scene_path)
    environment = build_server_environment(output_directory / "home", blender.port)
    config_path = output_directory / "mcp.json"
    placeholders = {"prompt": prompt, "mcp_config": str(config_path), "task": task.name}
    with open(output_directory / "traffic.jsonl", "w") as log, open(output_directory / "server.log", "wb") as stderr:
        meter = Meter(task, blender, log, options.max_calls, options.max_bytes)
        with Relay(meter, shlex.split(options.server), env=environment, cwd=task.directory, stderr=stderr) as relay:
            entry = {"command": sys.executable, "args": [str(CONNECT_SCRIPT), str(relay.server_address[1])]}
            config_path.write_text(json.dumps({"mcpServers": {"blender": entry}}))
            exit_status = run_agent(options.agent, placeholders, task, output_directory, options.max_seconds)
            seconds = time.monotonic() - meter.start_time
    if exit_status:  # an expired login or a rate limit says nothing about the server, so it is not scored
        sys.exit(f"The agent exited with status {exit_status}: see {output_directory}. Repeat the command to resume.")
    open_path = host.save_copy(task.final_path)
    if exit_status is None:  # a script may still be scheduled
        host.close()
    reply = (output_directory / "reply.txt").read_text(encoding="utf-8", errors="replace")
    return {
        **task.compute_score(reply, meter.has_user_edited, open_path),
        **dataclasses.asdict(meter.usage),
        "seconds": seconds,
        "exceeded_budget": "seconds" if exit_status is None else meter.exceeded_budget,
    }


def write_json(path, value):
    """Write atomically, because the existence of `path` marks a step as complete."""
    temporary_path = path.with_suffix(".tmp")
    temporary_path.write_text(json.dumps(value, indent=1))
    temporary_path.replace(path)


def claim_directory(directory, options):
    """Record the FIXED_OPTIONS in an empty `directory`, or exit unless it already holds a run with equal ones."""
    settings = {name: getattr(options, name) for name in FIXED_OPTIONS}
    settings_path = directory / "run.json"
    directory.mkdir(parents=True, exist_ok=True)
    if not any(directory.iterdir()):
        write_json(settings_path, settings)
    elif not settings_path.exists() or json.loads(settings_path.read_text()) != settings:
        sys.exit(f"output_directory {directory} holds other files, or a run with other options. Nothing ran.")


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--agent", required=True, help="a command with {mcp_config}, and {prompt} or {task}")
    parser.add_argument("--server", required=True, help="the command of a stdio MCP server")
    parser.add_argument("--suite", help="a MeshProbe corpus, an MCP-Universe checkout, or a .py file that has TASKS")
    parser.add_argument("--tasks", nargs="+", metavar="NAME", help="default: all tasks of the suite")
    parser.add_argument("--seeds", nargs="+", type=int, default=[1], metavar="SEED", help="default: 1")
    parser.add_argument("--max-calls", type=int, default=40, help="per task (default: %(default)s)")
    parser.add_argument("--max-bytes", type=int, default=200_000, help="per task (default: %(default)s)")
    parser.add_argument("--max-seconds", type=float, default=900, help="per task (default: %(default)s)")
    options = parser.parse_args()
    for name in ("agent", "server"):
        command = getattr(options, name)
        if not command.strip() or not shutil.which(shlex.split(command)[0]):
            parser.error(f"--{name} {command!r} does not start with an executable")
    try:
        suite = load_suite(options.suite)
    except ValueError as error:
        parser.error(str(error))
    if unknown_names := set(options.tasks or ()) - set(suite):
        parser.error(f"--tasks has unknown names {sorted(unknown_names)}; the suite has {', '.join(suite)}")
    return options, {name: suite[name] for name in options.tasks or suite}


def main():
    options, suite = parse_options()
    directory = options.output_directory.resolve()
    claim_directory(directory, options)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    results = []
    with contextlib.ExitStack() as exit_stack:
        display_env = exit_stack.enter_context(open_display()) if BLENDER_EXECUTABLE else None
        host = exit_stack.enter_context(contextlib.closing(BlenderHost(directory / "blender", display_env)))
        for seed in options.seeds:
            for name, create_task in suite.items():
                output_directory = directory / f"{name}-{seed}"
                result_path = output_directory / "result.json"
                if not result_path.exists():
                    shutil.rmtree(output_directory, ignore_errors=True)
                    result = run_task(
                        create_task(name, seed, output_directory / "work"), output_directory, host, options
                    )
                    write_json(result_path, {"task": name, "seed": seed, **result})
                results.append(json.loads(result_path.read_text()))
                (directory / "results.md").write_text(format_table(results), encoding="utf-8")
    print(format_table(results), end="")


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit("Interrupted. Repeat the command to resume.")
