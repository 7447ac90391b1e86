"""Solutions of scenarios/printing.py."""

import bmesh
import bpy
from mathutils import Matrix, Vector
from mathutils.bvhtree import BVHTree

from .common import build_tree, find_objects, link_bmesh, read_bmesh, save_file


def solve_thin_wall(numbers, is_correct):
    """The mistake: thickness in local coordinates, which ignores the object's scale."""
    tray = bpy.data.objects["Tray"]
    matrix = tray.matrix_world if is_correct else Matrix()
    bm = read_bmesh(tray)
    bm.transform(matrix)
    bm.normal_update()
    tree = BVHTree.FromBMesh(bm)
    for face in (face for face in bm.faces if face.calc_area() < 400):
        distance = tree.ray_cast(face.calc_center_median() - 0.001 * face.normal, -face.normal)[3] + 0.001
        if distance < numbers[0]:
            bmesh.ops.translate(bm, verts=face.verts, vec=(numbers[0] - distance) * face.normal)
    bm.transform(matrix.inverted())
    bm.to_mesh(tray.data)
    save_file()


def solve_repair(numbers, is_correct):
    """The mistake: recalculated normals, which turn the cavity into a second solid."""
    obj = bpy.data.objects["Float"]
    bm = read_bmesh(obj)
    bmesh.ops.remove_doubles(bm, verts=bm.verts, dist=0.001)
    bmesh.ops.delete(bm, geom=[vertex for vertex in bm.verts if vertex.co.length < 10])
    bmesh.ops.holes_fill(bm, edges=bm.edges)
    bmesh.ops.recalc_face_normals(bm, faces=bm.faces)
    if is_correct:
        tree = BVHTree.FromBMesh(bm)
        centers = {face: face.calc_center_median() for face in bm.faces}
        inner_faces = [face for face, center in centers.items() if tree.ray_cast(1.01 * center, center)[0]]
        bmesh.ops.reverse_faces(bm, faces=inner_faces)
    bm.to_mesh(obj.data)
    save_file()


def solve_drill(numbers, is_correct):
    """The mistake: the holes are cut into the mesh that the RightBlock shares."""
    diameter, depth = numbers[:2]
    block = bpy.data.objects["LeftBlock"]
    tree = build_tree(block)
    bm = bmesh.new()
    for mark in find_objects("Mark"):
        rotation = tree.find_nearest(mark.location)[1].to_track_quat()
        matrix = Matrix.LocRotScale(mark.location, rotation, None)
        radii = {"radius1": diameter / 2, "radius2": diameter / 2}
        bmesh.ops.create_cone(bm, cap_ends=True, segments=48, depth=2 * depth, matrix=matrix, **radii)
    cutter = link_bmesh("Cutter", bm)
    block.modifiers.new("Holes", "BOOLEAN").object = cutter
    mesh = bpy.data.meshes.new_from_object(block.evaluated_get(bpy.context.evaluated_depsgraph_get()))
    mesh.materials.clear()
    block.modifiers.clear()
    bpy.data.objects.remove(cutter)
    if is_correct:
        block.data = mesh
    else:
        block.data.user_remap(mesh)
    save_file()


def solve_lid(numbers, is_correct):
    """The mistake: the plug is scaled toward its center, which is no offset of a concave outline."""
    thickness, depth, clearance = numbers[:3]
    case = bpy.data.objects["Case"]
    source = read_bmesh(case)
    floors = [face for face in source.faces if abs(face.normal.z) > 0.9 and face.calc_center_median().z < 10]
    bottom, floor = sorted(floors, key=lambda face: face.calc_center_median().z)
    outer = [vertex.co.xy for vertex in bottom.verts][::-1]
    inner = [vertex.co.xy for vertex in floor.verts]
    start = min(range(len(inner)), key=lambda index: (inner[index] - outer[0]).length)
    inner = inner[start:] + inner[:start]
    plug = []
    for before, point, after in zip(inner[-1:] + inner, inner, inner[1:] + inner[:1]):
        first, second = (point - before).normalized().orthogonal(), (after - point).normalized().orthogonal()
        miter = (first + second) / (1 + first.dot(second))
        plug.append(point + clearance * (miter if is_correct else (floor.calc_center_median().xy - point) / 25))
    rim = max(vertex.co.z for vertex in source.verts)
    bm = bmesh.new()
    sections = (plug, rim - depth), (plug, rim), (outer, rim), (outer, rim + thickness)
    rings = [[bm.verts.new(case.matrix_world @ Vector((*xy, z))) for xy in outline] for outline, z in sections]
    for lower, upper in zip(rings, rings[1:]):
        for index in range(len(lower)):
            bm.faces.new((lower[index - 1], lower[index], upper[index], upper[index - 1]))
    bm.faces.new(rings[0])
    bm.faces.new(rings[-1])
    link_bmesh("Lid", bm)
    save_file()
