"""Write a livery package for Microsoft Flight Simulator 2020: DDS textures, cfg files, layout and manifest.

Run it with blender_exec's `path` and these `args`:
    folder            the package directory, to be copied into the simulator's Community directory
    title, creator    the text in the simulator's menu. The title must be unique
    base              the directory name of the base aircraft, such as Asobo_A320_NEO
    textures          {name of a color texture of the base aircraft, such as FUSELAGE_ALBD.PNG: image name or path}

Textures are opaque BC1 with all mip levels, so their width and height must be powers of two.
"""

import json
import re
import struct
import time
from pathlib import Path

import bpy
import numpy as np

RGB565_MAXIMA = np.array([31, 63, 31])
RGB565_MULTIPLIERS = np.array([2048, 32, 1])
BC1_PALETTE_WEIGHTS = [[1, 0], [0, 1], [2 / 3, 1 / 3], [1 / 3, 2 / 3]]  # of the two endpoints


def to_windows_filetime(unix_seconds):
    return (int(unix_seconds) + 11_644_473_600) * 10_000_000


def read_pixels(source):
    """Return the RGB pixels of the image name or path `source`, with shape (height, width, 3), top row first."""
    image = bpy.data.images.get(source) or bpy.data.images.load(str(Path(source).expanduser()))
    width, height = image.size
    if not width or width & (width - 1) or height & (height - 1):
        raise ValueError(f"The width and height of {source!r} must be powers of two, got {width} x {height}")
    if image.is_float:
        raise ValueError(f"{source!r} is a linear float image. Save it as an 8-bit PNG first")
    pixels = np.empty(width * height * 4, "f4")
    image.pixels.foreach_get(pixels)
    if image.name != source:
        bpy.data.images.remove(image)
    return pixels.reshape(height, width, 4)[::-1, :, :3]


