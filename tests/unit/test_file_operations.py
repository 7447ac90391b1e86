"""File operations, child process messages, and argument validation."""

import io
import os
import stat
import types

import pytest

pytestmark = pytest.mark.version_independent
requires_posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions and symbolic links")


@pytest.fixture
def data_directory(server_module, tmp_path):
    """The server's DATA_DIRECTORY, which does not exist yet."""
    server_module.DATA_DIRECTORY = str(tmp_path / "data")
    return tmp_path / "data"


def get_permissions(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_atomic_write_replaces_content_only_at_the_end(server_module, tmp_path):
    path = tmp_path / "file"
    path.write_bytes(b"old")
    with server_module.open_atomic(str(path)) as file:
        file.write(b"new")
        file.flush()
        assert path.read_bytes() == b"old"
    assert path.read_bytes() == b"new"
    assert os.listdir(tmp_path) == ["file"]


def test_failed_atomic_write_keeps_old_content_and_leaves_no_draft(server_module, tmp_path):
    path = tmp_path / "file"
    path.write_bytes(b"old")
    with pytest.raises(ValueError), server_module.open_atomic(str(path)) as file:
        file.write(b"new")
        raise ValueError
    assert path.read_bytes() == b"old"
    assert os.listdir(tmp_path) == ["file"]


@requires_posix
def test_new_file_and_its_directories_are_private(server_module, data_directory):
    path = data_directory / "sessions" / "file"
    server_module.write_file(str(path), b"new")
    assert [get_permissions(item) for item in (data_directory, path.parent, path)] == [0o700, 0o700, 0o600]


@requires_posix
def test_atomic_write_preserves_symbolic_link_and_permissions(server_module, tmp_path):
    target = tmp_path / "target"
    target.write_bytes(b"old")
    target.chmod(0o640)
    link = tmp_path / "link"
    link.symlink_to(target)
    server_module.write_file(str(link), b"new")
    assert link.is_symlink()
    assert target.read_bytes() == b"new"
    assert get_permissions(target) == 0o640


def test_read_json_file_returns_none_for_missing_or_invalid_file(server_module, tmp_path):
    path = str(tmp_path / "file.json")
    assert server_module.read_json_file(path) is None
    server_module.write_json_file(path, {"key": [1]})
    assert server_module.read_json_file(path) == {"key": [1]}
    server_module.write_file(path, b'{"key"')
    assert server_module.read_json_file(path) is None


@pytest.mark.parametrize("relative_path", ["other", "data-sibling", "data/../other", "data", "data/"])
def test_remove_path_refuses_paths_not_below_the_data_directory(server_module, data_directory, tmp_path, relative_path):
    for name in ("data", "data-sibling", "other"):
        (tmp_path / name).mkdir()
    with pytest.raises(PermissionError, match="was not deleted"):
        server_module.remove_path(os.path.join(tmp_path, relative_path))
    assert sorted(os.listdir(tmp_path)) == ["data", "data-sibling", "other"]


def test_remove_path_deletes_files_and_directories_and_ignores_missing_ones(server_module, data_directory):
    for name in ("file", "directory/file", "retained"):
        server_module.write_file(str(data_directory / name), b"")
    for name in ("file", "directory", "missing"):
        server_module.remove_path(str(data_directory / name))
    assert os.listdir(data_directory) == ["retained"]


def test_temporary_directory_is_removed_and_deregistered(server_module, data_directory, tmp_path):
    with server_module.temporary_directory(str(tmp_path)) as path:
        server_module.write_file(os.path.join(path, "file"), b"")
    assert os.listdir(tmp_path) == []
    with pytest.raises(PermissionError):
        server_module.remove_path(path)


@pytest.mark.parametrize(
    ("max_count", "max_bytes", "protected_names", "expected_names"),
    [
        (4, 100, "", "abcd"),
        (2, 100, "", "ab"),
        (4, 60, "", "abd"),
        (2, 100, "d", "ad"),
        (0, 0, "bc", "bc"),
    ],
    ids=["at both limits", "count", "size", "protected paths count", "protected paths exceed limits"],
)
def test_evict_paths(server_module, data_directory, max_count, max_bytes, protected_names, expected_names):
    for name, size in {"a": 10, "b": 30, "c/first": 20, "c/second": 20, "d": 20}.items():
        server_module.write_file(str(data_directory / name), bytes(size))
    paths = [str(data_directory / name) for name in ("missing", *"abcd")]
    server_module.evict_paths(paths, max_count, max_bytes, [str(data_directory / name) for name in protected_names])
    assert sorted(os.listdir(data_directory)) == list(expected_names)


def test_file_lock_is_exclusive_until_closed(server_module, tmp_path):
    path = str(tmp_path / "lock")
    with server_module.try_lock_file(path):
        assert server_module.try_lock_file(path) is None
    with server_module.try_lock_file(path) as file:
        assert not file.closed


def encode_child_message(server_module, response, is_final):
    """Return the bytes that a child process writes for `response`."""
    channel = types.SimpleNamespace(output=io.BytesIO())
    server_module.ParentChannel.send_response(channel, response, is_final)
    return channel.output.getvalue()


def test_child_message_round_trip_after_unterminated_output(server_module):
    response = server_module.RpcResponse(
        server_module.ToolResult({"text": "é\n"}, warnings=["warning"]),
        outcome=server_module.Outcome.PARTIAL,
        known_identity=server_module.BlenderIdentity("id", 1, "a.blend", True, "recovery"),
    )
    output = b"Blender's startup output" + encode_child_message(server_module, response, True)
    startup_line, message_line = io.BytesIO(output)
    assert server_module.parse_child_message(startup_line) is None
    assert server_module.parse_child_message(message_line[:-1]) is None
    message = server_module.parse_child_message(message_line)
    assert message == (response, True)
    assert message.response.outcome is server_module.Outcome.PARTIAL
    assert message.response.known_identity.filepath == "a.blend"


def test_worker_reads_each_message_once_and_reports_a_missing_final_message(server_module, tmp_path):
    server_module.bpy = types.SimpleNamespace(app=types.SimpleNamespace(tempdir=str(tmp_path)))
    worker = server_module.Worker()
    update = encode_child_message(
        server_module, server_module.RpcResponse(server_module.ToolResult({"frame": 1})), False
    )
    with server_module.open_for_append(worker.output_path) as output:
        output.write(update + update[:30])
        assert worker.read_updates() == [{"frame": 1}]
        output.write(update[30:])
        assert worker.read_updates() == [{"frame": 1}]
        assert "crashed" in worker.get_response().error
        output.write(encode_child_message(server_module, server_module.RpcResponse.from_error("Failed."), True))
        assert worker.get_response().error == "Failed."
    worker.close()
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("value", [63, 1501, float("nan")])
def test_check_range_accepts_its_bounds_and_reports_other_values(server_module, value):
    server_module.check_range("size", 64, 64, 1500)
    server_module.check_range("size", 1500, 64, 1500)
    with pytest.raises(server_module.ToolError) as raised:
        server_module.check_range("size", value, 64, 1500, "pixels")
    assert str(raised.value) == f"Nothing ran: `size` must be between 64 and 1,500 pixels, got {value}."


def test_parse_frame_ranges_expands_and_deduplicates(server_module):
    assert server_module.parse_frame_ranges(["5", " 3 - 6 ", "-2..-1"], 7) == [5, 3, 4, 6, -2, -1]


@pytest.mark.parametrize(
    ("frames", "expected_message"),
    [(["1.5"], "got '1.5'"), (["9-3"], "ascending range.* got '9-3'"), (["1-6", "11-15"], "at most 10 frames, got 11")],
)
def test_parse_frame_ranges_reports_the_invalid_value(server_module, frames, expected_message):
    with pytest.raises(server_module.ToolError, match=f"Nothing ran: .*`frames`.*{expected_message}"):
        server_module.parse_frame_ranges(frames, 10)


def test_collection_checksum_includes_properties_without_bulk_access(server_module):
    def reject_bulk_read(*_):
        raise RuntimeError

    server_module.read_property_array = reject_bulk_read
    server_module.get_property_layout = lambda _: types.SimpleNamespace(numeric=[("weight", "f4", 1)])
    first, equal, different = (
        server_module.compute_collection_checksum([types.SimpleNamespace(bl_rna=None, weight=weight)])
        for weight in (0.5, 0.5, 0.25)
    )
    assert first == equal != different
