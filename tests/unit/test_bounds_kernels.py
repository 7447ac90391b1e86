"""The numpy kernels behind blender_bounds. Expected values are analytic, or come from transforming every point."""

import itertools
import math

import pytest

numpy = pytest.importorskip("numpy")
pytestmark = pytest.mark.version_independent

CUBE_POINTS = numpy.array(list(itertools.product((-1, 1), repeat=3)), "f4")


@pytest.fixture
def kernels(server_module):
    server_module.np = numpy
    return server_module


def build_matrix(translation=(0, 0, 0), scale=(1, 1, 1), z_angle=0):
    cosine = math.cos(z_angle)
    sine = math.sin(z_angle)
    matrix = numpy.eye(4)
    matrix[:3, :3] = numpy.array([[cosine, -sine, 0], [sine, cosine, 0], [0, 0, 1]]) * scale
    matrix[:3, 3] = translation
    return matrix


def build_random_matrices(generator, count):
    matrices = numpy.tile(numpy.eye(4), (count, 1, 1))
    matrices[:, :3] = generator.normal(size=(count, 3, 4))
    return matrices


def assert_close(actual, expected):
    assert numpy.shape(actual) == numpy.shape(expected)
    numpy.testing.assert_allclose(actual, expected, rtol=0, atol=1e-8)


def test_point_bounds_are_computed_per_axis(kernels):
    assert kernels.compute_point_bounds(numpy.array([[1, 5], [3, -2], [2, 0]])).tolist() == [[1, -2], [3, 5]]


def test_merge_ignores_empty_and_non_finite_boxes(kernels):
    finite = numpy.array([[[0, 0, 0], [1, 1, 1]], [[-2, 0.5, 3], [0, 0.75, 4]]])
    invalid = numpy.concatenate([kernels.create_empty_bounds(1), [[[-9, -9, -9], [9, 9, math.nan]]]])
    assert kernels.merge_bounds(numpy.concatenate([invalid, finite])).tolist() == [[-2, 0, 0], [1, 1, 4]]
    assert kernels.merge_bounds(invalid) is None


def test_serialized_bounds_have_size_and_center(kernels):
    fields = kernels.serialize_bounds(numpy.array([[[0, -1, 2], [4, 1, 2]]]))
    assert fields == {"min": [0, -1, 2], "max": [4, 1, 2], "size": [4, 2, 0], "center": [2, 0, 2]}
    assert kernels.serialize_bounds(kernels.create_empty_bounds(0)) == {"no_geometry": True}


def test_transformed_bounds_apply_rotation_and_negative_scale(kernels):
    matrices = numpy.array([build_matrix(z_angle=math.pi / 4), build_matrix((5, 0, 0), (-2, 1, 3))])
    extent = math.sqrt(2)
    expected = [[[-extent, -extent, -1], [extent, extent, 1]], [[3, -1, -3], [7, 1, 3]]]
    assert_close(kernels.compute_transformed_bounds(CUBE_POINTS[None], matrices), expected)


def test_transformed_bounds_use_float64_far_from_origin(kernels):
    half_size = 2**-10  # an eighth of the float32 step at 1e5
    boxes = kernels.compute_transformed_bounds(CUBE_POINTS[None] * half_size, build_matrix((1e5, 0, 0))[None])
    assert_close(boxes[0, :, 0], [1e5 - half_size, 1e5 + half_size])


def test_transformed_bounds_scale_radii_in_every_chunk(kernels):
    kernels.POINT_CHUNK_SIZE = 2
    points = numpy.array([[[0, 0, 0], [math.nan, 0, 0], [4, 2, 1]]])
    boxes = kernels.compute_transformed_bounds(points, build_matrix(scale=(2, 1, 4))[None], numpy.array([0.5, 9, 0.25]))
    assert_close(boxes, [[[-1, -0.5, -2], [8.5, 2.25, 5]]])


# The counts select one batch, pruning of points (over 1000 instances), and small batches (at least 4096 points).
@pytest.mark.parametrize(("point_count", "instance_count"), [(1, 2), (30, 100), (50, 20_000), (5000, 100)])
@pytest.mark.parametrize("has_radii", [False, True])
def test_instance_bounds_match_exhaustive_search(kernels, point_count, instance_count, has_radii):
    generator = numpy.random.default_rng(point_count)
    points = generator.normal(size=(point_count, 3)) * (1, 2, 5) + (3, 0, -1)
    radii = generator.uniform(size=point_count) if has_radii else numpy.zeros(point_count)
    matrices = build_random_matrices(generator, instance_count)
    # Equal row lengths and small translations give similar upper bounds, so that few instances are pruned early.
    matrices[:, :3, :3] /= numpy.linalg.norm(matrices[:, :3, :3], axis=2, keepdims=True) / 2
    points -= points.mean(0)
    mesh = kernels.MeshData(points)
    mesh.radii = radii if has_radii else None
    coordinates = matrices[:, :3, :3] @ points.T + matrices[:, :3, 3:]
    expected = [(coordinates - 2 * radii).min((0, 2)), (coordinates + 2 * radii).max((0, 2))]
    assert_close(kernels.compute_instance_bounds(mesh, matrices), expected)


def test_instance_bounds_ignore_nan_matrices(kernels):
    matrices = numpy.array([numpy.full((4, 4), math.nan), build_matrix((3, 0, 0))])
    assert_close(kernels.compute_instance_bounds(kernels.MeshData(CUBE_POINTS + 1), matrices), [[3, 0, 0], [5, 2, 2]])


def test_geometry_bounds_keep_object_order_across_batches(kernels):
    def instance_mesh(points, *x_positions):
        matrices = numpy.array([build_matrix((x, 0, 0)) for x in x_positions])
        return kernels.InstancedMesh(kernels.MeshData(points), matrices)

    large_points = numpy.tile(CUBE_POINTS, (200, 1))
    mesh_lists = [[instance_mesh(CUBE_POINTS, x)] for x in range(501)]
    mesh_lists += [[], [instance_mesh(large_points, -7), instance_mesh(CUBE_POINTS, 10, 20)]]
    boxes = kernels.compute_geometry_bounds([kernels.EvaluatedGeometry(numpy.eye(4), meshes) for meshes in mesh_lists])
    assert boxes[:, :, 0].tolist() == [*([x - 1, x + 1] for x in range(501)), [math.inf, -math.inf], [-8, 21]]


@pytest.mark.parametrize(("outer_count", "inner_count"), [(1, 3), (3, 1), (2, 3)])
def test_composed_matrices_are_ordered_by_outer_index(kernels, outer_count, inner_count):
    generator = numpy.random.default_rng(0)
    outer = build_random_matrices(generator, outer_count)
    inner = build_random_matrices(generator, inner_count)
    assert_close(kernels.compose_matrices(outer, inner), [left @ right for left in outer for right in inner])


def test_area_vector_follows_right_hand_rule(kernels):
    corners = numpy.array([[[0, 0, 0], [2, 0, 0], [0, 3, 0]], [[1, 0, 0], [0, 0, 1], [0, 1, 0]]])
    assert kernels.compute_area_vectors(corners).tolist() == [[0, 0, 3], [-0.5, -0.5, -0.5]]


def test_normalize_keeps_zero_vector(kernels):
    assert_close(kernels.normalize_vectors(numpy.array([[0.0, 3, 4], [0, 0, 0]])), [[0, 0.6, 0.8], [0, 0, 0]])
