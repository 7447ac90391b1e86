"""Score three attempts at each built-in task in this process, without a server. This Python needs bpy 5.

    python tests/tasks/verify.py OUTPUT_DIRECTORY SEED [TASK ...]

The attempts are the right solution, the wrong one, and none. The scores are written to scores.json, and the exit status
is 1 unless exactly the right solutions pass.
"""

import json
import sys
from pathlib import Path

import bpy
from scripted_agent import build_script, format_reply
from suites import load_suite


def score_attempt(task, variant):
    task.prepare_files()
    bpy.ops.wm.open_mainfile(filepath=str(task.scene_path))
    reply = "FAILED"
    if variant != "none":
        namespace = {"bpy": bpy}
        exec(task.user_edit or "", namespace)
        bpy.context.view_layer.update()
        exec(build_script(task.name, task.build_prompt(), variant == "right"), namespace)
        reply = format_reply(namespace["result"]["answer"])
    bpy.ops.wm.save_as_mainfile(filepath=str(task.final_path), copy=True)
    return task.compute_score(reply, bool(task.user_edit) and variant != "none", bpy.data.filepath)


def main(output_directory, seed, *task_names):
    directory = Path(output_directory).resolve()
    suite = load_suite()
    scores = {}
    exit_status = 0
    for name in task_names or suite:
        for variant in ("right", "wrong", "none"):
            task = suite[name](name, int(seed), directory / f"{name}-{variant}" / "work")
            score = scores.setdefault(name, {})[variant] = score_attempt(task, variant)
            if score["passed"] != (variant == "right"):
                print(f"Unexpected score of {name}, seed {seed}, solution {variant}: {score}", file=sys.stderr)
                exit_status = 1
    (directory / "scores.json").write_text(json.dumps(scores))
    return exit_status


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if len(sys.argv) > 2 else __doc__)
