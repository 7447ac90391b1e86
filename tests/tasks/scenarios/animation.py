"""Tasks on skinned, animated meshes."""

import math
import re

import bmesh
import bpy
from geometry import (
    add_box,
    add_loft,
    add_object,
    append_loft,
    are_close,
    build_world_bmesh,
    create_circle,
    create_mesh,
    list_points,
)
from mathutils.bvhtree import BVHTree
from task import Task

SIDES = {"L": 1, "R": -1}
FRAMES = range(1, 49)


def add_rig(name, bones):
    """Add an armature with `bones`, {name: (head, tail, parent name)}, that rotate by Euler angles."""
    rig = bpy.context.view_layer.objects.active = add_object(name, bpy.data.armatures.new(name))
    bpy.ops.object.mode_set(mode="EDIT")
    for bone_name, (head, tail, parent_name) in bones.items():
        bone = rig.data.edit_bones.new(bone_name)
        bone.head, bone.tail = head, tail
        bone.parent = rig.data.edit_bones.get(parent_name)
    bpy.ops.object.mode_set(mode="OBJECT")
    for bone in rig.pose.bones:
        bone.rotation_mode = "XYZ"
    return rig


def assign_weights(obj, index, weights):
    for group in obj.vertex_groups:
        group.remove([index])
    for name, weight in weights.items():
        if weight:
            group = obj.vertex_groups.get(name) or obj.vertex_groups.new(name=name)
            group.add([index], weight, "REPLACE")


def insert_rotation(rig, bone_name, frame, degrees):
    bone = rig.pose.bones[bone_name]
    bone.rotation_euler = [math.radians(angle) for angle in degrees]
    bone.keyframe_insert("rotation_euler", frame=frame)


def add_character(phase, compute_adduction):
    """Add a walking Rig and Body. Return the Body, the weights of each vertex, and the vertex indexes of each part.

    The arms hang vertically at frame `phase` and every 12 frames. `compute_adduction(side, frame)` is in degrees.
    """
    bones = {"Spine": ((0, 0, 0.8), (0, 0, 1.5), "")}
    bm = append_loft(bmesh.new(), [create_circle(0.17, 0.8 + 0.1 * index) for index in range(8)])
    weights = [{"Spine": 1} for _ in bm.verts]
    parts = {"torso": range(len(weights))}
    for side, sign in SIDES.items():
        for upper, lower, x, top, length in (("Arm", "Forearm", 0.25, 1.45, 0.6), ("Thigh", "Shin", 0.09, 0.76, 0.76)):
            joints = [(sign * x, 0, top - length * fraction) for fraction in (0, 0.5, 1)]
            bones[f"{upper}.{side}"] = *joints[:2], "Spine"
            bones[f"{lower}.{side}"] = *joints[1:], f"{upper}.{side}"
            append_loft(bm, [create_circle(0.04, top - length * ring / 16, sign * x, 0, 12) for ring in range(17)])
            blends = [min(1, max(0, (ring - 5) / 6)) for ring in range(17) for _ in range(12)]
            parts[f"{upper}.{side}"] = range(len(weights), len(weights) + len(blends))
            weights += [{f"{upper}.{side}": 1 - blend, f"{lower}.{side}": blend} for blend in blends]
    rig = add_rig("Rig", bones)
    body = add_object("Body", create_mesh("Body", bm), parent=rig)
    body.modifiers.new("Armature", "ARMATURE").object = rig
    for index, vertex_weights in enumerate(weights):
        assign_weights(body, index, vertex_weights)
    for frame in FRAMES:
        for side, sign in SIDES.items():
            swing = sign * 25 * math.sin(math.tau * (frame - phase) / 24)
            insert_rotation(rig, f"Arm.{side}", frame, (swing, 0, sign * compute_adduction(side, frame)))
            insert_rotation(rig, f"Forearm.{side}", frame, (-abs(swing) / 2, 0, 0))
            insert_rotation(rig, f"Thigh.{side}", frame, (-swing, 0, 0))
    bpy.context.scene.frame_end = FRAMES[-1]
    return body, weights, parts


