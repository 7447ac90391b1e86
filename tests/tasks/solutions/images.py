"""Solutions of scenarios/images.py."""

import bmesh
import bpy
import numpy as np
from mathutils import Matrix

from .common import link_bmesh, save_file


def solve_darkroom(numbers, is_correct):
    """The mistake: more power for a light that is inside the plinth."""
    light = bpy.data.objects["Light"]
    if is_correct:
        light.location.z = 1.5
    else:
        light.data.energy *= 100
    save_file()


def solve_profile(numbers, is_correct):
    """The mistake: the outline is mirrored, as seen from behind."""
    image = bpy.data.images.load(bpy.path.abspath("//reference.png"))
    mask = np.array(image.pixels).reshape(*image.size, 4)[:, :, 0] < 0.5
    rows = mask[mask.any(axis=1)][:, mask.any(axis=0)]
    pixel_size = numbers[0] / len(rows)
    bm = bmesh.new()
    for index, row in enumerate(rows):
        columns = np.flatnonzero(row if is_correct else row[::-1])
        center = (columns.mean() + 0.5 - len(row) / 2) * pixel_size, 0, (index + 0.5) * pixel_size
        size = len(columns) * pixel_size, numbers[1], pixel_size
        bmesh.ops.create_cube(bm, size=1, matrix=Matrix.LocRotScale(center, None, size))
    link_bmesh("Block", bm)
    save_file()
