"""The numpy kernels of blender_check and blender_look, against values that follow from geometry."""

import itertools
import math
import types
from unittest import mock

import pytest
from support.server_import import import_server

np = pytest.importorskip("numpy")
pytestmark = pytest.mark.version_independent

UNIT_TRIANGLE = [[0, 0, 0], [1, 0, 0], [0, 1, 0]]
QUAD_TRIANGLES = np.array([[0, 1, 2], [0, 2, 3]])
UNIT_BOUNDS = np.array([[0.0, 0, 0], [1, 1, 1]])


@pytest.fixture(scope="module")
def kernels():
    """The server module with numpy. The kernels are pure, so all tests share one import."""
    module = import_server()
    module.np = np
    return module


def as_batch(*items):
    return np.array(items, float)


def create_quad(left, bottom, right, top, depth=0):
    """Return the clip-space corners of a rectangle, for QUAD_TRIANGLES."""
    return as_batch(*([x, y, depth, 1] for x, y in ((left, bottom), (right, bottom), (right, top), (left, top))))


def rasterize(kernels, clip_points, triangles, size=(8, 8)):
    return kernels.rasterize_triangles(clip_points, np.array(triangles), size, lambda: None)


def create_cube_geometry(kernels, matrix):
    """Return the evaluated geometry of the unit cube, with outward normals, under `matrix`."""
    faces = np.array([[0, 1, 3, 2], [4, 6, 7, 5], [0, 4, 5, 1], [2, 3, 7, 6], [0, 2, 6, 4], [1, 5, 7, 3]])
    points = as_batch(*itertools.product((0, 1), repeat=3))
    mesh = types.SimpleNamespace(points=points, triangles=faces[:, QUAD_TRIANGLES].reshape(-1, 3))
    return kernels.EvaluatedGeometry(matrix, [kernels.InstancedMesh(mesh, matrix[None])])


# Rasterization


def test_expand_run_lengths_skips_empty_runs(kernels):
    run_indices, offsets = kernels.expand_run_lengths(np.array([2, 0, 3]))
    assert run_indices.tolist() == [0, 0, 2, 2, 2]
    assert offsets.tolist() == [0, 1, 0, 1, 2]


@pytest.mark.parametrize("winding", [1, -1])
def test_rasterized_quad_covers_the_pixel_centers_inside_it(kernels, winding):
    depths, indices = rasterize(kernels, create_quad(-0.5, -1, 1, 0, depth=0.25), QUAD_TRIANGLES[:, ::winding], (8, 4))
    expected_mask = np.zeros((4, 8), bool)
    expected_mask[:2, 2:] = True
    assert (indices >= 0).tolist() == expected_mask.tolist()
    assert depths == pytest.approx(np.where(expected_mask, 0.25, np.inf))


@pytest.mark.parametrize("order", [1, -1])
def test_nearest_triangle_wins_in_either_order(kernels, order):
    clip_points = np.concatenate([create_quad(-1, -1, 1, 1, depth=0.5), create_quad(-1, -1, 0, 1, depth=-0.5)])
    triangles = np.concatenate([QUAD_TRIANGLES, QUAD_TRIANGLES + 4])[::order]
    depths, indices = rasterize(kernels, clip_points, triangles)
    assert depths == pytest.approx(np.tile([-0.5] * 4 + [0.5] * 4, (8, 1)))
    assert (triangles[indices, 0] == 4).tolist() == [[True] * 4 + [False] * 4] * 8


def test_rasterizer_clips_at_the_near_and_far_planes(kernels):
    clip_points = create_quad(-1, -1, 1, 1)
    clip_points[:, 2] = 2 * clip_points[:, 0]
    depths, _ = rasterize(kernels, clip_points, QUAD_TRIANGLES)
    assert depths == pytest.approx(np.tile([np.inf, np.inf, -0.75, -0.25, 0.25, 0.75, np.inf, np.inf], (8, 1)))


def test_floor_that_extends_behind_the_camera_fills_the_lower_half(kernels):
    clip_points = as_batch(*([x, -1, 0, w] for x, w in ((-100, -100), (100, -100), (100, 100), (-100, 100))))
    _, indices = rasterize(kernels, clip_points, QUAD_TRIANGLES)
    assert (indices >= 0).tolist() == [[True] * 8] * 4 + [[False] * 8] * 4


