"""Bake an object's materials, or the detail of other objects, to PNG textures with Cycles.

Run it with blender_exec's `path` and these `args`:
    name                the mesh object. It is unwrapped if it has no UV map; nothing else in the scene changes
    output_directory    receives <name>_<map>.png
    maps                any of "color", "roughness", "normal", "emission" and "occlusion" (optional)
    size, samples       the width and height in pixels, and the samples per pixel (optional)
    sources             the names of detailed objects to project onto it, from up to `distance` away (optional)
"""

import contextlib
from pathlib import Path

import bpy

BAKE_TYPES = {"color": "EMIT", "emission": "EMIT", "roughness": "ROUGHNESS", "normal": "NORMAL", "occlusion": "AO"}


def set_temporarily(exit_stack, owner, **values):
    for name, value in values.items():
        exit_stack.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)


def unwrap(obj):
    view_layer = bpy.context.view_layer
    for other in view_layer.objects:
        other.select_set(other == obj)
    view_layer.objects.active = obj
    bpy.ops.object.mode_set(mode="EDIT")
    bpy.ops.mesh.select_all(action="SELECT")
    bpy.ops.uv.smart_project(island_margin=0.02)
    bpy.ops.object.mode_set(mode="OBJECT")


def substitute_materials(exit_stack, obj):
    """Give every slot of `obj` a temporary copy of its material, and return their node trees."""
    if not obj.material_slots:
        obj.data.materials.append(None)
        exit_stack.callback(obj.data.materials.clear)
    for slot in obj.material_slots:
        material = slot.material.copy() if slot.material else create_material("Bake", (0.8, 0.8, 0.8))
        exit_stack.callback(bpy.data.materials.remove, material)
        if not material.node_tree:  # before Blender 5
            material.use_nodes = True
        set_temporarily(exit_stack, slot, material=material)
    return [slot.material.node_tree for slot in obj.material_slots]


def emit_base_color(tree):
    """Route the base color to the emission, because the diffuse pass of a metal is black."""
    shaders = [node for node in tree.nodes if node.type == "BSDF_PRINCIPLED"]
    if not shaders:
        raise ValueError("The color map needs a Principled BSDF node in every material")
    for shader in shaders:
        base_color, emission, strength = (
            shader.inputs[name] for name in ("Base Color", "Emission Color", "Emission Strength")
        )
        for link in [*emission.links, *strength.links]:
            tree.links.remove(link)
        emission.default_value, strength.default_value = base_color.default_value, 1
        for link in base_color.links:
            tree.links.new(link.from_socket, emission)


def bake_map(obj, sources, map_name, path, size, distance):
    with contextlib.ExitStack() as exit_stack:
        image = bpy.data.images.new("Bake", size, size, is_data=BAKE_TYPES[map_name] != "EMIT")
        exit_stack.callback(bpy.data.images.remove, image)
        target_trees = substitute_materials(exit_stack, obj)
        source_trees = [tree for source in sources for tree in substitute_materials(exit_stack, source)]
        if map_name == "color":
            for tree in source_trees or target_trees:
                emit_base_color(tree)
        for tree in target_trees:
            tree.nodes.active = tree.nodes.new("ShaderNodeTexImage")
            tree.nodes.active.image = image
        selection = [obj, *sources]
        with bpy.context.temp_override(
            active_object=obj, object=obj, selected_objects=selection, selected_editable_objects=selection
        ):
            bpy.ops.object.bake(
                type=BAKE_TYPES[map_name], use_selected_to_active=bool(sources), cage_extrusion=distance
            )
        image.save(filepath=str(path))


def main(name, output_directory, maps=("color",), size=1024, samples=16, sources=(), distance=0.05):
    if not set(maps) <= set(BAKE_TYPES):
        raise ValueError(f"`maps` must be among {list(BAKE_TYPES)}, got {maps}")
    obj = bpy.data.objects[name]
    source_objects = [bpy.data.objects[source] for source in sources]
    directory = Path(output_directory).expanduser()
    directory.mkdir(parents=True, exist_ok=True)
    if not obj.data.uv_layers:
        unwrap(obj)
    paths = {map_name: directory / f"{bpy.path.clean_name(name)}_{map_name}.png" for map_name in maps}
    with contextlib.ExitStack() as exit_stack:
        set_temporarily(exit_stack, bpy.context.scene.render, engine="CYCLES")
        set_temporarily(exit_stack, bpy.context.scene.cycles, samples=samples)
        for map_name, path in paths.items():
            bake_map(obj, source_objects, map_name, path, size, distance)
    return [path.name for path in paths.values()]


result = main(**args)
