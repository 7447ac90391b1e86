"""Build a rectangular room: a floor, and walls with door and window openings.

Run it with blender_exec's `path` and these `args`, in scene units:
    size         the interior [width, depth, height]
    openings     a list of {"wall": "south", "offset": 1, "width": 0.9, "height": 2, "sill": 0}. South is -Y, and west
                 is -X. `offset` is from the west or south interior corner to the opening. A door has no `sill`
    thickness    of the walls and the floor (optional)
    origin       the south-west interior corner, on the floor (optional)
    name         the prefix of the objects' names (optional)
"""

from mathutils import Vector

WALLS = {"south": (0, False), "north": (0, True), "west": (1, False), "east": (1, True)}  # its axis; on the far side


def compute_opening_corners(size, thickness, wall, offset, width, height, sill=0):
    if wall not in WALLS:
        raise ValueError(f"`wall` must be one of {list(WALLS)}, got {wall!r}")
    axis, is_far_side = WALLS[wall]
    if not (0 <= offset < offset + width <= size[axis] and 0 <= sill < sill + height <= size.z):
        raise ValueError(
            f"An opening must fit in the {wall} wall of {size[axis]:g} x {size.z:g}, "
            f"got `offset` {offset}, `width` {width}, `sill` {sill} and `height` {height}"
        )
    low, high = Vector((0, 0, sill)), Vector((0, 0, sill + height))
    low[axis], high[axis] = offset, offset + width
    low[1 - axis] = size[1 - axis] if is_far_side else -thickness
    high[1 - axis] = low[1 - axis] + thickness
    return low, high


def main(size, openings=(), thickness=0.2, origin=(0, 0, 0), name="Room"):
    size, origin, margin = Vector(size), Vector(origin), Vector((thickness, thickness, 0))
    cutouts = [(Vector(), size), *(compute_opening_corners(size, thickness, **opening) for opening in openings)]
    low, high = origin - margin, origin + size + margin
    floor = create_box(f"{name} Floor", low - Vector((0, 0, thickness)), (high.x, high.y, origin.z))
    walls = create_box(f"{name} Walls", low, high, parent=floor)
    for start, end in cutouts:
        apply_boolean(walls, create_box("Cutter", origin + start, origin + end))


main(**args)
