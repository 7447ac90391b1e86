"""Tasks on parts for 3D printing. One Blender unit is 1 mm."""

import math

import bmesh
import bpy
from geometry import (
    DOWN,
    UP,
    add_box,
    add_object,
    add_prism,
    are_close,
    build_world_bmesh,
    cast_rays,
    compute_bounds,
    count_shells,
    create_mesh,
    is_watertight,
    list_points,
    set_units,
    subtract_objects,
)
from mathutils import Matrix, Vector
from mathutils.bvhtree import BVHTree
from task import Task

SIDEWAYS = (-1, 0, 0), (0, -1, 0), (1, 0, 0), (0, 1, 0)
# A part may be rebuilt in any way, because the checks measure it in world space.
PART_ASPECTS = ["geometry", "transform", "modifiers", "materials"]


class ThinWall(Task):
    """My printer needs walls and floors of at least {minimum} mm. Find every one in the Tray that is thinner, and bring
    it to exactly that thickness by moving the pocket's face. The Tray must stay watertight."""

    editable = {"Tray": PART_ASPECTS}

    def build_scene(self):
        uniform = self.random.uniform
        set_units(0.001, "MILLIMETERS")
        self.minimum = self.random.choice([1.2, 1.3, 1.4, 1.5])
        # A pocket is [left, front, right, back, floor].
        pockets = [
            [x + uniform(2, 3), y + uniform(2, 3), x + 20 - uniform(2, 3), y + 20 - uniform(2, 3), uniform(1.6, 3)]
            for x in range(0, 120, 20)
            for y in range(0, 80, 20)
        ]
        self.random.choice(pockets[:4])[0] = uniform(0.6, 1)
        self.random.choice(pockets[4:])[4] = uniform(0.8, 1)
        tray = add_box("Tray", (0, 0, 0), (120, 80, 15))
        subtract_objects(tray, [add_box("Pocket", (*box[:2], box[4]), (*box[2:4], 20)) for box in pockets])
        self.frame = Matrix.Rotation(uniform(0.2, 1.2), 4, "Z")
        # The unapplied scale makes the thin floor look thick enough in local coordinates.
        tray.data.transform(Matrix.Scale(2, 4, UP))
        tray.matrix_world = self.frame @ Matrix.Scale(0.5, 4, UP)
        self.pockets = pockets

    def run_checks(self):
        bm = build_world_bmesh("Tray", frame=self.frame)
        walls, floors = [], []
        for left, front, right, back, floor in self.pockets:
            x, y = (left + right) / 2, (front + back) / 2
            rays = [((x, y, z), direction) for z in (4, 14) for direction in SIDEWAYS]
            expected = [x - max(left, self.minimum), y - front, right - x, back - y]
            walls.append(are_close(cast_rays(bm, rays), expected * 2, 0.02))
            rays = [((x + offset, y + offset, 10), DOWN) for offset in (-6, 6)]
            floors.append(are_close(cast_rays(bm, rays), [10 - max(floor, self.minimum)] * 2, 0.02))
        return {
            "walls": all(walls),
            "floors": all(floors),
            "outer size": are_close(compute_bounds(bm), [0, 0, 0, 120, 80, 15], 0.02),
            "watertight": is_watertight(bm),
        }


class Repair(Task):
    """My slicer rejects the Float, a hollow shell around a sealed cavity. Make it watertight, with correct normals and
    no debris. Keep its shape and its cavity."""

    editable = {"Float": PART_ASPECTS}

    def build_scene(self):
        set_units(0.001, "MILLIMETERS")
        bm = bmesh.new()
        stretch = Matrix.Diagonal([*(self.random.uniform(0.8, 1.4) for _ in range(3)), 1])
        bmesh.ops.create_icosphere(bm, subdivisions=3, radius=17, matrix=stretch)
        bmesh.ops.reverse_faces(bm, faces=bm.faces)
        bmesh.ops.create_icosphere(bm, subdivisions=4, radius=20, matrix=stretch)
        self.expected_volume = bm.calc_volume(signed=True)
        self.expected_points = list_points(bm)
        faces = bm.faces[:]
        center = self.random.choice(faces[320:]).calc_center_median()
        bmesh.ops.reverse_faces(bm, faces=[face for face in faces if (face.calc_center_median() - center).length < 9])
        seam = [edge for edge in bm.edges if len({face.calc_center_median().z > 5 for face in edge.link_faces}) == 2]
        bmesh.ops.split_edges(bm, edges=seam)
        for start in (0, 400, 900):
            bm.faces.remove(faces[start + self.random.randrange(300)])
        bmesh.ops.create_cube(bm, size=0.3, matrix=Matrix.Translation((self.random.uniform(-5, 5), 2, 1)))
        bm.edges.new([bm.verts.new((0, 0, z)) for z in (0, 1)])
        add_object("Float", create_mesh("Float", bm))

    def run_checks(self):
        bm = build_world_bmesh("Float")
        tree = BVHTree.FromBMesh(bm)
        return {
            "watertight": is_watertight(bm),
            "no debris": count_shells(bm) <= 2,
            "volume": math.isclose(bm.calc_volume(signed=True), self.expected_volume, rel_tol=0.01),
            "shape": all(tree.find_nearest(point)[3] < 0.1 for point in self.expected_points),
        }


