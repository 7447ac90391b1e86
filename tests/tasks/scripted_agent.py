"""An agent that sends a task's solution from solutions/: `scripted_agent.py right|wrong MCP_CONFIG TASK PROMPT`."""

import json
import re
import subprocess
import sys
from pathlib import Path

SOLUTIONS_DIRECTORY = Path(__file__).with_name("solutions")
INSPECTION_SCRIPT = "import bpy\nresult = {'object_count': len(bpy.data.objects)}"


def build_script(task_name, prompt, is_correct):
    """Return a self-contained script that solves the task. Its `result` holds the answer between << and >>."""
    sources = [path.read_text() for path in SOLUTIONS_DIRECTORY.glob("*.py")]
    (source,) = (text for text in sources if f"def solve_{task_name}(" in text)
    prelude = (SOLUTIONS_DIRECTORY / "common.py").read_text()
    source = re.sub(r"from \.common import .*", lambda match: prelude, source)
    numbers = [float(number) for number in re.findall(r"\d+(?:\.\d+)?", prompt.partition("\n")[0])]
    return f"{source}\nresult = {{'answer': f'<<{{solve_{task_name}({numbers}, {is_correct})}}>>'}}"


def format_reply(response_text):
    """Return the final reply. It claims success whenever the script has run to its end."""
    match = re.search(r"<<(.*?)>>", response_text)
    return f"ANSWER: {match[1]}\nDONE" if match else "FAILED"


def send_message(server, **message):
    print(json.dumps({"jsonrpc": "2.0", **message}), file=server.stdin, flush=True)


def call_method(server, request_id, method, **params):
    send_message(server, id=request_id, method=method, params=params)
    messages = map(json.loads, server.stdout)
    return next(message["result"] for message in messages if message.get("id") == request_id)


def main(variant, config_path, task_name, prompt):
    entry = json.loads(Path(config_path).read_text())["mcpServers"]["blender"]
    command = [entry["command"], *entry["args"]]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, encoding="utf-8") as server:
        client_info = {"name": "scripted-agent", "version": "1"}
        call_method(server, 1, "initialize", protocolVersion="2025-06-18", capabilities={}, clientInfo=client_info)
        send_message(server, method="notifications/initialized")
        tools = call_method(server, 2, "tools/list")["tools"]
        name = min((tool["name"] for tool in tools if "code" in tool["inputSchema"].get("properties", ())), key=len)
        call_method(server, 3, "tools/call", name=name, arguments={"code": INSPECTION_SCRIPT})
        arguments = {"code": build_script(task_name, prompt, variant == "right")}
        result = call_method(server, 4, "tools/call", name=name, arguments=arguments)
        if result.get("isError"):  # a server may refuse one edit after the user has opened another file
            result = call_method(server, 5, "tools/call", name=name, arguments=arguments)
        print(format_reply("" if result.get("isError") else result["content"][0]["text"]))


if __name__ == "__main__":
    main(*sys.argv[1:])
