"""Seeded sequences of tool calls and user edits. Each tool result is verified against an independent scene dump.

RANDOM_STEPS sets the number of steps, and RANDOM_SEED the seed."""

import os
import random
import time

from support.blender import VIEWPORT_OVERRIDE, wait_until
from support.paths import TESTS_DIRECTORY

LOAD_SCENE_DUMP = f"""
import runpy, sys
sys.dump = runpy.run_path({str(TESTS_DIRECTORY / "support" / "scene_dump.py")!r})['dump_scene']
"""
SETUP_SCENE = """
image = bpy.data.images.new('Paint', 2, 2); image.use_fake_user = True
bpy.data.objects['Light'].keyframe_insert('location', frame=1)
bpy.data.objects['Cube'].modifiers.new('Bevel', 'BEVEL')
bpy.data.brushes.new('Custom')
"""
# An add-on's operator that runs `code`, and so writes from outside the script.
REGISTER_OPERATOR = """
class OBJECT_OT_addon_edit(bpy.types.Operator):
    bl_idname, bl_label, bl_options = 'object.addon_edit', 'Edit', {'REGISTER', 'UNDO'}
    __annotations__ = {'code': bpy.props.StringProperty()}
    def execute(self, context):
        exec(self.code, {'bpy': bpy})
        return {'FINISHED'}
bpy.utils.register_class(OBJECT_OT_addon_edit)
"""
BIND_VARIABLES = "import bmesh\ndata, scene = bpy.data, bpy.context.scene; cube = data.objects['Cube']\n"
# Each edit changes the scene, because {n} is replaced with a unique number.
EDITS = [
    "cube.location.x = {n}",
    "data.objects['Light'].location.y = {n}",  # an animated property
    "cube['note'] = {n}",
    "cube['scale'] = {n}",  # a custom property with the name of an RNA property
    "cube.modifiers[0].width = {n} / 1e5",
    "data.materials['Material'].node_tree.nodes['Principled BSDF'].inputs['IOR'].default_value = 1 + {n} / 1e3",
    "data.images['Paint'].pixels[:] = [{n} % 251 / 255, {n} // 251 / 255, 0, 1] * 4",
    "with bpy.context.temp_override(edit_image=data.images['Paint']): bpy.ops.image.invert(invert_b=True)",
    "scene.cursor.location.z = {n}",
    "scene.tool_settings.double_threshold = {n} / 1e6",
    "scene.render.resolution_x = 100 + {n}",
    "data.brushes['Custom'].spacing = 1 + {n} % 997",
    "data.cameras[0].lens = 10 + {n} / 10",
    "scene.collection.objects.link(data.objects.new('Mark{n}', None))\nif len(data.objects) > 6: data.objects.remove(min(data.objects[3:], key=lambda obj: int(obj.name[4:])))",
    "if cube.mode == 'EDIT':\n    next(iter(bmesh.from_edit_mesh(cube.data).verts)).co.z = {n}; bmesh.update_edit_mesh(cube.data)\n"
    "else: cube.data.vertices[0].co.z = {n}",
    "bpy.app.handlers.render_pre[:] = [print] * ((len(bpy.app.handlers.render_pre) + 1) % 5)",
]
READS = [
    (
        "exec",
        {
            "code": BIND_VARIABLES
            + "mesh = bmesh.new(); mesh.from_mesh(cube.data); [mesh.calc_volume(), cube.dimensions]"
        },
    ),
    ("state", {"objects": "Cube"}),
    ("bounds", {"frame": 7}),
    ("check", {"frames": "1-2"}),
    ("look", {"objects": "Cube", "isolate": True, "size": 64}),
    ("history", {"mark": "checkpoint"}),
]


MAX_TRACKED_UNDO_STEPS = 10


def diff_scenes(expected, actual):
    keys = expected.keys() | actual.keys()
    return {key: (expected.get(key), actual.get(key)) for key in keys if expected.get(key) != actual.get(key)}


