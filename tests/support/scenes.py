"""Script fragments that build test scenes."""

import textwrap

from data.bounds_cases import PRELUDE

CLEAR_SCENE = "bpy.data.batch_remove([*bpy.data.objects, *bpy.data.collections])\n"
SCENE_HELPERS = (
    PRELUDE
    + """
def add_box(name, location=(0, 0, 0), size=(2, 2, 2), color=None, **props):
    mesh = cube(1)
    mesh.transform(Matrix.Diagonal((*size, 1)))
    if color:
        material = bpy.data.materials.new(name)
        material.use_nodes = True
        material.diffuse_color = material.node_tree.nodes["Principled BSDF"].inputs[0].default_value = (*color, 1)
        mesh.materials.append(material)
    return add(name, mesh, location=location, **props)

def create_sphere_mesh(radius=1):
    return primitive(bmesh.ops.create_uvsphere, u_segments=32, v_segments=16, radius=radius)

def create_plane_mesh(size=20):
    return primitive(bmesh.ops.create_grid, x_segments=1, y_segments=1, size=size / 2)

def insert_keyframes(obj, path, **values):
    # Each keyword is 'f' and a frame number. The property keeps the last value.
    for frame, value in values.items():
        setattr(obj, path, value)
        obj.keyframe_insert(path, frame=int(frame[1:]))
"""
)


def build_scene_script(code):
    """Return a script that clears the scene, defines SCENE_HELPERS and runs `code`."""
    return CLEAR_SCENE + SCENE_HELPERS + textwrap.dedent(code)


# Clears the scene and defines add_box(name, (low, high), ...), which adds one mesh of axis-aligned boxes.
BOX_SCENE_PRELUDE = """
bpy.data.batch_remove(list(bpy.data.objects))
def add_box(name, *extents, color=None):
    bm = bmesh.new()
    for low, high in extents:
        for vertex in bmesh.ops.create_cube(bm, size=1)["verts"]:
            vertex.co = [a if side < 0 else b for side, a, b in zip(vertex.co, low, high)]
    mesh = bpy.data.meshes.new(name)
    bm.to_mesh(mesh)
    if color:
        material = bpy.data.materials.new(name)
        material.use_nodes = True
        material.node_tree.nodes["Principled BSDF"].inputs["Base Color"].default_value = (*color, 1)
        mesh.materials.append(material)
    obj = bpy.data.objects.new(name, mesh)
    bpy.context.scene.collection.objects.link(obj)
    return obj
"""
