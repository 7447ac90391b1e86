"""Functions that build and measure the task scenes. They use only Blender's API, and share no code with the server."""

import math

import bmesh
import bpy
from mathutils import Matrix, Vector
from mathutils.bvhtree import BVHTree
from mathutils.kdtree import KDTree

UP = Vector((0, 0, 1))
DOWN = -UP


def add_object(name, data=None, **properties):
    obj = bpy.data.objects.new(name, data)
    bpy.context.scene.collection.objects.link(obj)
    for key, value in properties.items():
        setattr(obj, key, value)
    return obj


def create_mesh(name, bm):
    mesh = bpy.data.meshes.new(name)
    bm.to_mesh(mesh)
    return mesh


def append_loft(bm, rings, is_periodic=False):
    """Add a solid through `rings` of points to `bm`. It has end caps unless the last ring joins the first."""
    loops = [[bm.verts.new(point) for point in ring] for ring in rings]
    faces = [] if is_periodic else [bm.faces.new(loops[0]), bm.faces.new(loops[-1])]
    for lower, upper in zip(loops, loops[1:] + loops[:is_periodic]):
        faces += [bm.faces.new((lower[i - 1], lower[i], upper[i], upper[i - 1])) for i in range(len(lower))]
    bmesh.ops.recalc_face_normals(bm, faces=faces)
    return bm


def create_circle(radius, z, x=0, y=0, segments=24):
    angles = [math.tau * index / segments for index in range(segments)]
    return [(x + radius * math.cos(angle), y + radius * math.sin(angle), z) for angle in angles]


def add_loft(name, rings, **properties):
    return add_object(name, create_mesh(name, append_loft(bmesh.new(), rings)), **properties)


def add_prism(name, outline, bottom, top, **properties):
    return add_loft(name, [[(x, y, z) for x, y in outline] for z in (bottom, top)], **properties)


def add_box(name, min_corner, max_corner, **properties):
    (left, front, bottom), (right, back, top) = min_corner, max_corner
    return add_prism(name, [(left, front), (right, front), (right, back), (left, back)], bottom, top, **properties)


def add_camera(location, target):
    rotation = (Vector(target) - Vector(location)).to_track_quat("-Z", "Y").to_euler()
    camera = add_object("Camera", bpy.data.cameras.new("Camera"), location=location, rotation_euler=rotation)
    bpy.context.scene.camera = camera


def create_material(name, color, roughness=0.5):
    material = bpy.data.materials.new(name)
    inputs = material.node_tree.nodes["Principled BSDF"].inputs
    inputs["Base Color"].default_value = *color, 1
    inputs["Roughness"].default_value = roughness
    return material


def subtract_objects(obj, cutters):
    """Subtract `cutters` from the mesh of `obj`, and remove them."""
    for cutter in cutters:
        obj.modifiers.new("Cut", "BOOLEAN").object = cutter
    obj.data = bpy.data.meshes.new_from_object(obj.evaluated_get(bpy.context.evaluated_depsgraph_get()))
    obj.data.materials.clear()
    obj.modifiers.clear()
    bpy.data.batch_remove([*cutters, *(cutter.data for cutter in cutters)])


def set_units(meters_per_unit, length_unit):
    settings = bpy.context.scene.unit_settings
    settings.system = "IMPERIAL" if length_unit == "INCHES" else "METRIC"
    settings.scale_length = meters_per_unit
    settings.length_unit = length_unit


def build_world_bmesh(*names, frame=None):
    """Return one BMesh of the evaluated objects `names` (default: all), in world space or relative to `frame`."""
    objects = [bpy.data.objects[name] for name in names] or [obj for obj in bpy.data.objects if obj.type == "MESH"]
    depsgraph = bpy.context.evaluated_depsgraph_get()
    bm = bmesh.new()
    for obj in objects:
        evaluated = obj.evaluated_get(depsgraph)
        mesh = evaluated.to_mesh()
        mesh.transform((frame or Matrix()).inverted() @ evaluated.matrix_world)
        if evaluated.matrix_world.is_negative:
            mesh.flip_normals()
        bm.from_mesh(mesh)
        evaluated.to_mesh_clear()
    return bm


def list_points(bm):
    return [vertex.co.copy() for vertex in bm.verts]


def compute_bounds(bm):
    """Return [min_x, min_y, min_z, max_x, max_y, max_z]."""
    columns = list(zip(*list_points(bm)))
    return [*map(min, columns), *map(max, columns)]


def compute_size(bm):
    bounds = compute_bounds(bm)
    return Vector(bounds[3:]) - Vector(bounds[:3])


def are_close(actual, expected, tolerance):
    """Return True if the sequences `actual` and `expected` match within `tolerance`. None matches no number."""
    if len(actual) != len(expected) or None in list(actual):
        return False
    return all(abs(first - second) <= tolerance for first, second in zip(actual, expected))


def are_same_points(actual, expected, tolerance):
    """Return True if the lists have one length, and each expected point has an actual one within `tolerance`."""
    tree = KDTree(len(actual))
    for index, point in enumerate(actual):
        tree.insert(point, index)
    tree.balance()
    return len(actual) == len(expected) and all(tree.find(point)[2] <= tolerance for point in expected)


def cast_rays(bm, rays):
    """Return the distance to the first hit, or None, for each (origin, direction) of `rays`."""
    tree = BVHTree.FromBMesh(bm)
    return [tree.ray_cast(origin, direction)[3] for origin, direction in rays]


def is_watertight(bm):
    """Return True if `bm` is manifold, consistently wound, and has a positive volume."""
    is_manifold = all(edge.is_contiguous for edge in bm.edges) and all(vertex.is_manifold for vertex in bm.verts)
    return is_manifold and bm.calc_volume(signed=True) > 0


def count_shells(bm):
    unvisited = set(bm.verts)
    shell_count = 0
    while unvisited:
        stack = [unvisited.pop()]
        shell_count += 1
        while stack:
            neighbors = {vertex for edge in stack.pop().link_edges for vertex in edge.verts} & unvisited
            unvisited -= neighbors
            stack += neighbors
    return shell_count


def write_image(path, size, get_color):
    """Write a square image. `get_color(x, y)` takes a pixel's center, from 0 to 1, and returns (r, g, b)."""
    image = bpy.data.images.new("Image", size, size)
    centers = [(index + 0.5) / size for index in range(size)]
    image.pixels = [channel for y in centers for x in centers for channel in (*get_color(x, y), 1)]
    image.save(filepath=str(path))
    bpy.data.images.remove(image)
