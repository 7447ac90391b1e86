"""blender_generate with a mock of the fal.ai queue."""

import contextlib
import json
import os
import subprocess
import sys

import pytest
from support.client import run_command
from support.mock_services import MockFalQueue, MockHttpServer, start_generation

API_SECRET = "test-secret"
API_KEY = f"id:{API_SECRET}"
MODEL = "fal-ai/hunyuan-3d/v3.1/pro/text-to-3d"


@contextlib.contextmanager
def open_mock_queue(glb_data, certificate=None):
    with (
        contextlib.closing(MockHttpServer()) as file_server,
        contextlib.closing(MockFalQueue(MODEL, API_KEY, file_server, glb_data, certificate)) as queue,
    ):
        yield queue


@pytest.fixture
def fal_queue(asset_directory):
    with open_mock_queue((asset_directory / "crate.glb").read_bytes()) as queue:
        yield queue


@pytest.fixture
def start_fal_client(start_client, headless_options, fal_queue):
    """Factory for a headless client whose server uses the `fal_queue` mock."""

    def start(*options, api_key=API_KEY):
        variables = {"FAL_KEY": api_key, "BLENDER_MCP_FAL": fal_queue.base_url, "no_proxy": "*"}
        return start_client(*headless_options, *options, **variables)

    return start


def list_tool_names(client):
    return [tool["name"] for tool in client.call_method("tools/list")["result"]["tools"]]


def test_model_is_generated_once_and_api_key_is_not_leaked(start_fal_client, fal_queue, headless_options, tmp_path):
    client = start_fal_client("--record", "recording.jsonl")
    result = client.call_tool("generate", prompt="a crate", size=4, location=[0, 0, 0])
    assert result["bounds"]["size"] == [1, 2, 4]
    assert os.path.exists(result["file"])
    assert client.eval_script("import os; 'FAL_KEY' in os.environ") is False
    client.close()
    assert start_fal_client().call_tool("generate", prompt="a crate")["reused"]
    assert run_command(tmp_path, *headless_options, "replay", "recording.jsonl").returncode == 0
    assert fal_queue.submissions == [{"prompt": "a crate"}]
    assert [request.headers.get("Authorization") for request in fal_queue.file_server.requests] == [None]
    written_paths = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert {"recording.jsonl", "request.json"} <= {path.name for path in written_paths}
    assert not [path for path in written_paths if API_SECRET.encode() in path.read_bytes()]


def test_request_is_resubmitted_only_after_a_rejection(start_fal_client, fal_queue):
    assert "HTTP 401" in start_fal_client(api_key="invalid").expect_tool_error("generate", prompt="a")
    fal_queue.is_complete = False
    killed_client = start_fal_client("--wait", 1)
    killed_client.wait_for_job(killed_client.call_tool("state"))
    assert start_generation(killed_client, "queue_position", prompt="a")["queue_position"] == 2
    killed_client.process.kill()
    fal_queue.is_complete = True
    client = start_fal_client()
    assert client.call_tool("generate", prompt="a")["bounds"]

    fal_queue.routes["/" + MODEL] = lambda request: None  # the response is lost
    assert "may have been accepted and charged" in client.expect_tool_error("generate", prompt="b")
    assert "was submitted before" in client.expect_tool_error("generate", prompt="b")
    assert [inputs["prompt"] for inputs in fal_queue.submissions] == ["a", "a", "b"]  # the first was rejected


@pytest.mark.version_independent
def test_cancelled_request_is_resubmitted_only_if_the_queue_removed_it(start_fal_client, fal_queue):
    client = start_fal_client("--wait", 1)
    client.wait_for_job(client.call_tool("state"))
    for status_code, status, expected_count in [(202, "CANCELLATION_REQUESTED", 1), (200, "OK", 2)]:
        fal_queue.routes[fal_queue.request_path + "/cancel"] = status_code, {"status": status}, {}
        fal_queue.is_complete = False
        job_id = start_generation(client, "queue_position", prompt=status)["job"]
        text = client.expect_tool_error("job", job=job_id, cancel=True)
        assert fal_queue.requests[-1].method == "PUT"
        assert ("may still complete and charge" in text) == (status != "OK")
        fal_queue.is_complete = True
        assert client.wait_for_job(client.call_tool("generate", prompt=status))["bounds"]
        assert fal_queue.submissions.count({"prompt": status}) == expected_count


@pytest.mark.version_independent
def test_request_is_released_only_if_it_has_no_result(start_fal_client, fal_queue):
    client = start_fal_client()
    result_path = fal_queue.request_path
    for index, (routes, path, response, is_released) in enumerate(
        [
            (fal_queue.routes, result_path, (422, {"detail": [{"msg": "no subject"}]}, {}), True),
            (fal_queue.routes, result_path, (500, {"detail": "failed"}, {"x-fal-request-id": "r1"}), True),
            (fal_queue.routes, result_path, (404, {"detail": "expired"}, {}), True),
            (fal_queue.routes, result_path + "/status", (404, {"status": "NOT_FOUND"}, {}), True),
            (fal_queue.routes, result_path + "/status", {"status": "COMPLETED", "error": "cancelled"}, True),
            (fal_queue.routes, result_path, (502, b"nginx", {}), False),
            (fal_queue.routes, result_path, (401, {"detail": "Invalid key"}, {"x-fal-request-id": "r1"}), False),
            (fal_queue.routes, result_path, b"<html>", False),
            (fal_queue.file_server.routes, "/files/mesh.glb", (503, b"", {}), False),
        ]
    ):
        inputs = {"prompt": f"case {index}"}
        valid_response, routes[path] = routes[path], response
        text = client.expect_tool_error("generate", **inputs)
        assert ("pays for a new request" if is_released else "at no further cost") in text
        routes[path] = valid_response
        assert client.call_tool("generate", **inputs)["bounds"]
        assert fal_queue.submissions.count(inputs) == 1 + is_released, response


