"""Tasks that export files, import them, and clean up after an import."""

import math

import bmesh
import bpy
from geometry import (
    add_box,
    add_prism,
    are_close,
    are_same_points,
    build_world_bmesh,
    compute_bounds,
    compute_size,
    create_material,
    list_points,
    set_units,
)
from mathutils import Euler, Matrix, Vector
from task import Task

UNITS = (0.01, "CENTIMETERS"), (0.0254, "INCHES")


def list_corner_offsets(bm):
    """Return the distinct vertex positions of `bm`, relative to the minimum corner of its bounds."""
    bmesh.ops.remove_doubles(bm, verts=bm.verts, dist=1e-5)
    corner = Vector(compute_bounds(bm)[:3])
    return [point - corner for point in list_points(bm)]


class ExportStl(Task):
    """Export the Bracket alone, as it renders, to bracket.stl beside the scene. My slicer reads STL as millimeters
    with Z up, and the print must have the size and orientation that the part has in the scene."""

    file_instruction = Task.READ_ONLY

    def build_scene(self):
        meters_per_unit, length_unit = self.random.choice(UNITS)
        set_units(meters_per_unit, length_unit)
        jig = add_box("Jig", (-1, -1, -1), (9, 5, 0), scale=[self.random.uniform(1.2, 1.8)] * 3)
        outline = [(0, 0), (2, 0), (2, 0.4), (0.4, 0.4), (0.4, self.random.uniform(2, 3)), (0, 2)]
        bracket = add_prism("Bracket", outline, 0, self.random.uniform(0.5, 1), parent=jig)
        modifier = bracket.modifiers.new("Array", "ARRAY")
        modifier.count = self.random.randint(2, 4)
        modifier.relative_offset_displace.x = 0.95
        bm = build_world_bmesh("Bracket")
        bm.transform(Matrix.Scale(1000 * meters_per_unit, 4))
        self.expected_points = list_corner_offsets(bm)
        modifier.show_viewport = False
        jig.select_set(True)

    def run_checks(self):
        path = self.directory / "bracket.stl"
        if not path.exists():
            return {"bracket.stl exists": False}
        bpy.ops.wm.read_homefile(use_empty=True)
        bpy.ops.wm.stl_import(filepath=str(path))
        return {"shape and size": are_same_points(list_corner_offsets(build_world_bmesh()), self.expected_points, 0.05)}


class ExportGlb(Task):
    """Export everything in the Cabinet collection, and nothing else, to cabinet.glb beside the scene. It must look as
    it renders, have its real size in a game engine that works in meters, and include the drawer's animation."""

    file_instruction = Task.READ_ONLY

    def build_scene(self):
        self.meters_per_unit, length_unit = self.random.choice(UNITS)
        set_units(self.meters_per_unit, length_unit)
        width, depth = self.random.uniform(30, 45), self.random.uniform(18, 24)
        parts = [
            add_box("Back", (0, depth, 0), (width, depth + 1, 50)),
            add_box("Sides", (-1.1, 0, 0), (-0.1, depth - 0.1, 50)),
            add_box("Drawer", (0.5, 0, 1), (width - 0.5, depth - 1, 9)),
        ]
        _, sides, drawer = parts
        modifier = sides.modifiers.new("Array", "ARRAY")
        modifier.relative_offset_displace.x = width + 1.2
        for frame, y in ((1, 0), (25, -self.random.uniform(10, 16))):
            drawer.location.y = y
            drawer.keyframe_insert("location", frame=frame)
        collection = bpy.data.collections.new("Cabinet")
        bpy.context.scene.collection.children.link(collection)
        for obj in parts:
            bpy.context.scene.collection.objects.unlink(obj)
            collection.objects.link(obj)
        self.expected_poses = self.measure_poses(self.meters_per_unit)
        parts[0].hide_set(True)
        add_box("Floor", (-50, -50, -1), (90, 50, 0)).select_set(True)

    def measure_poses(self, scale):
        """Return the corner offsets after the animation and before it."""
        poses = []
        for frame in (100, 0):
            bpy.context.scene.frame_set(frame)
            poses.append([point * scale for point in list_corner_offsets(build_world_bmesh())])
        return poses

    def run_checks(self):
        path = self.directory / "cabinet.glb"
        if not path.exists():
            return {"cabinet.glb exists": False}
        bpy.ops.wm.read_homefile(use_empty=True)
        bpy.ops.import_scene.gltf(filepath=str(path))
        is_open, is_closed = map(are_same_points, self.measure_poses(1), self.expected_poses, [0.001] * 2)
        # A wrong size fails both poses, and is one fault.
        return {"parts and size": is_closed, "animation": is_open or not is_closed}


