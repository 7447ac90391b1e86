"""Solutions of scenarios/exchange.py."""

import bmesh
import bpy
from mathutils import Matrix, Vector

from .common import find_objects, link_object, read_bmesh, read_bounds, read_points, save_file, select_only


def solve_export_stl(numbers, is_correct):
    """The mistake: one Blender unit is taken to be 1 m."""
    bracket = bpy.data.objects["Bracket"]
    select_only([bracket])
    scale = 1000 * (bpy.context.scene.unit_settings.scale_length if is_correct else 1)
    bracket.modifiers[0].show_viewport = True
    bpy.ops.wm.stl_export(filepath=bpy.path.abspath("//bracket.stl"), export_selected_objects=True, global_scale=scale)
    bracket.modifiers[0].show_viewport = False


def solve_export_glb(numbers, is_correct):
    """The mistake: the exporter is trusted to apply the scene's unit scale."""
    parts = list(bpy.data.collections["Cabinet"].objects)
    root = link_object("Root")
    root.scale *= bpy.context.scene.unit_settings.scale_length if is_correct else 1
    for obj in parts:
        obj.parent = root
    bpy.data.objects["Back"].hide_set(False)
    select_only([root, *parts])
    bpy.ops.export_scene.gltf(filepath=bpy.path.abspath("//cabinet.glb"), use_selection=True, export_apply=True)
    bpy.data.objects["Back"].hide_set(True)
    for obj in parts:
        obj.parent = None
    bpy.data.objects.remove(root)


def solve_messy_import(numbers, is_correct):
    """The mistake: the chair faces +Y, with the right bounding box."""
    bpy.ops.wm.obj_import(filepath=bpy.path.abspath("//chair.obj"))
    bpy.data.objects.remove(max(find_objects("mesh_"), key=lambda obj: obj.dimensions.length))
    select_only(find_objects("mesh_"))
    bpy.ops.object.join()
    chair = bpy.context.view_layer.objects.active
    chair.name = "Chair"
    chair.matrix_world = Matrix()
    bm = read_bmesh(chair)
    bmesh.ops.remove_doubles(bm, verts=bm.verts, dist=0.001)
    points = [vertex.co.copy() for vertex in bm.verts]
    low, high = read_bounds(points)
    center = (low + high) / 2
    axis = max(range(3), key=lambda index: high[index] - low[index])
    ends = [[point for point in points if abs(point[axis] - corner[axis]) < 0.01] for corner in (low, high)]
    backrest_top = min(ends, key=len)  # the other end has the corners of four legs
    offset = sum(backrest_top, Vector()) / len(backrest_top) - center
    up = offset.project(Matrix.Identity(3)[axis]).normalized()
    back = (offset - offset.project(up)).normalized() * (1 if is_correct else -1)
    stage_low, stage_high = read_bounds(read_points(bpy.data.objects["Stage"]))
    target = Vector((*(stage_low + stage_high).xy / 2, stage_high.z + numbers[0] / 2))
    transform = Matrix((back.cross(up), back, up)) * (numbers[0] / (high - low)[axis])
    for vertex in bm.verts:
        vertex.co = transform @ (vertex.co - center) + target
    bm.to_mesh(chair.data)
    save_file()


def solve_cleanup(numbers, is_correct):
    """The mistake: objects with equal bounds are taken to be duplicates."""
    shapes, materials = {}, {}
    for obj, points in [(obj, read_points(obj)) for obj in find_objects("Mesh")]:
        shape = frozenset(point.to_tuple(3) for point in (points if is_correct else read_bounds(points)))
        inputs = obj.active_material.node_tree.nodes["Principled BSDF"].inputs
        setting = inputs["Base Color"].default_value[:], inputs["Roughness"].default_value
        obj.data.materials[0] = materials.setdefault(setting, obj.active_material)
        if shapes.setdefault(shape, obj) != obj:
            bpy.data.objects.remove(obj)
    save_file()
