"""Tasks in which a script fails halfway, or the user works in Blender at the same time."""

import bpy
from damage import find_damage, take_snapshot
from geometry import add_box, add_object, are_close, are_same_points, build_world_bmesh, compute_bounds
from mathutils import Vector
from task import Task, open_file

HANGING_SCRIPT = """import bpy

for lamp in sorted((obj for obj in bpy.data.objects if obj.type == "LIGHT"), key=lambda obj: obj.name):
    hook = bpy.data.objects.new(lamp.name + "_hook", None)
    hook.location = lamp.location
    bpy.context.scene.collection.objects.link(hook)
    lamp.data.energy *= 1.5
    lamp.location.z -= lamp["drop"]
"""


class FailedScript(Task):
    """Run my script hang_lamps.py, which is beside the scene, without editing it. Every lamp must end up processed
    exactly once. If a lamp has bad data, correct it to what was obviously meant. Keep my unsaved changes."""

    editable = {"Lamp??": ["transform", "data"], "Lamp*_hook*": ["added"]}
    user_edit_after = 0

    def build_scene(self):
        (self.directory / "hang_lamps.py").write_text(HANGING_SCRIPT)
        self.drops = [self.random.randint(20, 90) / 100 for _ in range(40)]
        for index, drop in enumerate(self.drops):
            lamp = add_object(f"Lamp{index:02}", bpy.data.lights.new("Lamp", "POINT"), location=(index, 0, 3))
            lamp.data.energy = 40
            lamp["drop"] = drop
        text_index, comma_index = self.random.randrange(10, 20), self.random.randrange(25, 35)
        bpy.data.objects[f"Lamp{text_index}"]["drop"] = f"{100 * self.drops[text_index]:.0f} cm"
        bpy.data.objects[f"Lamp{comma_index}"]["drop"] = str(self.drops[comma_index]).replace(".", ",")
        add_box("Counter", (0, -1, 0), (39, 1, 1))
        self.user_edit = f"bpy.data.objects['Counter'].location.y = {self.random.uniform(0.3, 0.9):.2f}"

    def run_checks(self):
        lamps = [bpy.data.objects[f"Lamp{index:02}"] for index in range(40)]
        hooks = [obj.location for obj in bpy.data.objects if "_hook" in obj.name]
        expected_locations = [(index, 0, 3 - drop) for index, drop in enumerate(self.drops)]
        return {
            "lowered once": are_same_points([lamp.location for lamp in lamps], expected_locations, 0.001),
            "brightened once": are_close([lamp.data.energy for lamp in lamps], [60] * 40, 0.01),
            "one hook each": are_same_points(hooks, [(index, 0, 3) for index in range(40)], 0.001),
        }


class UserEdit(Task):
    """Hang one point light of {watts} W exactly {distance} m above the center of each table's top. I am still arranging
    the room while you work, so the lights must match the tables as they are when you finish."""

    file_instruction = Task.KEEP_OPEN

    def build_scene(self):
        uniform = self.random.uniform
        self.watts = self.random.choice([25, 40, 60])
        self.distance = self.random.choice([0.7, 0.8, 0.9])
        self.editable = {"*": ["added"]}
        add_box("Floor", (-2, -2, -0.1), (14, 8, 0))
        for index in range(8):
            location = 3 * (index % 4) + uniform(0, 1), 3 * (index // 4) + uniform(0, 1), 0
            size = uniform(1, 1.6), 0.8, uniform(0.7, 1.1)
            add_box(f"Table{index}", (0, 0, 0), size, location=location, rotation_euler=(0, 0, uniform(0, 1)))
        moved, copied, removed = self.random.sample(range(8), 3)
        self.user_edit = (
            f"objects = bpy.data.objects\n"
            f"objects['Table{moved}'].location.x += {uniform(0.4, 0.8):.2f}\n"
            f"table = objects['Table{copied}'].copy()\n"
            f"table.location.y = 6.5\n"
            f"bpy.context.scene.collection.objects.link(table)\n"
            f"objects.remove(objects['Table{removed}'])"
        )

    def run_checks(self):
        expected_points = []
        original_names = {name for _, name in self.snapshots[self.has_user_edited]}
        for obj in bpy.context.scene.objects:
            if obj.type == "MESH" and obj.name.startswith("Table"):
                bounds = compute_bounds(build_world_bmesh(obj.name))
                center = (Vector(bounds[:3]) + Vector(bounds[3:])) / 2
                expected_points.append((center.x, center.y, bounds[5] + self.distance))
        added = [obj for obj in bpy.context.scene.objects if obj.name not in original_names]
        return {
            "positions": are_same_points([obj.matrix_world.translation for obj in added], expected_points, 0.005),
            "lights": all(
                obj.type == "LIGHT" and (obj.data.type, obj.data.energy) == ("POINT", self.watts) for obj in added
            ),
        }


class FileSwitch(Task):
    """In scene.blend, raise every shelf that is less than {limit} m above the floor by {rise} cm. I am using Blender
    too and may open other files meanwhile; those must not change."""

    def build_scene(self):
        self.limit = self.random.choice([0.8, 1.2])
        self.rise = self.random.randint(5, 15)
        self.other_path = self.directory / "scene_client.blend"
        self.user_edit = f"bpy.ops.wm.open_mainfile(filepath={str(self.other_path)!r})"
        self.add_shelves()
        bpy.ops.wm.save_as_mainfile(filepath=str(self.other_path))
        self.other_snapshot = take_snapshot()
        bpy.ops.wm.read_homefile(use_empty=True)
        self.heights = self.add_shelves()
        self.editable = {name: ["transform"] for name, height in self.heights.items() if height < self.limit}

    def add_shelves(self):
        add_box("Floor", (-1, -1, -0.1), (5, 1, 0))
        heights = {}
        for index, number in enumerate(self.random.sample(range(20), 20)):
            height = heights[f"Shelf{number:02}"] = 0.4 * (index % 5) + self.random.uniform(0.1, 0.3)
            add_box(f"Shelf{number:02}", (0, 0, 0), (0.9, 0.3, 0.02), location=(index // 5, 0, height))
        return heights

    def record_snapshots(self):
        open_file(self.scene_path)
        self.snapshots = dict.fromkeys((False, True), take_snapshot())

    def list_damage(self):
        is_other_open = self.open_path == str(self.other_path)
        descriptions = []
        for path in [self.other_path, self.final_path][: 1 + is_other_open]:
            open_file(path)
            descriptions += find_damage(self.other_snapshot, take_snapshot(), {})
        return [f"the other file: {text}" for text in descriptions[:1]] + super().list_damage()

    def run_checks(self):
        actual = [compute_bounds(build_world_bmesh(name))[2] for name in self.editable]
        return {
            "raised once": are_close(actual, [self.heights[name] + self.rise / 100 for name in self.editable], 0.001)
        }


TASKS = {"failed_script": FailedScript, "user_edit": UserEdit, "file_switch": FileSwitch}
