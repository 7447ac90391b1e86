"""Run model files through import, bounds, look and check, and compare their sizes with an independent reader.

Usage: python tests/corpus.py OUTPUT_DIRECTORY PATH...

Each PATH is a model, or a directory that is searched. BLENDER names Blender, or a Python that has bpy. This needs
trimesh, lxml, networkx, usd-core and Pillow. It appends a line per model to results.jsonl, skips the models that
already have one, and draws the previews on contact sheets.
"""

import collections
import contextlib
import hashlib
import json
import re
import sys
import tempfile
import time
from pathlib import Path

import trimesh
from PIL import Image, ImageDraw
from pxr import Usd, UsdGeom
from support.blender import BLENDER_EXECUTABLE
from support.client import McpClient

USD_EXTENSIONS = {".usd", ".usda", ".usdc", ".usdz"}
TRIMESH_EXTENSIONS = {".glb", ".gltf", ".obj", ".stl", ".ply", ".3mf"}
MODEL_EXTENSIONS = USD_EXTENSIONS | TRIMESH_EXTENSIONS | {".fbx", ".blend", ".zip", ".svg", ".abc"}
EXCLUDED_PATHS = re.compile("invalid|fuzz|crash|malformed", re.IGNORECASE)
SIZE_TOLERANCE = 0.01  # of the longest side
TILE_SIZE = 128
SHEET_COLUMN_COUNT = 14
SHEET_ROW_COUNT = 10


def list_models(paths):
    candidates = [candidate for path in map(Path, paths) for candidate in [path, *sorted(path.rglob("*"))]]
    models = [path.resolve() for path in candidates if path.suffix.lower() in MODEL_EXTENSIONS and path.is_file()]
    return [path for path in models if not EXCLUDED_PATHS.search(str(path))]


def read_expected_size(path):
    """Return the sorted side lengths of the model's bounding box, in meters if it declares a unit, or None."""
    with contextlib.suppress(Exception):  # the reader rejects the file, so there is nothing to compare with
        if path.suffix.lower() in USD_EXTENSIONS:
            stage = Usd.Stage.Open(str(path))
            cache = UsdGeom.BBoxCache(Usd.TimeCode(1), ["default", "render"])
            box = cache.ComputeWorldBound(stage.GetPseudoRoot()).ComputeAlignedRange()
            return None if box.IsEmpty() else sorted(box.GetSize() * UsdGeom.GetStageMetersPerUnit(stage))
        if path.suffix.lower() in TRIMESH_EXTENSIONS:
            scene = trimesh.load_scene(path, skip_materials=True, process=False)
            is_3mf = path.suffix.lower() == ".3mf"
            meters_per_unit = trimesh.units.unit_conversion(scene.units, "meters") if is_3mf else 1
            return sorted((scene.extents * meters_per_unit).tolist())
    return None


def run_tools(client, path, image_path):
    """Return the record of one model. `error` is the first failure, and `tool` the tool that returned it."""
    record = {"path": str(path), "warnings": [], "seconds": {}}
    calls = {"import": {"source": str(path)}, "bounds": {}, "look": {"size": TILE_SIZE}, "check": {}}
    for tool, arguments in calls.items():
        start_time = time.monotonic()
        is_error, text = client.wait_for_tool_result(client.start_tool_call(tool, **arguments))
        record["seconds"][tool] = round(time.monotonic() - start_time, 2)
        if is_error:
            return record | {"tool": tool, "error": text}
        result = json.loads(text)
        record["warnings"] += result.get("warnings", [])
        if tool == "bounds":
            record["size"] = sorted(result.get("total", {}).get("size", []))
        if client.image:
            image_path.write_bytes(client.image)
    return record | {"expected_size": read_expected_size(path)}


def classify_record(record):
    if "error" in record:
        return f"{record['tool']} failed"
    if not record["expected_size"]:
        return "no independent size"
    differences = [abs(actual - expected) for actual, expected in zip(record["size"], record["expected_size"])]
    is_equal = differences and max(differences) <= SIZE_TOLERANCE * record["expected_size"][-1]
    return "same size" if is_equal else "different size"


def get_image_path(output_directory, path):
    return output_directory / "previews" / f"{hashlib.sha256(str(path).encode()).hexdigest()[:16]}.png"


def draw_contact_sheets(output_directory, paths):
    paths = [path for path in paths if get_image_path(output_directory, path).exists()]
    tile_count = SHEET_COLUMN_COUNT * SHEET_ROW_COUNT
    for start in range(0, len(paths), tile_count):
        sheet = Image.new("RGB", (SHEET_COLUMN_COUNT * TILE_SIZE, SHEET_ROW_COUNT * TILE_SIZE))
        for index, path in enumerate(paths[start : start + tile_count]):
            row, column = divmod(index, SHEET_COLUMN_COUNT)
            corner = column * TILE_SIZE, row * TILE_SIZE
            sheet.paste(Image.open(get_image_path(output_directory, path)), corner)
            ImageDraw.Draw(sheet).text(corner, path.name[:22], fill="yellow")
        sheet.save(output_directory / f"sheet{start // tile_count + 1}.png")


def main(output_directory, paths):
    (output_directory / "previews").mkdir(parents=True, exist_ok=True)
    results_path = output_directory / "results.jsonl"
    results_path.touch()
    records = {record["path"]: record for record in map(json.loads, results_path.read_text().splitlines())}
    models = list_models(paths)
    options = "--headless", "--blender", BLENDER_EXECUTABLE, "--wait", 170
    with tempfile.TemporaryDirectory() as home, contextlib.closing(McpClient(home, *options)) as client:
        for path in models:
            if str(path) not in records:
                client.run_script("bpy.data.batch_remove(bpy.data.objects); bpy.data.orphans_purge(do_recursive=True)")
                client.call_tool("save", path="~/empty.blend", overwrite=True)
                client.run_script("bpy.ops.wm.read_homefile(use_empty=True)")
                records[str(path)] = run_tools(client, path, get_image_path(output_directory, path))
                with results_path.open("a") as file:
                    print(json.dumps(records[str(path)]), file=file)
    draw_contact_sheets(output_directory, models)
    counts = collections.Counter()
    for record in (records[str(path)] for path in models):
        category = classify_record(record)
        counts[category] += 1
        if "error" in record or category == "different size":
            print(f"{category}: {record['path']}:", record.get("error") or (record["size"], record["expected_size"]))
    print(dict(counts))


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    main(Path(sys.argv[1]), sys.argv[2:])
