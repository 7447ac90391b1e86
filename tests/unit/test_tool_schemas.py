"""The tool list, schema generation and argument coercion."""

import json
import sys
from collections.abc import Sequence
from typing import Literal

import pytest
from support.client import SERVER_PYTHON
from support.constants import TOOL_NAMES
from support.helpers import get_tool_text
from support.paths import DATA_DIRECTORY, SERVER_SCRIPT

pytestmark = pytest.mark.version_independent
ALL_SERVICES = {
    "FAL_KEY": "a:b",
    "COMFYUI_URL": "http://127.0.0.1:1",
    "BLENDER_MCP_VISION_URL": "http://127.0.0.1:1",
    "BLENDER_MCP_VISION_MODEL": "model",
}


def list_tools(client):
    return client.call_method("tools/list")["result"]["tools"]


def test_tools_are_listed_in_order(start_client):
    assert [tool["name"] for tool in list_tools(start_client())] == ["blender_" + name for name in TOOL_NAMES]


def test_tool_list_meets_client_limits(start_client):
    tools = list_tools(start_client(**ALL_SERVICES))
    assert len(json.dumps(tools)) <= 16_000
    assert tools[-1]["description"].startswith("COSTS MONEY")
    assert "dimensions" in tools[0]["description"][:60]
    assert "read_homefile" in tools[0]["description"][:160]
    for tool in tools:
        assert len(tool["description"]) < 2048
        assert len(tool["annotations"]) == 5
    (look_hints,) = (tool["annotations"] for tool in tools if tool["name"] == "blender_look")
    assert not look_hints["readOnlyHint"] and not look_hints["destructiveHint"]  # `path` can only add a file
    schemas = [schema for tool in tools for schema in tool["inputSchema"]["properties"].values()]
    assert len(schemas) > len(tools)
    for schema in schemas:
        assert isinstance(schema["type"], str)
        assert ("items" in schema) == (schema["type"] == "array")


@pytest.mark.parametrize("python", [SERVER_PYTHON, sys.executable], ids=["server_python", "test_python"])
def test_tool_list_matches_frozen_list(start_client, python):
    expected = json.loads((DATA_DIRECTORY / "tools.json").read_text())
    assert list_tools(start_client(command=(python, SERVER_SCRIPT), **ALL_SERVICES)) == expected


def test_schema_has_required_parameters_defaults_and_item_types(server_module, call_method):
    @server_module.tool(20, "Aim")
    def blender_aim(call, *, target: Sequence[float], steps: int = 3):
        """Aim at `target`."""

    assert call_method("tools/list")["result"]["tools"][-1]["inputSchema"] == {
        "type": "object",
        "properties": {
            "target": {"type": "array", "items": {"type": "number"}},
            "steps": {"type": "integer", "default": 3},
        },
        "required": ["target"],
    }
    assert get_tool_text(call_method, "blender_aim", target='[1, "2.5"]') == '{"blender_aim":{"target":[1,2.5]}}'
    assert "needs `target`" in get_tool_text(call_method, "blender_aim")
    assert "`target` must be an array of numbers" in get_tool_text(call_method, "blender_aim", target=[1, True])


def test_tool_without_parameters_rejects_arguments(server_module, call_method):
    @server_module.tool(20, "Greet", target=server_module.ExecutionTarget.HOST)
    def blender_greet(call):
        """Return a greeting."""
        return server_module.ToolResult({"hello": True}, warnings=["A warning."])

    assert get_tool_text(call_method, "blender_greet") == '{"hello":true,"warnings":["A warning."]}'
    assert "no argument `verbose`" in get_tool_text(call_method, "blender_greet", verbose=True)


def test_arguments_are_coerced_to_schema(server_module):
    for annotation, raw_value, expected in [
        (int, "3", 3),
        (int, 3.0, 3),
        (int, 1.5, None),
        (int, True, None),
        (int, 2**31, None),
        (float, "nan", None),
        (bool, "False", False),
        (bool, 1, None),
        (str, 1, None),
        (dict, '{"a": 1}', {"a": 1}),
        (Literal["front", "top"], "TOP", "top"),
        (Literal["front", "top"], "side", None),
        (Sequence[str], "Cube", ["Cube"]),
        (Sequence[str], [1, "2-3"], ["1", "2-3"]),
        (Sequence[float], [1, "x"], None),
    ]:
        actual = server_module.coerce_to_schema(raw_value, server_module.build_type_schema(annotation))
        assert (actual, type(actual)) == (expected, type(expected)), (annotation, raw_value)


def test_null_empty_and_injected_arguments_are_dropped(server_module):
    raw_arguments = {"code": "", "timeout": "", "args": None, "sessionId": "1"}
    assert server_module.validate_arguments("blender_exec", raw_arguments) == {"code": ""}