def test_degenerate_and_non_finite_triangles_cover_nothing(kernels):
    clip_points = as_batch([-1, -1, 0, 1], [1, 1, 0, 1], [0, 0, 0, 1], [np.nan, 1, 0, 1])
    _, indices = rasterize(kernels, clip_points, [[0, 1, 2], [0, 1, 3]])
    assert indices.tolist() == [[-1] * 8] * 8


def test_rasterized_line_has_no_gaps(kernels):
    ((x, y, _),) = kernels.rasterize_lines(as_batch([[-3, 0.1, 0, 1], [3, 0.1, 0, 1]]), (8, 8))
    assert set(zip(x.tolist(), y.tolist())) == {(column, 4) for column in range(8)}


# Distance


@pytest.mark.parametrize(
    ("triangle", "downward", "expected_distance", "expected_midpoint"),
    [
        pytest.param([[0.2, 0.3, 2], [0, 0, 5], [1, 0, 5]], False, 2, [0.2, 0.3, 1], id="vertex-face"),
        pytest.param([[0.5, -1, -1], [0.5, -1, 1], [0.5, -3, 0]], False, 1, [0.5, -0.5, 0], id="edge-edge"),
        pytest.param([[4, 0, 4], [5, 0, 4], [4, 0, 5]], False, 5, [2.5, 0, 2], id="vertex-vertex"),
        pytest.param([[0.2, 0.3, 2]] * 3, False, 2, [0.2, 0.3, 1], id="degenerate"),
        pytest.param([[-1, -1, 0], [3, -1, 4], [-1, 3, 0]], True, 1, None, id="downward-from-slope"),
        pytest.param([[4, 0, 4], [5, 0, 4], [4, 1, 4]], True, math.inf, None, id="downward-beside"),
        pytest.param([[0, 0, -1], [1, 0, -1], [0, 1, -1]], True, math.inf, None, id="downward-below"),
    ],
)
def test_triangle_separation(kernels, triangle, downward, expected_distance, expected_midpoint):
    distance, midpoint = kernels.compute_triangle_separation(as_batch(triangle), as_batch(UNIT_TRIANGLE), downward)
    assert distance == pytest.approx(expected_distance)
    if expected_midpoint:
        assert midpoint == pytest.approx(expected_midpoint)
    if not downward:
        swapped = kernels.compute_triangle_separation(as_batch(UNIT_TRIANGLE), as_batch(triangle), downward)
        assert swapped.distance == pytest.approx(expected_distance)


@pytest.mark.parametrize(
    ("point", "expected_distance"),
    [([0.2, 0.2, -3], 3), ([0.5, -3, 4], 5), ([1, 1, 0], math.sqrt(0.5)), ([-3, -4, 0], 5)],
)
def test_point_distance_to_face_edge_and_vertex(kernels, point, expected_distance):
    (distance,) = kernels.compute_point_distances(np.array([point]), as_batch(UNIT_TRIANGLE), as_batch([0, 0, 1]))
    assert distance == pytest.approx(expected_distance)


# Connected components


def test_components_are_labeled_by_their_lowest_node(kernels):
    edges = np.array([[5, 3], [6, 1], [3, 6], [2, 4], [4, 4]])
    assert kernels.label_connected_components(8, edges).tolist() == [0, 1, 2, 1, 2, 1, 1, 7]
    assert kernels.label_connected_components(2, np.empty((0, 2), int)).tolist() == [0, 1]


def test_shuffled_path_is_one_component(kernels):
    nodes = np.random.default_rng(0).permutation(1000)
    assert kernels.label_connected_components(1000, np.column_stack([nodes[:-1], nodes[1:]])).tolist() == [0] * 1000


def test_welding_merges_only_coincident_boundary_vertices(kernels):
    vertices = as_batch([0, 0, 0], [1, 0, 0], [1e-17, 0, 0], [1, 1e-3, 0], [0, 0, 0])
    representatives = kernels.weld_seam_vertices(vertices, np.array([[0, 1], [2, 3]])).tolist()
    assert representatives in ([0, 1, 0, 3, 4], [2, 1, 2, 3, 4])


# Clipping


def test_lines_are_clipped_to_the_frustum(kernels):
    lines = as_batch([[-3, 0, 0, 1], [3, 0, 0, 1]], [[2, 0, 0, 1], [2, 1, 0, 1]], [[0, 0, -4, 2], [1, 0, 0, 2]])
    starts, ends = kernels.clip_lines_to_frustum(lines)
    assert starts == pytest.approx(as_batch([-1, 0, 0], [0.25, 0, -1]))
    assert ends == pytest.approx(as_batch([1, 0, 0], [0.5, 0, 0]))


