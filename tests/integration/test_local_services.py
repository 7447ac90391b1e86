"""blender_generate with a mock of ComfyUI, and the `question` of blender_look with a mock of a vision service."""

import base64
import contextlib
import json
import threading
from pathlib import Path

import pytest
from support.blender import BLENDER_EXECUTABLE, BPY_PYTHON, wait_until
from support.client import McpClient, run_command
from support.mock_services import MockComfyUi, MockHttpServer, MockVisionService, start_generation

pytestmark = pytest.mark.version_independent
CHAT_PATH = "/v1/chat/completions"


def create_node(class_type, **inputs):
    return {"class_type": class_type, "inputs": inputs}


WORKFLOW = {
    "1": create_node("CLIPTextEncode", text="blurry"),
    "2": create_node("CLIPTextEncode", text="a bottle"),
    "3": create_node("LoadImage", image="example.png"),
    "4": create_node("ControlNetApplyAdvanced", positive=["2", 0], negative=["1", 0], image=["3", 0]),
    "5": create_node("KSampler", seed=0, steps=20, positive=["4", 0], negative=["4", 1]),
    "6": create_node("KSampler", seed=0, steps=20, positive=["2", 0], negative=["1", 0], latent_image=["5", 0]),
    "7": create_node("SaveGLB", mesh=["6", 0], filename_prefix="mesh/ComfyUI") | {"is_changed": [float("nan")]},
}
WORKFLOW_TEXT = json.dumps(WORKFLOW)


@pytest.fixture(scope="module")
def services(tmp_path_factory):
    """A headless client whose server is offline and records its calls, and the two mocks that it uses."""
    if not (BPY_PYTHON or BLENDER_EXECUTABLE):
        pytest.skip("needs bpy, or a Blender executable in BLENDER")
    with contextlib.closing(MockComfyUi()) as comfyui, contextlib.closing(MockVisionService(" A cube. ")) as vision:
        options = "--headless", "--blender", BPY_PYTHON or BLENDER_EXECUTABLE, "--offline", "--record", "calls.jsonl"
        variables = {"COMFYUI_URL": comfyui.base_url + "/", "BLENDER_MCP_VISION_URL": vision.base_url}
        client = McpClient(tmp_path_factory.mktemp("home"), *options, **variables, BLENDER_MCP_VISION_MODEL="llava")
        with contextlib.closing(client):
            yield client, comfyui, vision


def read_recorded_call(client):
    entry = json.loads((client.home_directory / "calls.jsonl").read_text().splitlines()[-1])
    return entry["tool"], entry["arguments"]


def test_workflow_is_filled_and_its_last_model_is_imported(services, asset_directory):
    client, comfyui, _ = services
    image_path = asset_directory / "stripes_diff_1k.png"
    glb_data = (asset_directory / "crate.glb").read_bytes()
    comfyui.add_file("textured.glb", glb_data, "3D")
    comfyui.outputs = {
        "7": {"3d": [comfyui.add_file("draft.glb", glb_data, "mesh")]},
        "8": {"result": ["3D/textured.glb", None, None]},
        "9": {
            "images": [comfyui.add_file("preview.png", image_path.read_bytes(), file_type="temp")],
            "text": ["a.png"],
        },
    }
    (client.home_directory / "workflow.json").write_text(WORKFLOW_TEXT)
    prompt = 'a "crate" \\1 $image'
    options = {"6.seed": 1, "seed": 2**60, "5.steps": 4}
    result = client.call_tool(
        "generate", workflow="workflow.json", prompt=prompt, image=str(image_path), options=options, size=4
    )
    assert result["bounds"]["size"] == [1, 2, 4]
    assert (Path(result["file"]).name, result["other_files"]) == ("3D_textured.glb", "mesh_draft.glb")
    assert result["filled"] == ["2.text", "3.image"]
    inputs = {node_id: node["inputs"] for node_id, node in comfyui.workflows[-1].items()}
    assert [inputs["1"]["text"], inputs["2"]["text"]] == ["blurry", prompt]
    assert [(inputs[node_id]["seed"], inputs[node_id]["steps"]) for node_id in "56"] == [(2**60, 4), (1, 20)]
    assert comfyui.uploads[inputs["3"]["image"]] == image_path.read_bytes()
    assert read_recorded_call(client) == ("blender_import", {"source": result["file"], "size": 4})