@pytest.mark.version_independent
def test_obj_and_image_results_are_kept_and_imported(start_fal_client, fal_queue, asset_directory):
    def add_file(name, data):
        fal_queue.file_server.routes[f"/files/x7_{name}"] = data
        return {"url": f"{fal_queue.file_server.base_url}/files/x7_{name}", "file_name": name}

    image_path = asset_directory / "stripes_diff_1k.png"
    obj_data = b"mtllib material.mtl\nv 0 0 0\nv 1 0 0\nv 0 2 3\nvt 0 0\nusemtl Paint\nf 1/1 2/1 3/1\n"
    fal_queue.output = {
        "texture": add_file("texture.png", image_path.read_bytes()),
        "material_mtl": add_file("material.mtl", b"newmtl Paint\nmap_Kd texture.png\n"),
        "model_glb": add_file("mislabeled.glb", obj_data),
    }
    client = start_fal_client()
    result = client.call_tool("generate", prompt="a", options={"seed": 1, "enable_pbr": True})
    assert result["bounds"]["size"] == [1, 3, 2]
    assert client.eval_script("bool(bpy.data.images['texture.png'].packed_file)")
    request_count = len(fal_queue.requests + fal_queue.file_server.requests)
    assert client.call_tool("generate", prompt="a", options={"enable_pbr": True, "seed": 1})["reused"]
    assert len(fal_queue.requests + fal_queue.file_server.requests) == request_count
    assert fal_queue.submissions == [{"prompt": "a", "seed": 1, "enable_pbr": True}]

    fal_queue.output = {"images": [add_file("wood.png", image_path.read_bytes())]}
    for model, expected_field in [
        ("fal-ai/trellis/multi", "image_urls"),
        ("fal-ai/meshy/v5/multi-image-to-3d", "image_urls"),
        ("tripo3d/tripo/v2.5/multiview-to-3d", "front_image_url"),
    ]:
        fal_queue.routes[f"/{model}"] = fal_queue.submit_response
        result = client.call_tool("generate", image=str(image_path), model=model, onto=["Cube"])
        assert result["changes"]["changed"] == ["Cube"]
        assert isinstance(fal_queue.submissions[-1][expected_field], list) == expected_field.endswith("s")


@pytest.mark.version_independent
def test_invalid_arguments_are_not_submitted(start_fal_client, fal_queue, asset_directory):
    client = start_fal_client()
    for arguments, expected_error in [
        ({}, "got neither"),
        ({"prompt": "a", "image": str(asset_directory / "stripes_diff_1k.png")}, "got both"),
        ({"prompt": "a", "model": "trellis"}, "`model` must be an ID"),
        ({"prompt": "a", "location": [1, 2]}, "`location` must be three numbers"),
        ({"prompt": "a", "onto": ["Cube"]}, "`onto` needs a `model`"),
        ({"workflow": "a.json"}, "needs COMFYUI_URL"),
        ({"prompt": "a", "size": -1}, "`size` must be positive"),
        ({"image": str(asset_directory / "crate.obj")}, "not a PNG"),
    ]:
        assert expected_error in client.expect_tool_error("generate", **arguments)
    assert not fal_queue.requests
    assert "blender_generate" in list_tool_names(client)
    assert "blender_generate" not in list_tool_names(start_fal_client("--offline"))


@pytest.mark.version_independent
def test_image_is_submitted_and_status_url_on_another_host_is_refused(start_fal_client, fal_queue, asset_directory):
    fal_queue.submit_response["status_url"] = fal_queue.file_server.base_url + "/status"
    image_path = str(asset_directory / "stripes_diff_1k.png")
    assert "another host" in start_fal_client().expect_tool_error("generate", image=image_path, model=MODEL)
    (inputs,) = fal_queue.submissions
    assert inputs["input_image_url"].startswith("data:image/png;base64,")
    assert not fal_queue.file_server.requests


@pytest.mark.version_independent
def test_official_fal_client_accepts_the_mock(certificate):
    pytest.importorskip("fal_client")
    code = f"import fal_client, json; print(json.dumps(fal_client.submit({MODEL!r}, {{'prompt': 'a'}}).get()))"
    with open_mock_queue(b"", certificate) as queue:
        host = queue.base_url.removeprefix("https://")
        variables = {
            "FAL_KEY": API_KEY,
            "FAL_QUEUE_RUN_HOST": host,
            "FAL_RUN_HOST": host,
            "SSL_CERT_FILE": str(certificate[0]),
        }
        process = subprocess.run(
            [sys.executable, "-c", code], env=variables, capture_output=True, text=True, timeout=60
        )
        assert json.loads(process.stdout or "null") == queue.output, process.stderr
        assert queue.submissions == [{"prompt": "a"}]