@pytest.mark.parametrize(
    ("offset", "expected_area", "expected_centroid"),
    [
        ([0, 0, 0], 0.5, [1 / 3, 1 / 3, 0]),
        ([0.5, 0, 0], 0.125, [2 / 3, 1 / 6, 0]),
        ([-0.25, -0.25, 0], 0.125, [1 / 6, 1 / 6, 0]),
        ([1, 0, 0], 0, None),
        ([3, 3, 0], 0, None),
    ],
)
def test_overlap_area_of_translated_triangles(kernels, offset, expected_area, expected_centroid):
    triangle = as_batch(UNIT_TRIANGLE)
    areas, centroids = kernels.compute_overlap_areas(triangle + offset, triangle, as_batch([0, 0, 1]))
    assert areas == pytest.approx([expected_area])
    if expected_centroid:
        assert centroids[0] == pytest.approx(expected_centroid)


def test_overlap_areas_keep_their_rows_when_disjoint_pairs_are_skipped(kernels):
    faces = as_batch(*[UNIT_TRIANGLE] * 4)
    offsets = as_batch([3, 3, 0], [0.5, 0, 0], [-1, 0, 0], [0, 0, 0])
    areas, centroids = kernels.compute_overlap_areas(faces + offsets[:, None], faces, as_batch(*[[0, 0, 1]] * 4))
    assert areas == pytest.approx([0, 0.125, 0, 0.5])
    assert centroids[[1, 3]] == pytest.approx(as_batch([2 / 3, 1 / 6, 0], [1 / 3, 1 / 3, 0]))


def test_triangle_collapsed_to_a_point_overlaps_nothing(kernels):
    collapsed = as_batch([[0.25, 0.25, 0]] * 3)
    areas, _ = kernels.compute_overlap_areas(as_batch(UNIT_TRIANGLE), collapsed, as_batch([0, 0, 1]))
    assert areas.tolist() == [0]


@pytest.mark.parametrize(("margin", "expected"), [(0, [True, True, False, False]), (0.02, [True, True, True, False])])
def test_triangle_is_outside_an_edge_within_the_margin(kernels, margin, expected):
    faces = 10 * as_batch(*[UNIT_TRIANGLE] * 4)
    offsets = as_batch(*([x, 0, 0] for x in (-11, -10, -9.99, -9.9)))
    normals = as_batch(*[[0, 0, 1]] * 4)
    assert kernels.is_outside_an_edge(faces + offsets[:, None], faces, normals, margin).tolist() == expected


def test_only_entering_edges_intersect_a_triangle(kernels):
    corners = as_batch([[0.25, 0.25, 1], [0.25, 0.25, -3], [0.5, 0.25, 1]], [[2, 2, 1], [2, 2, -3], [3, 2, 1]])
    faces = as_batch(UNIT_TRIANGLE, UNIT_TRIANGLE)
    intersections = kernels.intersect_edges_with_triangles(corners, faces, as_batch([0, 0, 1, 0], [0, 0, 1, 0]))
    assert intersections.points == pytest.approx(as_batch([0.25, 0.25, 0]))
    assert intersections.depths.tolist() == [3]


@pytest.mark.parametrize("x_scale", [1, -1])
@pytest.mark.parametrize(("removed_side", "expected_area"), [(1, 2), (-1, 4)])
def test_sliced_cube_has_the_remaining_area_and_an_oriented_outline(kernels, x_scale, removed_side, expected_area):
    mesh = kernels.TriangleMesh.from_geometries({"Cube": create_cube_geometry(kernels, np.diag([x_scale, 1.0, 1, 1]))})
    sliced_mesh, outline, _ = mesh.slice_by_plane(kernels.SectionPlane(2, 0.25), removed_side)
    area_vectors = kernels.compute_area_vectors(sliced_mesh.vertices[sliced_mesh.triangles])
    assert np.linalg.norm(area_vectors, axis=1).sum() == pytest.approx(expected_area)
    assert outline[..., 2] == pytest.approx(np.full((8, 2), 0.25))
    enclosed_area = np.cross(outline[:, 0], outline[:, 1])[:, 2].sum() / 2
    assert enclosed_area == pytest.approx(removed_side)


# Surface queries


def test_intersecting_triangles_are_queried_from_the_second_tree_and_sorted_by_the_first(kernels):
    small_bvh = object()
    large_bvh = types.SimpleNamespace(overlap={small_bvh: [(7, 2), (9, 0), (5, 2)]}.get)
    assert kernels.find_intersecting_triangles(small_bvh, large_bvh).tolist() == [[0, 9], [2, 5], [2, 7]]


