"""Loopback mocks of Poly Haven, fal.ai and ComfyUI, following their specifications, sources and official clients."""

import contextlib
import email
import hashlib
import json
import ssl
import threading
import urllib.parse
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple


def start_generation(client, progress_field, **arguments):
    """Call blender_generate, and return the job's first status that has `progress_field`."""
    status = client.call_tool("generate", **arguments)
    for _ in range(30):
        if progress_field in status:
            return status
        status = client.call_tool("job", job=status["job"])
    raise AssertionError(status)


class RecordedRequest(NamedTuple):
    method: str
    path: str
    headers: dict
    body: bytes


class MockHttpServer:
    """Serves `routes`, which maps a path to bytes, JSON, (status, body, headers), or a function of the request."""

    def __init__(self, certificate=None):
        self.routes = {}
        self.requests = []
        mock = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                mock.requests.append(request := RecordedRequest(self.command, self.path, dict(self.headers), body))
                response = mock.routes.get(urllib.parse.urlsplit(self.path).path, (404, b"No asset with that id", {}))
                response = response(request) if callable(response) else response
                if response is None:  # simulate a lost response
                    return
                status, body, headers = response if isinstance(response, tuple) else (200, response, {})
                body = body if isinstance(body, bytes) else json.dumps(body).encode()
                with contextlib.suppress(OSError):
                    self.send_response(status)
                    for name, value in {"Content-Length": len(body), **headers}.items():
                        self.send_header(name, str(value))
                    self.end_headers()
                    self.wfile.write(body)

            do_POST = do_PUT = do_CONNECT = do_GET

            def log_message(self, *_):
                pass

        self.server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(*certificate)
            self.server.socket = context.wrap_socket(self.server.socket, server_side=True)
        self.base_url = f"{'https' if certificate else 'http'}://127.0.0.1:{self.server.server_port}"
        threading.Thread(target=self.server.serve_forever, args=(0.02,), daemon=True).start()

    def close(self):
        self.server.shutdown()
        self.server.server_close()


class MockPolyHaven(MockHttpServer):
    def __init__(self, certificate=None):
        super().__init__(certificate)
        self.records = {}
        self.routes |= {"/assets": self.records, "/search": self.search_assets}

    def add_file(self, path, data):
        """Serve `data`, and return its record for an asset's file tree."""
        self.routes[f"/file/ph-assets/{path}"] = data
        return {
            "url": f"{self.base_url}/file/ph-assets/{path}",
            "size": len(data),
            "md5": hashlib.md5(data).hexdigest(),
        }

    def add_asset(self, slug, asset_type, files, thumbnail, **fields):
        self.routes[f"/asset_img/thumbs/{slug}.png"] = thumbnail
        self.routes[f"/files/{slug}"] = files
        self.routes[f"/info/{slug}"] = self.records[slug] = {
            "name": slug.replace("_", " ").title(),
            "type": ("hdri", "texture", "model").index(asset_type),
            "authors": {"The tests": "All"},
            "tags": slug.split("_"),
            "thumbnail_url": f"{self.base_url}/asset_img/thumbs/{slug}.png?width=256&height=256",
            **fields,
        }

    def search_assets(self, request):
        query = dict(urllib.parse.parse_qsl(urllib.parse.urlsplit(request.path).query))
        type_indices = [
            index for index, name in enumerate(("hdris", "textures", "models")) if query["type"] in (name, "all")
        ]
        slugs = sorted(
            (slug for slug in self.records if self.records[slug]["type"] in type_indices),
            key=lambda slug: query["q"] not in slug,
        )
        return {
            "query": query["q"],
            "results": [{"slug": slug, "score": 0.4 + index / 10} for index, slug in enumerate(slugs)],
        }


