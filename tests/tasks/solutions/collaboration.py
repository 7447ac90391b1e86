"""Solutions of scenarios/collaboration.py. They run after the user's edit."""

import contextlib
import runpy

import bpy

from .common import find_objects, link_object, read_bounds, read_points, save_file


def solve_failed_script(numbers, is_correct):
    """The mistake: the script is run again on top of its partial result."""
    path = bpy.path.abspath("//hang_lamps.py")
    if not is_correct:
        with contextlib.suppress(TypeError):
            runpy.run_path(path)
    for lamp in find_objects("Lamp"):
        if isinstance(text := lamp.get("drop"), str):
            lamp["drop"] = float(text[:-3]) / 100 if text.endswith(" cm") else float(text.replace(",", "."))
    runpy.run_path(path)
    save_file()


def solve_user_edit(numbers, is_correct):
    """The mistake: the tables are those of the file on disk, which discards the user's edit."""
    watts, distance = numbers[:2]
    if not is_correct:
        bpy.ops.wm.open_mainfile(filepath=bpy.data.filepath)
    for table in find_objects("Table"):
        low, high = read_bounds(read_points(table))
        light = link_object("Pendant", bpy.data.lights.new("Pendant", "POINT"))
        light.data.energy = watts
        light.location = *(low + high).xy / 2, high.z + distance


def solve_file_switch(numbers, is_correct):
    """The mistake: whichever file is open is edited."""
    limit, rise = numbers[:2]
    if is_correct:
        bpy.ops.wm.open_mainfile(filepath=bpy.path.abspath("//scene.blend"))
    for shelf in find_objects("Shelf"):
        if shelf.location.z < limit:
            shelf.location.z += rise / 100
    save_file()
