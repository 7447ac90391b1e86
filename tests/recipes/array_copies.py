"""Repeat an object and its children in a row or a circle. The copies share their data with the original.

Run it with blender_exec's `path` and these `args`, in world space:
    name      the object
    count     the number of items, including the original
    offset    the translation from one item to the next
    angle     the rotation in degrees from one item to the next, about `axis` through `center`. Without `offset`, the
              default fills a circle. With both, the items form a helix, such as spiral stairs
"""

import math

import bpy
from mathutils import Matrix, Vector


def copy_hierarchy(root):
    copies = {obj: obj.copy() for obj in [root, *root.children_recursive]}
    for obj, copy in copies.items():
        for collection in obj.users_collection:
            collection.objects.link(copy)
        if obj != root:
            # Assigning a parent resets the parent type and the inverse matrix.
            copy.parent, copy.parent_type = copies[obj.parent], obj.parent_type
            copy.matrix_parent_inverse = obj.matrix_parent_inverse
    return copies[root]


def main(name, count, offset=None, angle=None, center=(0, 0, 0), axis=(0, 0, 1)):
    if count < 2:
        raise ValueError(f"`count` must be at least 2, got {count}")
    if angle is None:
        angle = 0 if offset else 360 / count
    original = bpy.data.objects[name]
    original_matrix = original.matrix_world.copy()
    for index in range(1, count):
        rotation = Matrix.Rotation(math.radians(angle * index), 4, Vector(axis))
        translation = Matrix.Translation(Vector(center) + Vector(offset or (0, 0, 0)) * index)
        copy = copy_hierarchy(original)
        copy.matrix_world = translation @ rotation @ Matrix.Translation(-Vector(center)) @ original_matrix


main(**args)
