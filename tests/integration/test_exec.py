"""blender_exec: results, output and script input."""

import random

import pytest
from support.images import PngImage, is_red
from support.scenes import BOX_SCENE_PRELUDE


def test_look_returns_an_image_of_the_change(headless_client):
    code = BOX_SCENE_PRELUDE + "add_box('Crate', ((0, 0, 0), (1, 1, 1)), color=(1, 0, 0))"
    headless_client.run_script(code, look=True)
    assert PngImage(headless_client.image).measure_coverage(is_red) > 0.05


def test_exit_status_zero_is_success(headless_client):
    response = headless_client.run_script("import sys\nbpy.ops.mesh.primitive_cone_add()\nsys.exit(0)")
    assert response["changes"]["added"] == ["Cone"]


def test_importer_and_exporter_progress_output_is_discarded(headless_client):
    code = "bpy.ops.export_scene.gltf(filepath='a.glb'); bpy.ops.import_scene.gltf(filepath='a.glb')"
    assert headless_client.run_script(code).keys() == {"changes", "files", "bounds"}


@pytest.mark.version_independent
def test_result_variable_takes_precedence_and_streams_are_separate(client):
    assert client.run_script("result = 0\n5") == {"result": 0}
    assert client.run_script("import sys; print('a'); print('b', file=sys.stderr)") == {
        "stdout": "a\n",
        "stderr": "b\n",
    }


def test_result_is_converted_to_json(client):
    expected_by_expression = {
        "bpy.data.objects['Cube']": {"type": "Object", "name": "Cube"},
        "bpy.data.meshes": [{"type": "Mesh", "name": "Cube"}],
        "Vector((0.1, 0.2))": [0.1, 0.2],
        "Quaternion()": [1, 0, 0, 0],
        "Matrix.Identity(2)": [[1, 0], [0, 1]],
        "bpy.data.objects['Cube'].bound_box": [
            [x, y, z * y] for x in (-1, 1) for y, z in ((-1, 1), (-1, -1), (1, 1), (1, -1))
        ],
        "bpy.data.objects['Cube'].color": [1, 1, 1, 1],
        "{(1, 2): {3}}": {"(1, 2)": [3]},
        "[float('nan'), -float('inf')]": ["nan", "-inf"],
        "'\\udc80'": "?",
        "__import__('numpy').eye(2, dtype='f4')": [[1, 0], [0, 1]],
        "(n for n in range(3))": [0, 1, 2],
        "b'ab'": "b'ab'",
    }
    assert client.eval_script(f"[{', '.join(expected_by_expression)}]") == list(expected_by_expression.values())
    assert client.eval_script("a = []; a.append(a); a") == ["<nested in itself, or too deeply>"]
    assert client.eval_script("obj = bpy.data.objects['Cube']; bpy.data.objects.remove(obj); [obj]") == ["<removed>"]
    assert client.eval_script("bpy.data.meshes[0].vertices[0]")["co"] == [1, 1, 1]


@pytest.mark.version_independent
def test_long_response_is_truncated_and_stored_in_last_output(client):
    response = client.run_script("print('start', 'x' * 10**6, 'end'); {'numbers': list(range(10**5)), 'scalar': 1}")
    returned_items = response["result"]["numbers"]
    assert returned_items and returned_items == list(range(len(returned_items))) and response["result"]["scalar"] == 1
    assert response["cut"]["result.numbers"] == f"{len(returned_items)} of 100000 shown"
    assert response["stdout"].startswith("start") and response["stdout"].endswith("end\n")
    assert "last_output" in response["cut"]["rest"]
    for start in (90_000, 93_000):  # reading a long slice must not overwrite last_output
        items = client.eval_script(f"last_output['result']['numbers'][{start}:][:3000]")
        assert items == list(range(start, start + 3000))
    assert client.eval_script("import itertools; itertools.count()")[:3] == [0, 1, 2]