class Drill(Task):
    """Drill a flat-bottomed hole {diameter} mm wide and {depth} mm deep into the LeftBlock at each Mark empty,
    perpendicular to the surface and accurate to 0.1 mm. The block must stay watertight."""

    editable = {"LeftBlock": PART_ASPECTS}

    def build_scene(self):
        uniform = self.random.uniform
        set_units(0.001, "MILLIMETERS")
        self.diameter = self.random.choice([5, 6, 8])
        self.depth = self.random.randint(8, 14)
        right_block = add_box("RightBlock", (0, 0, 0), (60, 60, 20), location=(120, 0, 0))
        self.frame = Matrix.Rotation(uniform(0.2, 0.7), 4, "X") @ Matrix.Rotation(uniform(0.2, 0.7), 4, "Z")
        add_object("LeftBlock", right_block.data, matrix_world=self.frame @ Matrix.Diagonal((-1.5, 1, 2, 1)))
        self.holes = [(Vector((-x - uniform(0, 9), uniform(10, 50), 40)), DOWN) for x in (15, 40, 65)]
        self.holes.append((Vector((-uniform(20, 70), 0, uniform(8, 16))), Vector((0, 1, 0))))
        for index, (point, _) in enumerate(self.holes):
            add_object(f"Mark{index}", location=self.frame @ point, empty_display_size=5)

    def run_checks(self):
        bm = build_world_bmesh("LeftBlock", frame=self.frame)
        radial_rays = [
            (point + axis * self.depth * fraction, Matrix.Rotation(angle, 3, axis) @ Vector((1, 0, 0)))
            for point, axis in self.holes
            for fraction in (0.1, 0.9)
            for angle in range(6)
        ]
        axial_rays = [(point - axis, axis) for point, axis in self.holes]
        return {
            "depth": are_close(cast_rays(bm, axial_rays), [self.depth + 1] * 4, 0.1),
            "diameter": are_close(cast_rays(bm, radial_rays), [self.diameter / 2] * len(radial_rays), 0.1),
            "outer size": are_close(compute_bounds(bm), [-90, 0, 0, 0, 60, 40], 0.1),
            "watertight": is_watertight(bm),
        }


class Lid(Task):
    """Model a lid for the Case and seat it: one watertight solid named Lid. Its plate is {thickness} mm thick, lies on
    the rim, and is flush with the outer walls. Its solid plug reaches {depth} mm into the opening, and clears every
    inner wall by {clearance} mm."""

    editable = {"Lid": ["added"]}

    def build_scene(self):
        uniform = self.random.uniform
        set_units(0.001, "MILLIMETERS")
        self.thickness = self.random.choice([2, 2.5, 3])
        self.depth = self.random.randint(3, 6)
        self.clearance = self.random.choice([0.2, 0.25, 0.3, 0.4])
        width, length, x, y = uniform(70, 90), uniform(55, 70), uniform(30, 40), uniform(25, 35)
        self.outer = [(0, 0), (width, 0), (width, y), (x, y), (x - 8, length), (0, length)]
        self.inner = [(3, 2), (width - 2, 2), (width - 2, y - 3), (x - 2, y - 3), (x - 10, length - 2), (3, length - 2)]
        case = add_prism("Case", self.outer, 0, 25)
        subtract_objects(case, [add_prism("Opening", self.inner, 2, 30)])
        self.frame = Matrix.Translation((uniform(10, 40), 20, 0)) @ Matrix.Rotation(uniform(0.2, 1.2), 4, "Z")
        case.matrix_world = self.frame

    def list_inward_rays(self, outline, z, setback):
        """Return rays that start `setback` outside each side of the counterclockwise `outline`."""
        rays = []
        for start, end in zip(outline, outline[1:] + outline[:1]):
            start, end = Vector((*start, z)), Vector((*end, z))
            normal = UP.cross(end - start).normalized()
            rays += [(start.lerp(end, fraction) - setback * normal, normal) for fraction in (0.15, 0.85)]
        return rays

    def run_checks(self):
        if "Lid" not in bpy.data.objects:
            return {"Lid exists": False}
        bm = build_world_bmesh("Lid", frame=self.frame)
        plug_rays = self.list_inward_rays(self.inner, 25 - self.depth / 2, 0)
        plate_rays = self.list_inward_rays(self.outer, 25 + self.thickness / 2, 1)
        vertical_rays = [((15, 15, 0), UP), ((1, 15, 0), UP), ((15, 15, 50), DOWN)]
        return {
            "clearance": are_close(cast_rays(bm, plug_rays), [self.clearance] * 12, 0.02),
            "flush": are_close(cast_rays(bm, plate_rays), [1] * 12, 0.02),
            "heights": are_close(cast_rays(bm, vertical_rays), [25 - self.depth, 25, 25 - self.thickness], 0.02),
            "one watertight solid": is_watertight(bm) and count_shells(bm) == 1,
        }


TASKS = {"thin_wall": ThinWall, "repair": Repair, "drill": Drill, "lid": Lid}
