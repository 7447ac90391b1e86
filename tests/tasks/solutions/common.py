"""The prelude of every solution. Solutions use plain bpy, so they run on any server.

`solve_<task>(numbers, is_correct)` receives only the numbers in the prompt, and finds the rest in the scene. It makes a
plausible mistake unless `is_correct`, and returns the answer if the task is a question.
"""

import bmesh
import bpy
from mathutils import Vector
from mathutils.bvhtree import BVHTree


def find_objects(prefix):
    return [obj for obj in bpy.context.scene.objects if obj.name.startswith(prefix)]


def read_points(obj):
    evaluated = obj.evaluated_get(bpy.context.evaluated_depsgraph_get())
    return [evaluated.matrix_world @ vertex.co for vertex in evaluated.data.vertices]


def read_bounds(points):
    columns = list(zip(*points))
    return Vector(map(min, columns)), Vector(map(max, columns))


def build_tree(obj):
    return BVHTree.FromPolygons(read_points(obj), [polygon.vertices for polygon in obj.data.polygons])


def read_bmesh(obj):
    bm = bmesh.new()
    bm.from_mesh(obj.data)
    return bm


def link_object(name, data=None):
    obj = bpy.data.objects.new(name, data)
    bpy.context.scene.collection.objects.link(obj)
    return obj


def link_bmesh(name, bm):
    bmesh.ops.recalc_face_normals(bm, faces=bm.faces)
    obj = link_object(name, bpy.data.meshes.new(name))
    bm.to_mesh(obj.data)
    return obj


def select_only(objects):
    for obj in bpy.context.scene.objects:
        obj.select_set(obj in objects)
    bpy.context.view_layer.objects.active = objects[0]


def save_file():
    bpy.ops.wm.save_mainfile()