class RandomSession:
    """Runs random actions of the agent and the user, and tracks the scene that each one must leave."""

    def __init__(self, client, gui_blender, seed):
        self.client = client
        self.gui_blender = gui_blender
        self.random = random.Random(seed)
        self.edit_number = 10
        self.log = []
        self.undo_scenes = []  # the scenes that blender_undo must restore
        self.redo_scenes = []
        self.may_refuse_undo = False
        self.scene = self.dump_scene()

    def dump_scene(self):
        return self.gui_blender.run_code("import sys; value = sys.dump()")

    def format_recent_log(self):
        return "\n".join(self.log[-14:])

    def create_edit(self, templates=EDITS):
        self.edit_number += 1
        code = self.random.choice(templates).format(n=self.edit_number)
        self.log.append(code)
        return BIND_VARIABLES + code + "\n"

    def create_agent_edit(self):
        """Return a script that makes an edit itself, by importing a module, or through an add-on's operator."""
        code = self.create_edit()
        self.log.append(route := self.random.choice(["script", "script", "module", "operator"]))
        if route == "module":
            (self.client.home_directory / f"edit{self.edit_number}.py").write_text("import bpy\n" + code)
            return f"import importlib; importlib.invalidate_caches()\nimport edit{self.edit_number}\n"
        return f"bpy.ops.object.addon_edit(code={code!r})\n" if route == "operator" else code

    def assert_scene_equals(self, expected):
        self.scene = self.dump_scene()
        assert not diff_scenes(expected, self.scene), self.format_recent_log()

    def run_edit(self):
        self.client.run_script(self.create_agent_edit())
        self.undo_scenes = [*self.undo_scenes, self.scene][-MAX_TRACKED_UNDO_STEPS:]
        self.redo_scenes = []
        self.scene = self.dump_scene()
        assert self.scene != self.undo_scenes[-1] and self.client.call_tool("state")["unsaved"], self.log[-1]

    def run_failing_edit(self):
        text = self.client.expect_script_error(self.create_agent_edit() + self.create_agent_edit() + "1 / 0")
        assert "as it was" in text, text
        self.redo_scenes = []
        self.assert_scene_equals(self.scene)

    def cancel_edit(self):
        marker_path = self.client.home_directory / "started"
        marker_path.unlink(missing_ok=True)
        code = self.create_agent_edit() + f"open({str(marker_path)!r}, 'w').close()\nwhile True: pass"
        request_id = self.client.start_tool_call("exec", code=code)
        wait_until(marker_path.exists)
        self.client.cancel_request(request_id)
        self.client.call_tool("state")
        self.redo_scenes = []
        self.assert_scene_equals(self.scene)

    def run_query(self):
        tool, arguments = self.random.choice(READS)
        self.log.append(tool)
        self.client.call_tool(tool, **arguments)
        self.assert_scene_equals(self.scene)

    def run_undo_or_redo(self):
        redo = bool(self.redo_scenes) and self.random.random() < 0.5
        source, destination = (self.redo_scenes, self.undo_scenes) if redo else (self.undo_scenes, self.redo_scenes)
        if not source and len(destination) >= MAX_TRACKED_UNDO_STEPS - 1:
            return
        is_error, text = self.client.wait_for_tool_result(self.client.start_tool_call("undo", redo=redo))
        self.log.append(text)
        assert is_error or (source and "warnings" not in text), self.format_recent_log()
        assert not is_error or not source or self.may_refuse_undo, self.format_recent_log()
        if not is_error:
            destination.append(self.scene)
        self.assert_scene_equals(self.scene if is_error else source.pop())

    def save_file(self):
        self.client.call_tool("save", path=str(self.client.home_directory / "a.blend"), overwrite=True)
        self.may_refuse_undo = True  # if the save had to pack an image
        self.assert_scene_equals(self.scene)

    def run_as_user(self, code):
        self.gui_blender.run_code(code)
        time.sleep(0.03)
        self.undo_scenes = []
        self.redo_scenes = []
        self.may_refuse_undo = False
        self.scene = self.dump_scene()

    def edit_as_user(self):
        self.run_as_user(self.create_edit(EDITS[:-1]) + "bpy.ops.ed.undo_push(message='Edit')")

    def change_mode_as_user(self):
        self.log.append(mode := self.random.choice(["OBJECT", "OBJECT", "EDIT", "SCULPT", "WEIGHT_PAINT"]))
        self.run_as_user(
            f"{VIEWPORT_OVERRIDE}bpy.ops.object.mode_set('EXEC_DEFAULT', True, mode={mode!r}); bpy.ops.ed.undo_push()"
        )

    def undo_as_user(self):
        if self.undo_scenes:  # so that there is an undo step, and the undo does not revert SETUP_SCENE
            self.run_as_user("bpy.ops.ed.undo()")

    def switch_file_as_user(self):
        other_path = str(self.client.home_directory / f"other{self.edit_number}-{len(self.log)}.blend")
        self.run_as_user(
            f"bpy.ops.wm.save_as_mainfile(filepath={other_path!r}, copy=True); bpy.ops.wm.open_mainfile(filepath={other_path!r})"
        )
        assert other_path in self.client.expect_script_error(self.create_edit())
        self.assert_scene_equals(self.scene)
        os.remove(other_path)

    def run_random_action(self):
        weights = {
            self.run_edit: 8,
            self.run_failing_edit: 5,
            self.cancel_edit: 1,
            self.run_query: 4,
            self.run_undo_or_redo: 6,
            self.save_file: 1,
            self.edit_as_user: 4,
            self.change_mode_as_user: 2,
            self.undo_as_user: 1,
            self.switch_file_as_user: 0.3,
        }
        (action,) = self.random.choices(list(weights), list(weights.values()))
        self.log.append(f"-- {len(self.log)} {action.__name__}")
        action()


def test_tool_results_match_the_scene_dump(start_client, start_blender, display_env):
    gui_blender = start_blender(display_env)
    gui_blender.apply_edit(
        LOAD_SCENE_DUMP + SETUP_SCENE + REGISTER_OPERATOR + f"sys.path.append({str(gui_blender.home_directory)!r})"
    )
    client = start_client("--port", gui_blender.port)
    client.call_tool("state")
    session = RandomSession(client, gui_blender, int(os.environ.get("RANDOM_SEED", 1)))
    for _ in range(int(os.environ.get("RANDOM_STEPS", 250))):
        session.run_random_action()
