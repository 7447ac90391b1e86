"""Solutions of scenarios/assemblies.py."""

import itertools

import bpy
from mathutils import Vector
from mathutils.geometry import intersect_line_line

from .common import build_tree, find_objects, read_bounds, read_points, save_file


def solve_interference(numbers, is_correct):
    """The mistake: a test for crossing surfaces, which misses a pin that is wholly inside the plate."""
    plate_tree = build_tree(bpy.data.objects["Plate"])
    bushings = find_objects("Bushing")
    names = []
    for pin in find_objects("Pin"):
        points = read_points(pin)
        samples = points + [points[edge.key[0]].lerp(points[edge.key[1]], 0.25) for edge in pin.data.edges]
        bushing = min(bushings, key=lambda obj: (obj.location - pin.location).length)
        for tree in (plate_tree, build_tree(bushing)):
            hits = map(tree.find_nearest, samples)
            depth = max((hit[0] - point).dot(hit[1]) for point, hit in zip(samples, hits))
            if depth > numbers[0] / 1000 and (is_correct or tree.overlap(build_tree(pin))):
                names.append(pin.name)
    return ", ".join(names)


def solve_floating(numbers, is_correct):
    """The mistake: the crates on top of a lowered one stay where they were."""
    tops = {}
    shelf_heights = [read_bounds(read_points(shelf))[1].z for shelf in find_objects("Shelf")]
    crates = [(crate, *read_bounds(read_points(crate))) for crate in find_objects("Crate")]
    for crate, low, high in sorted(crates, key=lambda entry: entry[1].z):
        column = round(crate.location.x, 2)
        gap = low.z - max(z for z in (*shelf_heights, tops.get(column, 0)) if z < low.z + 1e-4)
        if gap > 1e-4:
            crate.location -= crate.parent.matrix_world.inverted().to_3x3() @ Vector((0, 0, gap))
        tops[column] = high.z - gap * is_correct
    save_file()


def solve_clearance(numbers, is_correct):
    """The mistake: distances from vertices, although the closest points lie within edges."""

    def list_long_edges(obj):
        points = read_points(obj)
        edges = [(points[edge.key[0]], points[edge.key[1]]) for edge in obj.data.edges]
        return [edge for edge in edges if (edge[0] - edge[1]).length > 1]

    gaps = []
    for duct, beam in itertools.product(find_objects("Duct"), find_objects("Beam")):
        if is_correct:
            edge_pairs = itertools.product(list_long_edges(duct), list_long_edges(beam))
            closest_points = [intersect_line_line(*first, *second) for first, second in edge_pairs]
            gap = min((first - second).length for first, second in closest_points)
        else:
            gap = min(hit[3] for hit in map(build_tree(beam).find_nearest, read_points(duct)))
        gaps.append((gap, duct.name, beam.name))
    gap, duct_name, beam_name = min(gaps)
    return f"{duct_name}, {beam_name}, {1000 * gap:.2f}"