class MockFalQueue(MockHttpServer):
    """The queue API for `model`. The output files are served by `file_server`."""

    def __init__(self, model, key, file_server, glb, certificate=None):
        super().__init__(certificate)
        self.key = key
        self.file_server = file_server
        self.is_complete = True
        self.request_path = request_path = "/" + "/".join(model.split("/")[:2]) + "/requests/r1"
        file_server.routes |= {"/files/preview.png": b"\x89PNG", "/files/mesh.glb": glb}
        self.submit_response = {"request_id": "r1", "response_url": self.base_url + request_path}
        self.submit_response |= {
            f"{name}_url": f"{self.base_url}{request_path}/{name}" for name in ("status", "cancel")
        }
        self.output = {
            name: {"url": f"{file_server.base_url}/files/{file}"}
            for name, file in (("thumbnail", "preview.png"), ("model_glb", "mesh.glb"))
        }
        self.routes["/" + model] = self.require_key(lambda: self.submit_response)
        self.routes[request_path + "/status"] = self.require_key(self.get_status)
        self.routes[request_path + "/cancel"] = self.require_key(
            lambda: (202, {"status": "CANCELLATION_REQUESTED"}, {})
        )
        self.routes[request_path] = self.require_key(lambda: self.output)

    def get_status(self):
        return (
            {"status": "COMPLETED", "logs": None, "metrics": {}}
            if self.is_complete
            else {"status": "IN_QUEUE", "queue_position": 2}
        )

    def require_key(self, get_response):
        unauthorized = 401, {"detail": "Invalid key"}, {"Content-Type": "application/json"}
        return lambda request: (
            get_response() if request.headers.get("Authorization") == f"Key {self.key}" else unauthorized
        )

    @property
    def submissions(self):
        return [json.loads(request.body) for request in self.requests if request.method == "POST"]


class MockComfyUi(MockHttpServer):
    """The HTTP API of ComfyUI 0.7. A prompt completes with `outputs` and `messages`, unless `hold_state` is set."""

    def __init__(self):
        super().__init__()
        self.files = {}  # by (type, subfolder, filename)
        self.uploads = {}
        self.queue = {"queue_running": [], "queue_pending": []}
        self.hold_state = None  # a key of `queue`
        self.outputs = {}
        self.node_errors = {}
        self.messages = [["execution_success", {}]]
        self.workflows = []
        self.routes |= {
            "/system_stats": {"system": {"comfyui_version": "0.7.0"}, "devices": []},
            "/prompt": self.add_prompt,
            "/queue": self.handle_queue_request,
            "/interrupt": self.interrupt_prompt,
            "/upload/image": self.store_upload,
            "/view": self.get_file,
        }

    def add_file(self, filename, data, subfolder="", file_type="output"):
        """Serve `data`, and return its record for a node's output."""
        self.files[file_type, subfolder, filename] = data
        return {"filename": filename, "subfolder": subfolder, "type": file_type}

    def get_file(self, request):
        query = dict(urllib.parse.parse_qsl(urllib.parse.urlsplit(request.path).query))
        key = query.get("type", "output"), query.get("subfolder", ""), query["filename"]
        return self.files.get(key, (404, b"", {}))

    def store_upload(self, request):
        header = f"Content-Type: {request.headers['Content-Type']}\r\n\r\n".encode()
        (part,) = email.message_from_bytes(header + request.body).get_payload()
        assert part.get_param("name", header="Content-Disposition") == "image"
        self.uploads[part.get_filename()] = part.get_payload(decode=True)
        return {"name": part.get_filename(), "subfolder": "", "type": "input"}

    def add_prompt(self, request):
        body = json.loads(request.body)
        self.workflows.append(body["prompt"])
        number = len(self.workflows)
        prompt_id = f"prompt-{number}"
        entry = [number, prompt_id, body["prompt"], {"client_id": body.get("client_id")}, list(self.outputs)]
        self.routes[f"/history/{prompt_id}"] = {}
        if self.hold_state:
            self.queue[self.hold_state].append(entry)
        else:
            is_success = self.messages[-1][0] == "execution_success"
            status = {"status_str": "success" if is_success else "error", "completed": is_success}
            status["messages"] = [["execution_start", {"prompt_id": prompt_id}], *self.messages]
            record = {"prompt": entry, "outputs": self.outputs, "status": status, "meta": {}}
            self.routes[f"/history/{prompt_id}"] = {prompt_id: record}
        return {"prompt_id": prompt_id, "number": number, "node_errors": self.node_errors}

    def handle_queue_request(self, request):
        if request.method == "GET":
            return self.queue
        deleted_ids = json.loads(request.body)["delete"]
        self.queue["queue_pending"] = [entry for entry in self.queue["queue_pending"] if entry[1] not in deleted_ids]
        return b""

    def interrupt_prompt(self, _request):
        """Interrupt whichever prompt is running, as the releases do that ignore `prompt_id`."""
        self.queue["queue_running"] = []
        return b""


class MockVisionService(MockHttpServer):
    """The OpenAI-compatible API of Ollama and llama.cpp."""

    def __init__(self, answer):
        super().__init__()
        self.routes["/v1/models"] = {"object": "list", "data": [{"id": "llava:latest", "owned_by": "library"}]}
        choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": answer}}
        self.routes["/v1/chat/completions"] = {"object": "chat.completion", "choices": [choice]}
