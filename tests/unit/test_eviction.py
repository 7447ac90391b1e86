"""Pruning and eviction of recovery copies."""

import os
import time
import types

import pytest

pytestmark = pytest.mark.version_independent


@pytest.fixture
def create_copy(server_module, tmp_path):
    """Function that creates a file in a temporary recovery directory, and returns its path."""
    server_module.DATA_DIRECTORY = server_module.RECOVERY_DIRECTORY = str(tmp_path)
    server_module.bpy = types.SimpleNamespace(data=types.SimpleNamespace(filepath=""))

    def create_file(age_seconds, session="a", size=1):
        path = tmp_path / f"scene.{age_seconds}.hash.instance.{session}.blend"
        path.write_bytes(bytes(size))
        os.utime(path, (time.time() - age_seconds,) * 2)
        return str(path)

    return create_file


def list_ages(directory):
    return sorted(int(path.name.split(".")[1]) for path in directory.iterdir())


def test_pruning_keeps_newest_open_file_and_oldest_per_doubling_of_age(server_module, create_copy, tmp_path):
    paths = {age: create_copy(age) for age in (1, 25, 30, 45, 60, 70, 90, 100, 150)}
    server_module.bpy.data.filepath = paths[90]
    server_module.prune_recovery_copies(list(paths.values()))
    assert list_ages(tmp_path) == [1, 30, 70, 90, 150]


def test_pruning_tolerates_a_concurrently_deleted_copy(server_module, create_copy, tmp_path):
    paths = [create_copy(age) for age in (1, 25, 28, 30)]
    os.remove(paths[2])
    server_module.prune_recovery_copies(paths)
    assert list_ages(tmp_path) == [1, 30]


def test_last_copy_of_each_session_outranks_newer_copies(server_module, create_copy, tmp_path):
    server_module.MAX_RECOVERY_FILES = 3
    paths = [create_copy(age) for age in (1, 2, 3)]
    create_copy(100, session="b")
    create_copy(200, session="b")
    server_module.evict_recovery_copies(paths[0])
    assert list_ages(tmp_path) == [1, 2, 100]


@pytest.mark.parametrize(("max_stored_files", "expected_ages"), [(500, [1, 2, 3, 4, 5]), (4, [1, 2, 3, 4])])
def test_last_copies_are_limited_only_by_max_stored_files(
    server_module, create_copy, tmp_path, max_stored_files, expected_ages
):
    server_module.MAX_RECOVERY_FILES = 2
    server_module.MAX_STORED_FILES = max_stored_files
    paths = [create_copy(age, session=age) for age in range(1, 6)]
    server_module.evict_recovery_copies(paths[0])
    assert list_ages(tmp_path) == expected_ages


def test_size_limit_spares_newest_copy_and_open_file(server_module, create_copy, tmp_path):
    server_module.MAX_DIRECTORY_BYTES = 10
    paths = [create_copy(age, size=20) for age in (1, 2, 3)]
    server_module.bpy.data.filepath = paths[2]
    server_module.evict_recovery_copies(paths[0])
    assert list_ages(tmp_path) == [1, 3]


def test_blend_files_are_listed_newest_first(server_module, create_copy, tmp_path):
    paths = {age: create_copy(age) for age in (20, 3, 100)}
    create_copy(1, session="b")
    assert server_module.list_blend_files(str(tmp_path), "*.a") == [paths[3], paths[20], paths[100]]


def test_evict_oldest_entries_uses_insertion_order(server_module):
    cache = {"c": 1, "a": 2, "b": 3}
    server_module.evict_oldest_entries(cache, 2)
    assert cache == {"a": 2, "b": 3}
