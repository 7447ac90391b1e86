"""Fit a humanoid armature to a mesh, and skin the mesh to it with normalized weights.

Run it with blender_exec's `path` and these `args`:
    name      the mesh object: a figure that stands along +Z and faces -Y, in a T pose or an A pose
    joints    world positions that replace the estimated ones, such as {"elbow": [0.45, 0, 1.4]} (optional). Limbs are
              given on the left (+X) side, and mirrored

The result has the positions of all joints. blender_check with `purpose: "character"` verifies the weights.
"""

import bpy
import numpy as np

# Each bone's head joint, tail joint and parent.
TRUNK_BONES = {
    "hips": ("pelvis", "waist", None),
    "spine": ("waist", "chest", "hips"),
    "chest": ("chest", "neck", "spine"),
    "neck": ("neck", "chin", "chest"),
    "head": ("chin", "crown", "neck"),
}
LIMB_BONES = {
    "upper_arm": ("shoulder", "elbow", "chest"),
    "forearm": ("elbow", "wrist", "upper_arm"),
    "hand": ("wrist", "fingertip", "forearm"),
    "thigh": ("hip", "knee", "hips"),
    "shin": ("knee", "ankle", "thigh"),
    "foot": ("ankle", "toe", "shin"),
}
# Fractions of an adult's height.
TRUNK_HEIGHTS = {"pelvis": 0.52, "waist": 0.6, "chest": 0.7, "neck": 0.83, "chin": 0.87, "crown": 1}
LEG_HEIGHTS = {"knee": 0.28, "ankle": 0.05}


def estimate_joints(points):
    low, high = points.min(0), points.max(0)
    height = high[2] - low[2]
    center_x = (low[0] + high[0]) / 2
    left_points = points[points[:, 0] >= center_x]

    def find_center(candidates, distances):
        """Return the center of the bounds of the `candidates` with the smallest `distances`."""
        nearest = candidates[distances < distances.min() + 0.03 * height]
        return (nearest.min(0) + nearest.max(0)) / 2

    def find_section_center(candidates, fraction):
        z = low[2] + fraction * height
        return np.append(find_center(candidates, abs(candidates[:, 2] - z))[:2], z)

    trunk_points = points[abs(points[:, 0] - center_x) < 0.1 * height]
    joints = {name: find_section_center(trunk_points, fraction) for name, fraction in TRUNK_HEIGHTS.items()}
    for position in joints.values():
        position[0] = center_x
    joints |= {name: find_section_center(left_points, fraction) for name, fraction in LEG_HEIGHTS.items()}
    joints["hip"] = np.array([joints["knee"][0], *joints["pelvis"][1:]])
    sole_points = left_points[left_points[:, 2] < joints["ankle"][2]]
    joints["toe"] = np.array([joints["ankle"][0], sole_points[:, 1].min(), low[2] + 0.02 * height])
    joints["shoulder"] = joints["neck"] + np.array([0.1, 0, -0.03]) * height
    joints["fingertip"] = find_center(left_points, -left_points[:, 0])
    for name, fraction in (("elbow", 0.42), ("wrist", 0.78)):
        joints[name] = joints["shoulder"] + fraction * (joints["fingertip"] - joints["shoulder"])
    return joints


def create_armature(name, joints):
    rig = bpy.data.objects.new(name, bpy.data.armatures.new(name))
    bpy.context.scene.collection.objects.link(rig)
    for obj in bpy.context.view_layer.objects:
        obj.select_set(obj == rig)
    bpy.context.view_layer.objects.active = rig
    bpy.ops.object.mode_set(mode="EDIT")
    bones = rig.data.edit_bones
    mirrored = {joint: (2 * joints["pelvis"][0] - x, y, z) for joint, (x, y, z) in joints.items()}
    for table, suffix, positions in (
        (TRUNK_BONES, "", joints),
        (LIMB_BONES, ".L", joints),
        (LIMB_BONES, ".R", mirrored),
    ):
        for bone_name, (head, tail, parent) in table.items():
            bone = bones.new(bone_name + suffix)
            bone.head, bone.tail = positions[head], positions[tail]
            bone.parent = parent and bones[parent + suffix if parent in table else parent]
    bpy.ops.object.mode_set(mode="OBJECT")
    return rig


def normalize_weights(obj, rig, points):
    """Normalize the weights. A vertex that bone heat leaves without one, as on a loose part, gets the nearest bone."""
    bones = rig.data.bones
    groups = [obj.vertex_groups[bone.name] for bone in bones]
    bone_groups = {group.index for group in groups}
    heads = np.array([bone.head_local for bone in bones])
    axes = np.array([bone.tail_local for bone in bones]) - heads
    offsets = (points[:, 0] - heads[0, 0]) / np.ptp(points[:, 2])
    for group in groups:  # bone heat spreads from one thigh to the other
        side = {".L": 1, ".R": -1}.get(group.name[-2:], 0)
        group.remove(np.flatnonzero(side * offsets < -0.02).tolist())
    for vertex, point in zip(obj.data.vertices, points):
        entries = [entry for entry in vertex.groups if entry.group in bone_groups]
        if total := sum(entry.weight for entry in entries):
            for entry in entries:
                entry.weight /= total
        else:
            fractions = (((point - heads) * axes).sum(1) / (axes**2).sum(1)).clip(0, 1)
            distances = np.linalg.norm(heads + fractions[:, None] * axes - point, axis=1)
            groups[distances.argmin()].add([vertex.index], 1, "REPLACE")


def main(name, joints=None):
    obj = bpy.data.objects[name]
    if obj.type != "MESH" or obj.find_armature():
        raise ValueError(f"`name` must be a mesh without an armature, got {name!r}")
    matrix = obj.matrix_world.copy()
    points = np.array([matrix @ vertex.co for vertex in obj.data.vertices], float)
    positions = estimate_joints(points)
    if not set(joints or ()) <= set(positions):
        raise ValueError(f"The keys of `joints` must be among {list(positions)}, got {list(joints)}")
    positions |= joints or {}
    rig = create_armature(f"{name} Rig", positions)
    obj.parent = None
    obj.matrix_world = matrix
    obj.select_set(True)
    bpy.ops.object.parent_set(type="ARMATURE_AUTO")
    normalize_weights(obj, rig, points)
    return {joint: np.round(position, 3).tolist() for joint, position in positions.items()}


result = main(**args)