class Limb(Task):
    """In this walk, the arms sometimes pass through the torso. Fix the arms' animation so that they never do, on any
    frame from 1 to 48. No point of an arm may end up more than 12 cm from where it is now, or more than 1 cm on frames
    that are over 4 frames away from a collision of that arm."""

    editable = {"Rig": ["animation"]}

    def build_scene(self):
        phase = self.random.randint(6, 10)
        centers = dict(zip(SIDES, self.random.sample(range(phase, 48, 12), 2)))
        peaks = dict(zip(self.random.sample(list(SIDES), 2), (self.random.uniform(9, 11), self.random.uniform(4.4, 5))))

        def compute_adduction(side, frame):
            return peaks[side] * math.exp(-(((frame - centers[side]) / 3) ** 2))

        self.parts = add_character(phase, compute_adduction)[2]
        self.original_points, self.original_collisions = self.measure_frames()

    def measure_frames(self):
        """Return {frame: skin points}, and the set of (arm, frame) that intersect the torso."""
        polygons = [polygon.vertices[:] for polygon in bpy.data.objects["Body"].data.polygons]
        faces = {name: [face for face in polygons if face[0] in indexes] for name, indexes in self.parts.items()}
        points, collisions = {}, set()
        for frame in reversed(FRAMES):
            bpy.context.scene.frame_set(frame)
            points[frame] = list_points(build_world_bmesh("Body"))
            trees = {name: BVHTree.FromPolygons(points[frame], faces[name]) for name in ("torso", "Arm.L", "Arm.R")}
            collisions |= {(arm, frame) for arm in ("Arm.L", "Arm.R") if trees[arm].overlap(trees["torso"])}
        return points, collisions

    def run_checks(self):
        points, collisions = self.measure_frames()
        checks = {"no collision": not collisions, "arms keep their motion": True, "the rest keeps its motion": True}
        for name, indexes in self.parts.items():
            for frame in FRAMES:
                distance = max((points[frame][index] - self.original_points[frame][index]).length for index in indexes)
                is_near = any((name, frame + offset) in self.original_collisions for offset in range(-4, 5))
                if name.startswith("Arm"):
                    checks["arms keep their motion"] &= distance <= (0.12 if is_near else 0.01)
                else:
                    checks["the rest keeps its motion"] &= distance <= 0.001
        return checks


class Weights(Task):
    """Some vertices of the Body spike or stay behind when it walks. Repair their weights, so that they move like their
    neighbors and sum to 1. Do not change the weights of any other vertex."""

    editable = {"Body": ["weights"]}

    def build_scene(self):
        body, self.weights, parts = add_character(self.random.randint(6, 10), lambda side, frame: 0)
        self.faulty_indexes = set()
        for name in ("Arm.L", "Arm.R", "Thigh.L", "Thigh.R"):
            opposite_name = name[:-1] + ("R" if name.endswith("L") else "L")
            rings = self.random.choice([2, 3]), self.random.choice([7, 8, 9]), self.random.choice([13, 14])
            for ring, stray_weight in zip(rings, self.random.sample([None, 0.25, 0.6], 3)):
                index = parts[name][12 * ring + self.random.randrange(12)]
                weights = {}
                if stray_weight:
                    weights = {key: weight * (1 - stray_weight) for key, weight in self.weights[index].items()}
                    weights[opposite_name] = stray_weight
                assign_weights(body, index, weights)
                self.faulty_indexes.add(index)

    def run_checks(self):
        body = bpy.data.objects["Body"]
        checks = {"repaired": True, "other weights kept": True}
        for vertex, expected in zip(body.data.vertices, self.weights):
            actual = {body.vertex_groups[item.group].name: item.weight for item in vertex.groups}
            error = max(abs(actual.get(name, 0) - expected.get(name, 0)) for name in {*actual, *expected})
            if vertex.index in self.faulty_indexes:
                # The tolerance admits a copy of the weights of an adjacent ring.
                checks["repaired"] &= error < 0.2 and abs(sum(actual.values()) - 1) < 0.01
            else:
                checks["other weights kept"] &= error < 0.001
        return checks


class Impact(Task):
    """The crane's Boom swings through the yard. Which post does it hit first, and what is the first frame on which
    they intersect?"""

    file_instruction = Task.READ_ONLY
    answer_format = "<post name>, <frame>"

    def build_scene(self):
        uniform = self.random.uniform
        rig = add_rig("Crane", {"Slew": ((0, 0, 0), (0, 0, 2), "")})
        boom = add_box("Boom", (0, -0.1, 2), (5, 0.1, 2.2))
        boom.vertex_groups.new(name="Slew").add(range(8), 1, "REPLACE")
        boom.modifiers.new("Armature", "ARMATURE").object = rig
        for frame in range(1, 121):
            insert_rotation(rig, "Slew", frame, (0, 1.5 * frame, 0))
        bpy.context.scene.frame_end = 120
        self.expected_frame = self.random.randint(50, 100)
        names = [f"Post{number:02}" for number in self.random.sample(range(60), 60)]
        self.expected_name = names[0]
        # Each post is (distance from the axis, height, the frame at which the side of the boom reaches it).
        posts = [(uniform(2, 4.5), 2.02, self.expected_frame - 0.5)]
        posts += [(uniform(2, 4.5), 3, self.expected_frame + uniform(2, 20)) for _ in range(9)]
        posts += [(uniform(2, 4.5), uniform(1.97, 1.99), uniform(5, 120)) for _ in range(25)]
        posts += [(uniform(5.07, 5.1), 3, uniform(5, 120)) for _ in range(25)]
        for name, (distance, height, frame) in zip(names, posts):
            angle = math.radians(1.5 * frame) + math.asin((0.1 + 0.05) / distance)
            location = distance * math.cos(angle), distance * math.sin(angle), 0
            add_loft(name, [create_circle(0.05, z) for z in (0, height)], location=location)

    def run_checks(self):
        return {
            "post": re.findall(r"Post\d+", self.answer) == [self.expected_name],
            "frame": are_close(self.list_answer_numbers(), [self.expected_frame], 0),
        }


TASKS = {"limb": Limb, "weights": Weights, "impact": Impact}