def generate_mip_levels(pixels):
    """Yield `pixels` and each box-filtered mip level down to 1 x 1."""
    yield pixels
    while max(pixels.shape[:2]) > 1:
        height, width = (max(length // 2, 1) for length in pixels.shape[:2])
        pixels = pixels.reshape(height, -1, width, pixels.shape[1] // width, 3).mean((1, 3))
        yield pixels


def encode_bc1(pixels):
    """Return the BC1 blocks of `pixels`, which has shape (height, width, 3).

    The endpoints of each 4 x 4 block are the color farthest from the block's mean and the color farthest from that one.
    """
    pixels = np.pad(pixels, [(0, -length % 4) for length in pixels.shape[:2]] + [(0, 0)], "edge")
    blocks = pixels.reshape(len(pixels) // 4, 4, -1, 4, 3).swapaxes(1, 2).reshape(-1, 16, 3)

    def compute_squared_distances(colors):
        return ((blocks - colors[:, None]) ** 2).sum(2)

    def find_farthest_colors(colors):
        return blocks[np.arange(len(blocks)), compute_squared_distances(colors).argmax(1)]

    first_colors = find_farthest_colors(blocks.mean(1))
    endpoints = (np.stack([first_colors, find_farthest_colors(first_colors)], 1) * RGB565_MAXIMA).round().astype(int)
    # Unless the first endpoint is the larger, the block is decoded in the mode in which index 3 is transparent.
    descending_order = (-(endpoints @ RGB565_MULTIPLIERS)).argsort(1)
    endpoints = np.take_along_axis(endpoints, descending_order[..., None], 1)
    palettes = np.einsum("pe,bec->bpc", BC1_PALETTE_WEIGHTS, endpoints / RGB565_MAXIMA)
    indices = np.stack([compute_squared_distances(palettes[:, index]) for index in range(4)]).argmin(0)
    packed_endpoints = endpoints @ RGB565_MULTIPLIERS
    indices[packed_endpoints[:, 0] == packed_endpoints[:, 1]] = 0
    return np.column_stack([packed_endpoints @ [1, 2**16], indices @ 4 ** np.arange(16)]).astype("<u4").tobytes()


def encode_dds(pixels):
    levels = [encode_bc1(level) for level in generate_mip_levels(pixels)]
    header = struct.pack("<4s7I44x", b"DDS ", 124, 0xA1007, *pixels.shape[:2], len(levels[0]), 0, len(levels))
    pixel_format_and_caps = struct.pack("<2I4s20xI16x", 32, 4, b"DXT1", 0x401008)
    return header + pixel_format_and_caps + b"".join(levels)


def write_cfg(path, sections):
    lines = []
    for section_name, entries in sections.items():
        lines += [f"[{section_name}]", *(f"{key}={value}" for key, value in entries.items()), ""]
    path.write_text("\n".join(lines), encoding="utf-8")


def write_textures(directory, dds_data_by_name, base):
    directory.mkdir(parents=True, exist_ok=True)
    metadata = {
        "Version": 2,
        "SourceFileDate": to_windows_filetime(time.time()),
        "Flags": ["FL_BITMAP_COMPRESSION", "FL_BITMAP_MIPMAP"],
    }
    for name, data in dds_data_by_name.items():
        (directory / f"{name}.DDS").write_bytes(data)
        (directory / f"{name}.DDS.json").write_text(json.dumps(metadata))
    write_cfg(directory / "texture.cfg", {"fltsim": {"fallback.1": f"..\\..\\{base}\\TEXTURE"}})


def write_manifest(package_directory, title, creator):
    manifest = {
        "dependencies": [],
        "content_type": "LIVERY",
        "title": title,
        "manufacturer": "",
        "creator": creator,
        "package_version": "1.0.0",
        "minimum_game_version": "1.7.12",
        "release_notes": {"neutral": {"LastUpdate": "", "OlderHistory": ""}},
    }
    (package_directory / "manifest.json").write_text(json.dumps(manifest, indent=2))


def write_layout(package_directory):
    """Write layout.json, and return the relative paths that it lists."""
    entries = []
    for path in sorted(package_directory.rglob("*")):
        relative_path = path.relative_to(package_directory).as_posix()
        is_hidden = any(part.startswith(".") for part in relative_path.split("/"))  # such as .DS_Store
        if path.is_file() and not is_hidden and relative_path not in ("layout.json", "manifest.json"):
            stat = path.stat()
            entries.append({"path": relative_path, "size": stat.st_size, "date": to_windows_filetime(stat.st_mtime)})
    (package_directory / "layout.json").write_text(json.dumps({"content": entries}, indent=2))
    return [entry["path"] for entry in entries]


def validate_names(title, creator, base, textures):
    for parameter, value in (("title", title), ("creator", creator), ("base", base)):
        if re.search(r'["\r\n]', value):
            raise ValueError(f"`{parameter}` must not contain quotes or line breaks, got {value!r}")
    for name in (base, *textures):
        if re.search(r"[/\\]", name):
            raise ValueError(f"`base` and the keys of `textures` must not contain slashes, got {name!r}")


def main(folder, title, creator, base, textures):
    validate_names(title, creator, base, textures)
    dds_data_by_name = {name: encode_dds(read_pixels(source)) for name, source in textures.items()}
    package_directory = Path(folder).expanduser()
    livery_id = re.sub(r"\W", "", title).upper()
    aircraft_directory = package_directory / "SimObjects" / "Airplanes" / f"{base}_{livery_id}"
    write_textures(aircraft_directory / f"TEXTURE.{livery_id}", dds_data_by_name, base)
    sections = {
        "VERSION": {"major": 1, "minor": 0},
        "VARIATION": {"base_container": f'"..\\{base}"'},
        "FLTSIM.0": {
            "title": f'"{title}"',
            "ui_variation": f'"{title}"',
            "ui_createdby": f'"{creator}"',
            "texture": f'"{livery_id}"',
        },
    }
    write_cfg(aircraft_directory / "aircraft.cfg", sections)
    write_manifest(package_directory, title, creator)
    return write_layout(package_directory)


result = main(**args)
