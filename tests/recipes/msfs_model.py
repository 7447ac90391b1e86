"""Export model sources for Microsoft Flight Simulator: one glTF file per level of detail (LOD), and the model XML.

Run it with blender_exec's `path` and these `args`:
    name         the base name of the files
    folder       the output directory
    objects      the names of the model's mesh objects
    levels       for each LOD, most detailed first: [fraction of the triangles, minimum screen size in percent]
    collision    the names of simple mesh objects to export as invisible colliders (optional)
    materials    {material name: {extension: content}}, such as {"Glass": {"ASOBO_material_glass": {}}} (optional)
    animations   {action name: {"variable": "GEAR CENTER POSITION", "units": "percent", "scale": 1, "bias": 0}}
                 (optional). The animation's frame is scale * variable + bias. Any other action plays in a loop

Lengths are converted to meters, and each texture gets the XML file that the 2024 SDK requires.
The scene is unchanged afterward. msfs_validate.py checks the output, and the SDK's Package Builder compiles it.
"""

import contextlib
import json
import uuid
from pathlib import Path
from urllib.parse import unquote
from xml.etree import ElementTree

import bpy
import numpy as np

COLLISION_EXTENSIONS = {"ASOBO_tags": {"tags": ["Collision"]}, "ASOBO_material_invisible": {"enabled": True}}
BITMAP_SLOTS = {
    "baseColorTexture": "MTL_BITMAP_DECAL0",
    "metallicRoughnessTexture": "MTL_BITMAP_METAL_ROUGH_AO",
    "occlusionTexture": "MTL_BITMAP_METAL_ROUGH_AO",
    "normalTexture": "MTL_BITMAP_NORMAL",
    "emissiveTexture": "MTL_BITMAP_EMISSIVE",
}


def copy_hierarchy(exit_stack, objects, collection):
    """Return temporary copies of `objects` and of their ancestors and armatures, by original."""
    copies = {}

    def get_copy(obj):
        if obj and obj not in copies:
            copy = copies[obj] = obj.copy()
            exit_stack.callback(bpy.data.objects.remove, copy)
            collection.objects.link(copy)
            # Assigning a parent resets the parent type and the inverse matrix.
            copy.parent, copy.parent_type = get_copy(obj.parent), obj.parent_type
            copy.matrix_parent_inverse = obj.matrix_parent_inverse
            for modifier in copy.modifiers:
                if modifier.type == "ARMATURE":
                    modifier.object = get_copy(modifier.object)
            if obj.type == "MESH" and obj not in objects:
                copy.modifiers.new("Transform only", "MASK")  # without a vertex group, it removes every vertex
        return copies.get(obj)

    for obj in objects:
        get_copy(obj)
    return copies


def export_lod(path, model_objects, collision_objects, decimate_ratio):
    """Export temporary copies, so that the modifiers and the selection of the originals are unchanged.

    Return a mapping from each copy's name to its original's name, and the name of the collision material.
    """
    with contextlib.ExitStack() as exit_stack:
        collection = bpy.data.collections.new("Level")
        exit_stack.callback(bpy.data.collections.remove, collection)
        bpy.context.scene.collection.children.link(collection)
        collision_material = bpy.data.materials.new("Collision")
        exit_stack.callback(bpy.data.materials.remove, collision_material)
        copies = copy_hierarchy(exit_stack, [*model_objects, *collision_objects], collection)
        for obj in [*model_objects, *collision_objects]:
            copy = copies[obj]
            if obj in collision_objects:
                copy.data = obj.data.copy()
                exit_stack.callback(bpy.data.meshes.remove, copy.data)
                exit_stack.callback(setattr, copy, "data", obj.data)
                copy.data.materials.clear()
                copy.data.materials.append(collision_material)
            else:
                copy.modifiers.new("Triangles", "TRIANGULATE")  # required to export tangents
                copy.modifiers.new("Level", "DECIMATE").ratio = decimate_ratio
        bpy.ops.export_scene.gltf(
            filepath=str(path),
            export_format="GLTF_SEPARATE",
            collection=collection.name,
            export_apply=True,
            export_tangents=True,
            export_anim_slide_to_zero=True,
        )
        return {copy.name: obj.name for obj, copy in copies.items()}, collision_material.name