def test_image_result_is_a_file_or_a_texture_set(services, asset_directory):
    client, comfyui, _ = services
    image_data = (asset_directory / "stripes_diff_1k.png").read_bytes()
    names = ["basecolor_00001_.png", "roughness_00001_.png"]
    comfyui.outputs = {name: {"images": [comfyui.add_file(name, image_data)]} for name in names}
    result = client.call_tool("generate", workflow=WORKFLOW_TEXT)
    assert "changes" not in result
    assert Path(result["file"]).read_bytes() == image_data
    options = {"2.text": "$prompt, seamless"}
    client.call_tool("generate", workflow=WORKFLOW_TEXT, prompt="oak", options=options, onto=["Cube"])
    assert comfyui.workflows[-1]["2"]["inputs"]["text"] == "oak, seamless"
    nodes = "bpy.data.objects['Cube'].active_material.node_tree.nodes"
    assert client.eval_script(f"sorted(node.image.name for node in {nodes} if node.type == 'TEX_IMAGE')") == names


def test_invalid_workflow_arguments_send_no_request(services):
    client, comfyui, _ = services
    comfyui.requests.clear()
    ambiguous_workflow = json.dumps(WORKFLOW | {"8": create_node("CLIPTextEncode", text="a sky")})
    for arguments, expected_error in [
        ({"workflow": json.dumps({"nodes": [{"id": 1}], "links": [], "version": 0.4})}, "UI's format. Open it in"),
        ({"workflow": "{}"}, "Export (API)"),
        ({"workflow": "{"}, "is not JSON"),
        ({"workflow": "missing.json"}, "cannot be read"),
        ({"workflow": ambiguous_workflow, "prompt": "a"}, "{'2.text': 'a bottle', '8.text': 'a sky'}"),
        ({"workflow": WORKFLOW_TEXT, "options": {"sed": 1}}, "Nearest inputs: 5.seed, 6.seed"),
        ({"workflow": WORKFLOW_TEXT, "options": {"2.text": "$prompt"}}, "needs `prompt`"),
        ({"workflow": WORKFLOW_TEXT, "image": "calls.jsonl"}, "not a PNG"),
        ({"workflow": WORKFLOW_TEXT, "model": "fal-ai/trellis"}, "got both"),
        ({"prompt": "a"}, "without `workflow` needs FAL_KEY"),
    ]:
        assert expected_error in client.expect_tool_error("generate", **arguments)
    assert not comfyui.requests


def test_comfyui_failure_gives_one_error_and_leaves_the_scene_unchanged(services, monkeypatch):
    client, comfyui, _ = services
    object_names = client.get_object_names()
    node_errors = {"5": {"class_type": "KSampler", "errors": [{"message": "Value too big", "details": "steps"}]}}
    error = {"node_id": "5", "node_type": "KSampler", "exception_message": "out of memory\n"}
    missing_node_response = 400, {"error": {"message": "Node Nope does not exist."}, "node_errors": {}}, {}
    oversized_response = 200, b"glTF", {"Content-Length": 2**30 + 1}
    for attribute, value, expected_error in [
        ("node_errors", node_errors, "Node 5 (KSampler): Value too big: steps"),
        ("routes", comfyui.routes | {"/prompt": missing_node_response}, "Nope does not exist"),
        ("routes", comfyui.routes | {"/prompt": b"<html>"}, "not a JSON object"),
        ("routes", comfyui.routes | {"/queue": {}}, "unexpected format"),
        ("messages", [["execution_error", error]], "node 5 (KSampler): out of memory."),
        ("messages", [["execution_interrupted", {}]], "cancelled in ComfyUI"),
        ("outputs", {}, "no model or image"),
        ("outputs", {"7": {"3d": [comfyui.add_file("page.glb", b"<html>")]}}, "does not match its name"),
        ("outputs", {"7": {"3d": [comfyui.add_file("huge.glb", oversized_response)]}}, "larger than the download"),
    ]:
        with monkeypatch.context() as patch:
            patch.setattr(comfyui, attribute, value)
            text = client.expect_tool_error("generate", workflow=WORKFLOW_TEXT)
        assert expected_error in text
        assert text.endswith("The scene is unchanged.")
    assert client.get_object_names() == object_names


def test_progress_is_reported_and_only_our_prompt_is_cancelled(start_client):
    with contextlib.closing(MockComfyUi()) as comfyui:
        client = start_client("--wait", 1, COMFYUI_URL=comfyui.base_url)
        other_prompts = {"queue_running": [[-1, "other"]], "queue_pending": [[0, "another"]]}
        comfyui.queue = json.loads(json.dumps(other_prompts))
        comfyui.hold_state = "queue_pending"
        status = start_generation(client, "comfyui", workflow=WORKFLOW_TEXT)
        assert (status["comfyui"], status["queue_position"]) == ("queued", 2)
        assert "cancelled" in client.expect_tool_error("job", job=status["job"], cancel=True)
        assert comfyui.queue == other_prompts

        comfyui.queue["queue_running"] = []
        comfyui.hold_state = "queue_running"
        status = start_generation(client, "comfyui", workflow=WORKFLOW_TEXT)
        assert status["comfyui"] == "running"
        assert "cancelled" in client.expect_tool_error("job", job=status["job"], cancel=True)
        assert comfyui.queue == other_prompts | {"queue_running": []}
    assert "Check that it is running" in client.expect_tool_error("generate", workflow=WORKFLOW_TEXT)