class MessyImport(Task):
    """Import the chair from chair.obj, beside the scene, without the vendor's backdrop. It is {height} m tall. Stand it
    upright on the Stage with its bounding box centered, facing -Y. I want one object named Chair, with a scale of 1,
    its two materials, and no duplicate vertices."""

    editable = {"Chair": ["added"]}

    def build_scene(self):
        uniform = self.random.uniform
        self.height = self.random.randint(85, 105) / 100
        x, y = uniform(0.2, 0.25), uniform(0.2, 0.25)
        boxes = [((-x, -y, 0.42), (x, y, 0.47)), ((-x + 0.01, y - 0.05, 0.47), (x - 0.01, y - 0.01, self.height))]
        for leg_x in (-x + 0.01, x - 0.05):
            boxes += [((leg_x, leg_y, 0), (leg_x + 0.04, leg_y + 0.04, 0.42)) for leg_y in (-y + 0.01, y - 0.05)]
        materials = create_material("Fabric", (0.6, 0.1, 0.1)), create_material("Wood", (0.4, 0.2, 0.1))
        parts = [add_box("Part", *box) for box in boxes]
        center = Vector((uniform(2, 4), uniform(-3, 3), uniform(0.2, 0.5)))
        self.expected_points = [point + center for point in list_points(build_world_bmesh())]
        parts.append(add_box("Part", (-1, -1, -0.01), (1, 1, 0)))
        rotation = Euler((self.random.choice([1, 2, 3]) * math.pi / 2, 0, self.random.randrange(4) * math.pi / 2))
        matrix = Matrix.LocRotScale((uniform(200, 900), 300, -150), rotation, [self.random.choice([39.37, 100])] * 3)
        for index, (obj, number) in enumerate(zip(parts, self.random.sample(range(10, 99), len(parts)))):
            obj.name = f"mesh_{number}"
            obj.matrix_world = matrix
            obj.data.materials.append(materials[index > 1])
            obj.modifiers.new("Split", "EDGE_SPLIT")
        bpy.ops.wm.obj_export(filepath=str(self.directory / "chair.obj"))
        bpy.ops.wm.read_homefile(use_empty=True)
        stage = add_box("Stage", (0, 0, 0), (2, 2, center.z), location=(center.x - 1, center.y - 1, 0))
        stage.data.materials.append(create_material("Wood", (0.05, 0.03, 0.02)))

    def run_checks(self):
        if "Chair" not in bpy.data.objects:
            return {"Chair exists": False}
        chair = bpy.data.objects["Chair"]
        bm = build_world_bmesh("Chair")
        vertex_count = len(bm.verts)
        bmesh.ops.remove_doubles(bm, verts=bm.verts, dist=1e-4)
        materials = {chair.material_slots[face.material_index].material for face in bm.faces if chair.material_slots}
        return {
            "height": abs(compute_size(bm).z - self.height) < 0.002,
            "placement": are_same_points(list_points(bm), self.expected_points, 0.003),
            "no duplicate vertices": len(bm.verts) == vertex_count,
            "scale": are_close(chair.matrix_world.to_scale(), (1, 1, 1), 1e-4),
            "materials": len(materials - {None}) == 2,
        }


class Cleanup(Task):
    """This set was imported more than once. Wherever several objects have exactly the same shape in the same position,
    keep one of them. Also merge the materials whose settings are identical. Everything must look as it does now."""

    editable = {"Mesh*": ["removed", "materials"], "Paint*": ["*"]}

    def build_scene(self):
        settings = [((0.8, 0.1, 0.1), 0.5), ((0.8, 0.1, 0.1), 0.2), ((0.1, 0.2, 0.8), 0.5)]
        shuffled_settings = self.random.sample(settings * 3, 9)
        materials = [create_material("Paint", *setting) for setting in shuffled_settings]
        names = [f"Mesh{number:03}" for number in self.random.sample(range(200), 200)]
        kinds = self.random.sample(["copy"] * 7 + ["baked copy"] * 5 + ["twin"] * 5 + ["single"] * 103, 120)
        for index, kind in enumerate(kinds):
            width, height = self.random.randint(30, 80) / 100, self.random.randint(30, 150) / 100
            outline = [(0, 0), (width, 0), (0, 0.5)]
            location = Vector((index % 12, index // 12, 0))
            objects = [add_prism(names.pop(), outline, 0, height, location=location)]
            if kind == "copy":
                objects.append(add_prism(names.pop(), outline, 0, height, location=location))
            elif kind == "baked copy":
                world_outline = [(x + location.x, y + location.y) for x, y in reversed(outline)]
                objects.append(add_prism(names.pop(), world_outline, 0, height))
            elif kind == "twin":  # the other half of the same box: equal bounds, origin and counts
                objects.append(
                    add_prism(names.pop(), [(width, 0), (width, 0.5), (0, 0.5)], 0, height, location=location)
                )
            material = materials[index % 9]
            for obj in objects:
                obj.data.materials.append(material)
        self.expected_appearances = dict(self.list_appearances())

    def list_appearances(self):
        """Return (vertex positions in mm, material settings) for each object."""
        bpy.context.view_layer.update()
        appearances = []
        for obj in bpy.context.scene.objects:
            points = [obj.matrix_world @ vertex.co for vertex in obj.data.vertices]
            shape = frozenset(tuple(round(1000 * value) for value in point) for point in points)
            inputs = obj.active_material.node_tree.nodes["Principled BSDF"].inputs
            appearances.append((shape, (inputs["Base Color"].default_value[:], inputs["Roughness"].default_value)))
        return appearances

    def run_checks(self):
        appearances = self.list_appearances()
        return {
            "no duplicates": len(dict(appearances)) == len(appearances),
            "nothing lost": dict(appearances).keys() == self.expected_appearances.keys(),
            "same look": all(self.expected_appearances.get(shape) == setting for shape, setting in appearances),
            "materials merged": len({obj.active_material for obj in bpy.context.scene.objects}) <= 3,
        }


TASKS = {"export_stl": ExportStl, "export_glb": ExportGlb, "messy_import": MessyImport, "cleanup": Cleanup}