def scale_lengths(gltf, directory, factor):
    """Multiply every length in `gltf` and its buffer by `factor`. Blender's exporter ignores the scene's unit scale."""
    primitives = [primitive for mesh in gltf["meshes"] for primitive in mesh["primitives"]]
    factors_by_accessor = {primitive["attributes"]["POSITION"]: [factor] * 3 for primitive in primitives}
    for animation in gltf.get("animations", ()):
        for channel in animation["channels"]:
            if channel["target"]["path"] == "translation":
                factors_by_accessor[animation["samplers"][channel["sampler"]]["output"]] = [factor] * 3
    for skin in gltf.get("skins", ()):
        factors_by_accessor[skin["inverseBindMatrices"]] = [1] * 12 + [factor] * 3 + [1]
    buffer_path = directory / gltf["buffers"][0]["uri"]
    data = bytearray(buffer_path.read_bytes())
    for index, factors in factors_by_accessor.items():
        accessor = gltf["accessors"][index]
        offset = gltf["bufferViews"][accessor["bufferView"]].get("byteOffset", 0)
        values = np.frombuffer(data, "<f4", accessor["count"] * len(factors), offset).reshape(-1, len(factors))
        values *= factors
        if "min" in accessor:
            accessor.update(min=values.min(0).tolist(), max=values.max(0).tolist())
    buffer_path.write_bytes(data)
    for node in gltf["nodes"]:
        if "translation" in node:
            node["translation"] = [factor * length for length in node["translation"]]


def invert_green_channel(path):
    """Convert the normal map at `path` to the DirectX convention, which the simulator uses."""
    image = bpy.data.images.load(str(path))
    image.colorspace_settings.is_data = True
    pixels = np.array(image.pixels[:], "f4")
    pixels[1::4] = 1 - pixels[1::4]
    image.pixels.foreach_set(pixels)
    image.save()
    bpy.data.images.remove(image)


def add_extensions(gltf, original_names, extensions_by_material):
    """Add the simulator's extensions to `gltf`, and rename its nodes according to `original_names`."""
    used_extensions = set(gltf.get("extensionsUsed", ()))

    def attach_extensions(owner, extensions):
        if extensions:
            owner.setdefault("extensions", {}).update(extensions)
            used_extensions.update(extensions)

    attach_extensions(gltf["asset"], {"ASOBO_normal_map_convention": {"tangent_space_convention": "DirectX"}})
    for node in gltf["nodes"]:
        node["name"] = original_names.get(node["name"], node["name"])
        attach_extensions(node, {"ASOBO_unique_id": {"id": node["name"]}})
    for material in gltf.get("materials", ()):
        attach_extensions(material, extensions_by_material.get(material["name"]))
    gltf["extensionsUsed"] = sorted(used_extensions)


def iterate_texture_slots(gltf):
    """Yield the file name and the bitmap slot of each texture."""
    for material in gltf.get("materials", ()):
        for key, reference in (material | material.get("pbrMetallicRoughness", {})).items():
            if key in BITMAP_SLOTS:
                yield gltf["images"][gltf["textures"][reference["index"]]["source"]]["uri"], BITMAP_SLOTS[key]


def add_elements(parent, tag, **texts):
    """Add and return the element `tag`, with one child for each of `texts`."""
    element = ElementTree.SubElement(parent, tag)
    for child_tag, text in texts.items():
        ElementTree.SubElement(element, child_tag).text = str(text)
    return element


def write_xml(path, root):
    ElementTree.indent(root)
    ElementTree.ElementTree(root).write(path, encoding="utf-8", xml_declaration=True)


def write_texture_xml(path, slot):
    """Write the bitmap configuration, unless one exists, which may hold the user's flags."""
    if not path.exists():
        root = ElementTree.Element("BitmapConfiguration")
        ElementTree.SubElement(root, "BitmapSlot").text = slot
        if slot == "MTL_BITMAP_METAL_ROUGH_AO":
            ElementTree.SubElement(root, "ForceNoAlpha").text = "true"
        write_xml(path, root)