def test_question_is_answered_while_blender_runs_other_calls(services, monkeypatch):
    client, _, vision = services
    vision.requests.clear()
    assert "answer" not in client.call_tool("look", size=64, question="")
    assert "Nope" in client.expect_tool_error("look", objects=["Nope"], question="What is it?")
    assert not vision.requests
    may_answer = threading.Event()
    completion = vision.routes[CHAT_PATH]
    monkeypatch.setitem(vision.routes, CHAT_PATH, lambda _: may_answer.wait(60) and completion)
    request_id = client.start_tool_call("look", size=64, question="What is it?")
    wait_until(lambda: vision.requests)
    assert client.eval_script("1 + 1") == 2
    may_answer.set()
    assert json.loads(client.wait_for_tool_result(request_id)[1])["answer"] == "A cube."
    body = json.loads(vision.requests[0].body)
    image_part, text_part = body["messages"][0]["content"]
    assert (body["model"], text_part["text"]) == ("llava", "What is it?")
    assert image_part["image_url"]["url"] == "data:image/png;base64," + base64.b64encode(client.image).decode()
    assert read_recorded_call(client) == ("blender_look", {"size": 64})


def test_vision_failure_keeps_the_image(services, monkeypatch):
    client, _, vision = services
    for response, expected_text in [
        ((500, {"error": {"message": "image input is not supported"}}, {}), "image input is not supported"),
        (lambda _: None, "was interrupted"),
        ({"choices": []}, "unexpected format"),
        ({"choices": [{"message": {"content": None}}]}, "answer is empty"),
        ({"choices": [{"message": {"content": "A"}, "finish_reason": "length"}]}, "token limit"),
        ({"choices": [{"message": {"content": "A" * 30_000}}]}, "Ask for a shorter answer"),
    ]:
        monkeypatch.setitem(vision.routes, CHAT_PATH, response)
        assert expected_text in json.dumps(client.call_tool("look", size=64, question="What is it?"))
        assert client.image.startswith(b"\x89PNG")


def test_arguments_are_listed_only_for_available_services(start_client):
    def list_features(*options, **variables):
        tools = start_client(*options, **variables).call_method("tools/list")["result"]["tools"]
        names = {name for tool in tools for name in tool["inputSchema"]["properties"]}
        names |= {"cost" for tool in tools if tool["description"].startswith("COSTS MONEY on fal.ai")}
        return names & {"prompt", "model", "workflow", "question", "cost"}

    local = {"COMFYUI_URL": "localhost:8188", "BLENDER_MCP_VISION_URL": "http://[::1]:11434/v1"}
    remote = dict.fromkeys(local, "http://localhost.invalid")
    others = {"FAL_KEY": "key", "BLENDER_MCP_VISION_MODEL": "llava"}
    assert list_features() == set()
    assert list_features(**local) == {"prompt", "workflow"}
    assert list_features(**remote, **others) == {"prompt", "model", "workflow", "question", "cost"}
    assert list_features("--offline", **local, **others) == {"prompt", "workflow", "question"}
    assert list_features("--offline", **remote, **others) == set()
    assert "--offline" in start_client("--offline", **remote, **others).expect_tool_error("look", question="a")


def test_doctor_checks_each_service_without_a_submission(services, tmp_path):
    def run_doctor(**variables):
        with contextlib.closing(MockHttpServer()) as closed_server:  # so that no Blender is reached
            port = closed_server.server.server_port
        return run_command(tmp_path, "doctor", "--port", port, **variables).stdout

    _, comfyui, vision = services
    with contextlib.closing(MockHttpServer()) as fal:
        variables = {"FAL_KEY": "key", "BLENDER_MCP_FAL": fal.base_url, "COMFYUI_URL": comfyui.base_url}
        variables |= {"BLENDER_MCP_VISION_URL": vision.base_url + CHAT_PATH, "BLENDER_MCP_VISION_MODEL": "llava"}
        output = run_doctor(**variables)
        assert all(f"ok   {name} at" in output for name in ("fal.ai", "ComfyUI", "Vision service")), output
        fal.routes[fal.requests[0].path] = 401, {"detail": "Invalid key"}, {}
        output = run_doctor(**variables | {"COMFYUI_URL": vision.base_url, "BLENDER_MCP_VISION_MODEL": "lava"})
        assert all(f"FAIL {name} at" in output for name in ("fal.ai", "ComfyUI", "Vision service")), output
    assert [request.method for request in fal.requests] == ["GET", "GET"]