def test_context_supports_viewport_and_edit_mode_operators(client):
    client.run_script("""
        bpy.data.objects['Cube'].location.x = 4
        bpy.context.view_layer.update()
        bpy.ops.view3d.snap_cursor_to_selected()
        bpy.ops.object.mode_set(mode='EDIT')
        bpy.ops.mesh.subdivide()
    """)
    assert client.eval_script("bpy.context.scene.cursor.location") == [4, 0, 0]
    state = client.call_tool("state", objects="Cube")
    assert (client.call_tool("state")["mode"], state["objects"]["Cube"]["evaluated"]["faces"]) == ("EDIT_MESH", 24)


def test_error_includes_script_frames_and_output(client):
    text = client.expect_script_error("def half(n):\n    return n / 0\nprint('so far')\nhalf(1)")
    for expected in ("line 4", "half(1)", "line 2, in half", "return n / 0", "ZeroDivisionError", "so far"):
        assert expected in text
    text = client.expect_script_error("a = 1\nb = (")
    assert "line 2" in text and "Nothing ran" in text
    assert "line 2, in <module>\n    1 / 0" in client.expect_script_error("a = '\u2028\x0c'\r\n1 / 0")


def test_binary_logging_and_oversized_output_is_captured(headless_client):
    code = "import sys; sys.stdout.reconfigure(encoding='utf-8'); print('é'); n = sys.stdout.buffer.write(b'raw')"
    assert headless_client.run_script(code)["stdout"] == "é\nraw"
    for message in ("first", "second"):  # the second call reuses the logging handler of the first
        assert (
            headless_client.run_script(f"import logging; logging.warning('{message}')")["stderr"]
            == f"WARNING:root:{message}\n"
        )
    response = headless_client.run_script("for n in range(30): print(n, 'x' * 10**6)\nprint('end')")
    assert response["stdout"].startswith("0 x") and response["stdout"].endswith("x\nend\n")
    total_bytes = sum(len(f"{n} \n") + 10**6 for n in range(30)) + len("end\n")
    assert response["cut"]["stdout"].endswith(f" of {total_bytes} shown")


def test_guarded_operator_supports_introspection(headless_client):
    for code in ("print(op.__doc__)", "print(repr(op))"):
        assert "segments" in headless_client.run_script("op = bpy.ops.mesh.bevel; " + code)["stdout"], code
    assert headless_client.eval_script("'poll' in dir(bpy.ops.mesh.bevel)")


def test_operator_keywords_do_not_collide_with_guard_parameters(client):
    client.run_script("bpy.ops.image.new(name='Wood', width=4, height=4); bpy.ops.collection.create(name='Kit')")
    assert client.eval_script("['Wood' in bpy.data.images, 'Kit' in bpy.data.collections]") == [True, True]
    assert "unrecognized" in client.expect_script_error("bpy.ops.object.add(operator=2)")


@pytest.mark.version_independent
def test_script_file_with_bom_crlf_and_non_ascii_name_runs(client, tmp_path):
    (path := tmp_path / "my scrïpt.py").write_bytes("\ufeff\r\nword = 'é'\r\n\r\nword * args['n']\r\n".encode())
    assert client.call_tool("exec", path=str(path), args={"n": 2}) == {"result": "éé"}
    assert f'"{path}", line 4' in client.expect_tool_error("exec", path=str(path))
    assert "No such file" in client.expect_tool_error("exec", path=str(tmp_path / "none.py"))


@pytest.mark.version_independent
def test_invalid_arguments_are_rejected(headless_client):
    assert "either `code` or `path`, got neither" in headless_client.expect_tool_error("exec")
    assert "either `code` or `path`, got both" in headless_client.expect_script_error("1", path="script.py")
    assert "`timeout` must be greater than 0 seconds, got 0" in headless_client.expect_script_error("1", timeout=0)


@pytest.mark.version_independent
def test_one_megabyte_script_runs(client):
    text = random.Random(1).randbytes(2**19).hex()
    assert client.eval_script(f"text = '{text}'\n[len(text), text[-8:]]") == [2**20, text[-8:]]
