"""Check model sources for Microsoft Flight Simulator: LOD order, triangle and texture limits, and missing files.

Run it with blender_exec's `path` and these `args`:
    model_xml           the path of the model's XML file
    max_triangles       the limit for every LOD, or a list of limits whose last applies to the remaining LODs
    max_texture_size    the limit of a texture's width and height, in pixels

The default limits are budgets, not the simulator's. The result has each LOD's triangle count, and `problems`.
"""

import json
from pathlib import Path
from xml.etree import ElementTree

import bpy


def count_triangles(gltf):
    meshes = [gltf["meshes"][node["mesh"]] for node in gltf.get("nodes", ()) if "mesh" in node]
    primitives = [primitive for mesh in meshes for primitive in mesh["primitives"]]
    accessors = [primitive.get("indices", primitive["attributes"]["POSITION"]) for primitive in primitives]
    return sum(gltf["accessors"][index]["count"] // 3 for index in accessors)


def check_texture(directory, filename, max_size):
    """Yield the problems of one texture, which lies beside the model or in its package's texture directory."""
    candidates = [directory / subdirectory / filename for subdirectory in (".", "texture", "../texture")]
    path = next((candidate for candidate in candidates if candidate.is_file()), None)
    if not path:
        yield f"{filename} is missing"
        return
    if not Path(f"{path}.xml").is_file():
        yield f"{filename}.xml is missing, which the 2024 SDK requires"
    image = bpy.data.images.load(str(path))
    width, height = image.size
    bpy.data.images.remove(image)
    if not width:
        yield f"{filename} is not a readable image"
    if max(width, height) > max_size:
        yield f"{filename} is {width} x {height}, over the limit of {max_size}"
    if width & (width - 1) or height & (height - 1):
        yield f"{filename} is {width} x {height}, which are not both powers of two"


def check_buffers(directory, gltf):
    for buffer in gltf.get("buffers", ()):
        path = directory / buffer["uri"]
        if not path.is_file():
            yield f"{buffer['uri']} is missing"
        elif path.stat().st_size < buffer["byteLength"]:
            yield f"{buffer['uri']} has {path.stat().st_size} of its {buffer['byteLength']} bytes"


def check_order(values_by_filename, description):
    entries = list(values_by_filename.items())
    for (previous_filename, previous_value), (filename, value) in zip(entries, entries[1:]):
        if value >= previous_value:
            yield f"{filename} must have {description} than {previous_filename} ({previous_value}), got {value}"


def main(model_xml, max_triangles=100_000, max_texture_size=4096):
    path = Path(model_xml).expanduser()
    root = ElementTree.parse(path).getroot()
    min_sizes = {lod.get("ModelFile"): float(lod.get("minSize", 0)) for lod in root.iter("LOD")}
    limits = max_triangles if isinstance(max_triangles, list) else [max_triangles]
    problems = [] if min_sizes else [f"{path.name} lists no LOD"]
    triangle_counts = {}
    texture_filenames = set()
    animation_names = set()
    for index, filename in enumerate(min_sizes):
        if not (path.parent / filename).is_file():
            problems.append(f"{filename} is missing")
            continue
        gltf = json.loads((path.parent / filename).read_text(encoding="utf-8"))
        triangle_counts[filename] = count_triangles(gltf)
        limit = limits[min(index, len(limits) - 1)]
        if triangle_counts[filename] > limit:
            problems.append(f"{filename} has {triangle_counts[filename]} triangles, over the limit of {limit}")
        problems += check_buffers(path.parent, gltf)
        texture_filenames.update(image["uri"] for image in gltf.get("images", ()))
        animation_names.update(animation.get("name") for animation in gltf.get("animations", ()))
    problems += check_order(min_sizes, "a smaller minSize")
    problems += check_order(triangle_counts, "fewer triangles")
    for filename in sorted(texture_filenames):
        problems += check_texture(path.parent, filename, max_texture_size)
    tagged_names = {tag.get("name") for tag in root.findall("Animation")}
    problems += [f"No LOD has the animation {name}" for name in sorted(tagged_names - animation_names)]
    return {"triangles": triangle_counts, "problems": problems}


result = main(**args)
