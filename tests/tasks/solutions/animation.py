"""Solutions of scenarios/animation.py."""

import bpy
from mathutils.bvhtree import BVHTree

from .common import build_tree, find_objects, read_bounds, read_points, save_file


def solve_limb(numbers, is_correct):
    """The mistake: only every fourth frame is tested."""
    body, rig = bpy.data.objects["Body"], bpy.data.objects["Rig"]

    def build_part_tree(*group_names):
        groups = {body.vertex_groups[name].index for name in group_names}
        indexes = {vertex.index for vertex in body.data.vertices if vertex.groups[0].group in groups}
        faces = [polygon.vertices for polygon in body.data.polygons if polygon.vertices[0] in indexes]
        return BVHTree.FromPolygons(read_points(body), faces)

    torso_tree = build_part_tree("Spine")
    for frame in range(1, 49, 1 if is_correct else 4):
        bpy.context.scene.frame_set(frame)
        for side, sign in (("L", 1), ("R", -1)):
            bone = rig.pose.bones[f"Arm.{side}"]
            while build_part_tree(f"Arm.{side}", f"Forearm.{side}").overlap(torso_tree):
                bone.rotation_euler.z -= sign * 0.02
                bone.keyframe_insert("rotation_euler", frame=frame)
    save_file()


def solve_weights(numbers, is_correct):
    """The mistake: vertices without any weight are overlooked."""
    body = bpy.data.objects["Body"]

    def is_faulty(vertex):
        opposite_suffix = ".R" if vertex.co.x > 0 else ".L"
        names = [body.vertex_groups[item.group].name for item in vertex.groups]
        return any(name.endswith(opposite_suffix) for name in names) or (is_correct and not names)

    for vertex in filter(is_faulty, body.data.vertices):
        ring = [other for other in body.data.vertices if abs(other.co.z - vertex.co.z) < 1e-4 and other != vertex]
        neighbor = min(ring, key=lambda other: (other.co - vertex.co).length)
        weights = [(item.group, item.weight) for item in neighbor.groups]
        for group in body.vertex_groups:
            group.remove([vertex.index])
        for group_index, weight in weights:
            body.vertex_groups[group_index].add([vertex.index], weight, "REPLACE")
    save_file()


def solve_impact(numbers, is_correct):
    """The mistake: bounding boxes stand in for the surfaces."""
    boom = bpy.data.objects["Boom"]
    posts = [(post.name, build_tree(post), *read_bounds(read_points(post))) for post in find_objects("Post")]
    for frame in range(1, 121):
        bpy.context.scene.frame_set(frame)
        boom_tree = build_tree(boom)
        boom_low, boom_high = read_bounds(read_points(boom))
        for name, tree, low, high in posts:
            do_boxes_overlap = min(*(boom_high - low), *(high - boom_low)) > 0
            if do_boxes_overlap and (not is_correct or tree.overlap(boom_tree)):
                return f"{name}, {frame}"
