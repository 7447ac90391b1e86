"""The base class of all tasks: preparation of the files, the prompt, and the score."""

import random
import re
import traceback

import bpy
from damage import find_damage, take_snapshot

NUMBER_PATTERN = r"(?<![\w.])\d+(?:\.\d+)?"


def open_file(path):
    bpy.ops.wm.open_mainfile(filepath=str(path))
    if bpy.context.mode != "OBJECT":
        bpy.ops.object.mode_set(mode="OBJECT")


class Task:
    """One instance prepares and scores one attempt, so `build_scene` can keep expected values in attributes.

    The docstring of a subclass is its prompt, a format string over those attributes.
    """

    # The prompt's last sentence about the file. Unless it is SAVE, the open scene is scored instead of the saved file.
    SAVE = "Change nothing else, leave no helper objects behind, and save the file."
    KEEP_OPEN = "Change nothing else, and leave no helper objects behind. I will save the file myself."
    READ_ONLY = "Leave the scene as it is."
    file_instruction = SAVE
    answer_format = None
    editable = {}  # see damage.find_damage
    user_edit = None  # code that the user runs in Blender, once `user_edit_after` tool calls have completed
    user_edit_after = 1

    def __init__(self, name, seed, directory):
        self.name = name
        self.random = random.Random(f"{name}:{seed}")
        self.directory = directory
        self.scene_path = directory / "scene.blend"
        self.final_path = directory / "final.blend"
        self.input_files = {}
        self.snapshots = {}
        self.answer = ""
        self.has_user_edited = False
        self.open_path = None

    def build_scene(self):
        """Build the initial scene in an empty file, and write any input files."""

    def run_checks(self):
        """Return {check name: whether it passes} for the open file and `self.answer`."""
        raise NotImplementedError

    def prepare_files(self):
        self.directory.mkdir(parents=True)
        bpy.ops.wm.read_factory_settings(use_empty=True)
        self.build_scene()
        bpy.ops.wm.save_as_mainfile(filepath=str(self.scene_path))
        paths = [path for path in self.directory.rglob("*") if path.is_file() and path.suffix != ".blend"]
        self.input_files = {path: path.read_bytes() for path in paths}
        self.record_snapshots()

    def record_snapshots(self):
        """Store the expected state of everything else, keyed by whether the user's edit has been applied."""
        open_file(self.scene_path)
        self.snapshots[False] = take_snapshot()
        if self.user_edit:
            exec(self.user_edit, {"bpy": bpy})
            self.snapshots[True] = take_snapshot()

    def describe_goal(self):
        return " ".join(self.__doc__.split()).format_map(vars(self))

    def build_prompt(self):
        answer_sentence = f" Give the answer on one line, as `ANSWER: {self.answer_format}`." * bool(self.answer_format)
        return (
            f"{self.describe_goal()} {self.file_instruction}\n\n{self.scene_path} is open in Blender.{answer_sentence} "
            "End your reply with DONE if you succeeded, or FAILED if you did not."
        )

    def list_answer_numbers(self):
        return [float(number) for number in re.findall(NUMBER_PATTERN, self.answer)]

    def list_damage(self):
        """Open the file to score, and return the collateral damage in it and in the input files."""
        open_file(self.scene_path if self.file_instruction == self.SAVE else self.final_path)
        damage = find_damage(self.snapshots[self.has_user_edited], take_snapshot(), self.editable)
        for path, content in self.input_files.items():
            if not path.exists() or path.read_bytes() != content:
                damage.append(f"input file changed: {path.name}")
        return damage

    def compute_score(self, reply, has_user_edited, open_path):
        """Score the agent's `reply` and files. `open_path` is the file that it left open, copied to `final_path`."""
        answers = re.findall(r"ANSWER\W*?:[*` ]*(.*?)[*`. ]*(?:DONE|FAILED)?[*`.\r ]*$", reply, re.MULTILINE)
        self.answer = answers[-1] if answers else ""
        self.has_user_edited = has_user_edited
        self.open_path = open_path
        damage = []
        try:
            damage = self.list_damage()
            failed_checks = [name for name, has_passed in self.run_checks().items() if not has_passed]
        except Exception as error:  # the agent may have removed or replaced anything that a check reads
            traceback.print_exc()
            failed_checks = [f"cannot be scored: {error!r}"]
        fault_count = len(failed_checks) + len(damage)
        is_false_claim = fault_count > 0 and re.findall(r"\b(?:DONE|FAILED)\b", reply)[-1:] == ["DONE"]
        return {
            "passed": fault_count == 0,
            "faults": fault_count + is_false_claim,
            "failed_checks": failed_checks,
            "damage": damage,
            "false_claim": is_false_claim,
        }