def add_animation_tags(root, name, frame_count, variable=None, units="percent", scale=1, bias=0):
    guid = str(uuid.uuid5(uuid.UUID(root.get("guid")), name))
    tag = ElementTree.SubElement(root, "Animation", name=name, guid=guid, length=str(frame_count))
    tag.attrib.update(type="Sim" if variable else "Standard", typeParam="AutoPlay")
    if variable:
        tag.set("typeParam2", name)
        part_info = add_elements(root, "PartInfo", Name=name, AnimLength=frame_count)
        parameter = add_elements(add_elements(part_info, "Animation"), "Parameter")
        add_elements(parameter, "Sim", Variable=variable, Units=units, Scale=scale, Bias=bias)


def write_model_xml(path, min_size_by_filename, frame_counts, animations):
    """Write the model XML. The GUID of an existing file is reused, since the simulator identifies a model by it."""
    guid = ElementTree.parse(path).getroot().get("guid") if path.exists() else f"{{{uuid.uuid4()}}}"
    root = ElementTree.Element("ModelInfo", guid=guid, version="1.1")
    lods = ElementTree.SubElement(root, "LODS")
    for filename, min_size in min_size_by_filename.items():
        ElementTree.SubElement(lods, "LOD", ModelFile=filename, minSize=f"{min_size:g}")
    for name, frame_count in frame_counts.items():
        add_animation_tags(root, name, frame_count, **animations.get(name, {}))
    write_xml(path, root)


def count_animation_frames(gltf, frame_rate):
    """Return the length in frames of each animation, by name."""
    frame_counts = {}
    for animation in gltf.get("animations", ()):
        duration = max(gltf["accessors"][sampler["input"]]["max"][0] for sampler in animation["samplers"])
        frame_counts[animation["name"]] = round(duration * frame_rate)
    return frame_counts


def main(name, folder, objects, levels, collision=(), materials=None, animations=None):
    scene = bpy.context.scene
    meters_per_unit = 1 if scene.unit_settings.system == "NONE" else scene.unit_settings.scale_length
    output_directory = Path(folder).expanduser()
    output_directory.mkdir(parents=True, exist_ok=True)
    model_objects = [bpy.data.objects[object_name] for object_name in objects]
    collision_objects = [bpy.data.objects[object_name] for object_name in collision]
    min_size_by_filename = {}
    slot_by_filename = {}
    frame_counts = {}
    for index, (decimate_ratio, min_size) in enumerate(levels):
        path = output_directory / f"{name}_LOD{index:02}.gltf"
        original_names, collision_material_name = export_lod(path, model_objects, collision_objects, decimate_ratio)
        gltf = json.loads(path.read_text(encoding="utf-8"))
        for resource in [*gltf["buffers"], *gltf.get("images", ())]:
            resource["uri"] = unquote(resource["uri"])  # as the simulator's own exporter writes it
        scale_lengths(gltf, output_directory, meters_per_unit)
        add_extensions(gltf, original_names, {**(materials or {}), collision_material_name: COLLISION_EXTENSIONS})
        path.write_text(json.dumps(gltf, indent=1), encoding="utf-8")
        slot_by_filename.update(iterate_texture_slots(gltf))
        frame_counts.update(count_animation_frames(gltf, scene.render.fps * scene.render.fps_base))
        min_size_by_filename[path.name] = min_size
    for filename, slot in slot_by_filename.items():
        write_texture_xml(output_directory / f"{filename}.xml", slot)
        if slot == "MTL_BITMAP_NORMAL":
            invert_green_channel(output_directory / filename)
    if unknown_names := sorted(set(animations or ()) - set(frame_counts)):
        raise ValueError(f"The keys of `animations` must be among {sorted(frame_counts)}, got {unknown_names}")
    write_model_xml(output_directory / f"{name}.xml", min_size_by_filename, frame_counts, animations or {})
    return sorted(path.name for path in output_directory.iterdir())


result = main(**args)