@pytest.mark.parametrize(("slab_thickness", "expected_heights"), [(1, [-0.5]), (4, [-1.5, -3])])
def test_entering_edge_is_sampled_only_inside_the_solid(kernels, slab_thickness, expected_heights):
    def create_surface(corners):
        mesh = kernels.ShellMesh(as_batch(*corners), np.array([[0, 1, 2]]), np.zeros(1, int))
        with mock.patch.object(kernels, "get_meters_per_unit", return_value=1):
            return kernels.Surface(kernels.compute_point_bounds(mesh.vertices), True, lambda: mesh)

    def cast_ray_to_slab_bottom(origin, direction, max_distance):
        distance = (-slab_thickness - origin[2]) / direction[2]
        return None, None, None, distance if distance <= max_distance else None

    spike = create_surface([[0.25, 0.25, 1], [0.25, 0.25, -3], [0.5, 0.25, 1]])
    slab = create_surface(UNIT_TRIANGLE)
    slab.bvh = types.SimpleNamespace(ray_cast=cast_ray_to_slab_bottom)
    points = kernels.sample_entering_edges(spike, slab, np.array([[0, 0]]), 8)
    assert points == pytest.approx(as_batch(*([0.25, 0.25, z] for z in expected_heights)))


# Bounding boxes


@pytest.mark.parametrize(
    ("offset", "expected_distance", "expected_downward_distance", "expected_overlap"),
    [
        ([0.75, 0.5, 0], 0, 0, 0.25),
        ([0, 0, 3], 2, 2, -2),
        ([0, 0, -3], 2, math.inf, -2),
        ([4, 0, 5], 5, math.inf, -4),
    ],
)
def test_bounds_distance_and_overlap(kernels, offset, expected_distance, expected_downward_distance, expected_overlap):
    bounds = UNIT_BOUNDS + offset
    assert kernels.compute_bounds_distance(bounds, UNIT_BOUNDS) == expected_distance
    assert kernels.compute_bounds_distance(bounds, UNIT_BOUNDS, downward=True) == expected_downward_distance
    assert kernels.compute_bounds_overlap(bounds, UNIT_BOUNDS) == expected_overlap


def test_triangle_bounds_are_column_major(kernels):
    bounds = kernels.compute_triangle_bounds(as_batch(UNIT_TRIANGLE, [[5, 2, 9], [4, 3, 7], [6, 1, 8]]))
    assert bounds.tolist() == [[[0, 0, 0], [1, 1, 0]], [[4, 1, 7], [6, 3, 9]]]
    assert bounds.flags.f_contiguous


def test_bounds_intersection(kernels):
    intersection = kernels.intersect_bounds(UNIT_BOUNDS, UNIT_BOUNDS + [0.5, -0.25, 0])
    assert intersection.tolist() == [[0.5, 0, 0], [1, 0.75, 1]]


@pytest.mark.parametrize(("margin", "expected_pairs"), [(0, [(0, 1)]), (-0.01, []), (0.25, [(0, 1), (1, 2)])])
def test_overlapping_bounds_include_contact_and_margins(kernels, margin, expected_pairs):
    bounds = as_batch(*(UNIT_BOUNDS + [x, 0, 0] for x in (0, 1, 2.5)))
    assert kernels.find_overlapping_bounds(bounds, np.full(3, margin)) == expected_pairs


def test_box_tree_yields_each_pair_once_across_batches(kernels):
    tree = kernels.BoxTree(as_batch(*[UNIT_BOUNDS] * 300))
    batches = [300 * i + j for i, j in tree.iterate_pairs_within(tree, lambda: 1e-30)]
    assert max(map(len, batches)) == kernels.LEAF_BATCH_SIZE
    assert np.array_equal(np.sort(np.concatenate(batches)), np.arange(300 * 300))


@pytest.mark.parametrize("box_count", [2, 17, 500])
def test_box_tree_matches_brute_force(kernels, box_count):
    low = np.random.default_rng(box_count).random((box_count, 3)) * box_count ** (1 / 3) / 2
    high = low + 1
    is_overlapping = ((low[:, None] <= high) & (high[:, None] >= low)).all(2)
    expected_pairs = list(map(tuple, np.argwhere(np.triu(is_overlapping, 1)).tolist()))
    assert expected_pairs
    assert kernels.find_overlapping_bounds(np.stack([low, high], axis=1), np.zeros(box_count)) == expected_pairs
