"""Detects collateral damage by comparing two snapshots of a Blender file."""

import fnmatch

import bpy
import numpy as np

VALUE_TYPES = {"BOOLEAN", "INT", "FLOAT", "STRING", "ENUM"}
# State of the editors, and values that Blender derives.
IGNORED_PROPERTIES = {
    *("select", "is_active", "show_expanded", "location", "location_absolute", "width", "height", "hide"),
    *("tag", "use_extra_user", "is_runtime_data", "show_options", "show_preview", "show_texture"),
}


def read_value(value):
    if isinstance(value, bpy.types.ID):
        return value.name
    if isinstance(value, set):
        return sorted(value)
    if value is None or isinstance(value, (str, int, float)):
        return value
    return [read_value(item) for item in value]


def read_properties(struct):
    """Return the editable values and data-block references of an RNA `struct`."""
    values = []
    for definition in struct.bl_rna.properties:
        if not definition.is_readonly and definition.identifier not in IGNORED_PROPERTIES:
            value = getattr(struct, definition.identifier)
            if definition.type in VALUE_TYPES or isinstance(value, bpy.types.ID):
                values.append(read_value(value))
    return values


def read_array(collection, attribute, width=1, dtype=np.float32):
    array = np.empty(len(collection) * width, dtype)
    collection.foreach_get(attribute, array)
    return array


def read_node_tree(tree):
    nodes = [
        [read_properties(node), [read_value(getattr(socket, "default_value", None)) for socket in node.inputs]]
        for node in sorted(tree.nodes, key=lambda node: node.name)
    ]
    links = [
        (link.from_node.name, link.from_socket.identifier, link.to_node.name, link.to_socket.identifier)
        for link in tree.links
    ]
    return [nodes, sorted(links)]


def list_fcurves(obj):
    action = obj.animation_data and obj.animation_data.action
    strips = [strip for layer in action.layers for strip in layer.strips] if action else []
    return [fcurve for strip in strips for channelbag in strip.channelbags for fcurve in channelbag.fcurves]


def read_object(obj):
    aspects = {
        "transform": np.array(obj.matrix_world),
        "parent": read_value(obj.parent),
        "collections": sorted(collection.name for collection in obj.users_collection),
        "visibility": [obj.hide_render, obj.hide_viewport, obj.visible_get()],
        "materials": [read_value(slot.material) for slot in obj.material_slots],
        "modifiers": [read_properties(modifier) for modifier in (*obj.modifiers, *obj.constraints)],
        "animation": [[curve.data_path, read_array(curve.keyframe_points, "co", 2)] for curve in list_fcurves(obj)],
    }
    if obj.type == "MESH":
        mesh = obj.data
        aspects["geometry"] = [read_array(mesh.vertices, "co", 3), read_array(mesh.loops, "vertex_index", 1, np.int32)]
        if obj.vertex_groups:
            aspects["weights"] = [[(item.group, item.weight) for item in vertex.groups] for vertex in mesh.vertices]
    elif obj.type == "ARMATURE":
        aspects["bones"] = [[bone.name, bone.length, np.array(bone.matrix_local)] for bone in obj.data.bones]
    elif obj.data:
        aspects["data"] = read_properties(obj.data)
    return aspects


def take_snapshot():
    """Return {(kind, name): {aspect: value}} for the open file, at frame 1."""
    scene = bpy.context.scene
    scene.frame_set(1)
    snapshot = {("object", obj.name): read_object(obj) for obj in scene.objects}
    for owner in (*bpy.data.materials, *bpy.data.worlds):
        if owner.users and owner.node_tree:
            snapshot["shader", owner.name] = {"nodes": read_node_tree(owner.node_tree)}
    for tree in bpy.data.node_groups:
        snapshot["node group", tree.name] = {"nodes": read_node_tree(tree)}
    render = scene.render
    snapshot["scene", "Scene"] = {
        "units": read_properties(scene.unit_settings),
        "timing": [scene.frame_start, scene.frame_end, render.fps],
        "camera": read_value(scene.camera),
        "render settings": [render.engine, render.resolution_x, render.resolution_y, render.resolution_percentage],
        "color management": [scene.view_settings.view_transform, scene.view_settings.exposure],
    }
    return snapshot


def are_equal(first, second):
    """Compare nested values, with a tolerance for single-precision rounding."""
    if isinstance(first, (list, tuple)) and isinstance(second, (list, tuple)):
        return len(first) == len(second) and all(map(are_equal, first, second))
    if isinstance(first, (float, np.ndarray)) and type(first) is type(second):
        return np.shape(first) == np.shape(second) and np.allclose(first, second, rtol=1e-5, atol=1e-5)
    return type(first) is type(second) and first == second


def find_damage(before, after, editable):
    """Return one description for each kind of change that `editable` does not allow.

    `editable` maps name globs to aspects. Beside those of a snapshot, the aspects are "added", "removed" and "*".
    """
    names_by_change = {}
    for key in sorted({*before, *after}):
        kind, name = key
        if key not in before:
            changes = ["added"] if kind == "object" else []
        elif key not in after:
            changes = ["removed"]
        else:
            changes = [aspect for aspect, value in before[key].items() if not are_equal(value, after[key].get(aspect))]
        allowed = {aspect for glob in editable if fnmatch.fnmatchcase(name, glob) for aspect in editable[glob]}
        for change in changes:
            if not allowed & {change, "*"}:
                names_by_change.setdefault(f"{kind} {change}", []).append(name)
    return [f"{change} ({len(names)}): {', '.join(names[:3])}" for change, names in names_by_change.items()]
