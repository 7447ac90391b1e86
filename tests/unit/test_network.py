"""HTTP requests and downloads."""

import contextlib
import hashlib
import os

import pytest
from support.mock_services import MockHttpServer

pytestmark = pytest.mark.version_independent
FILE_DATA = b"0123456789"


@pytest.fixture
def http_server(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with contextlib.closing(MockHttpServer()) as server:
        yield server


def test_api_key_is_not_sent_after_a_redirect(server_module, http_server):
    with contextlib.closing(MockHttpServer()) as redirect_target:
        http_server.routes["/status"] = 302, b"", {"Location": redirect_target.base_url + "/status"}
        redirect_target.routes["/status"] = b"done"
        with server_module.open_url(http_server.base_url + "/status", api_key="secret") as response:
            assert response.read() == b"done"
    assert http_server.requests[0].headers["Authorization"] == "Key secret"
    assert "Authorization" not in redirect_target.requests[0].headers


def test_api_key_is_redacted_from_an_error(server_module, http_server):
    http_server.routes["/status"] = 401, b"invalid key secret", {}
    with pytest.raises(server_module.WebServiceError, match=r"HTTP 401: invalid key \*\*\*\."):
        server_module.fetch_json(http_server.base_url + "/status", api_key="secret")


def test_download_gets_its_final_name_only_when_complete(server_module, http_server, tmp_path):
    http_server.routes["/file"] = FILE_DATA
    path = tmp_path / "new" / "file"
    download = server_module.DownloadSpec(
        http_server.base_url + "/file", str(path), len(FILE_DATA), hashlib.md5(FILE_DATA).hexdigest()
    )
    downloaded_bytes = 0
    for chunk_size in server_module.stream_to_file(download):
        downloaded_bytes += chunk_size
        assert not path.exists()
    assert downloaded_bytes == len(FILE_DATA)
    assert path.read_bytes() == FILE_DATA
    assert list(path.parent.iterdir()) == [path]


def test_abandoned_download_leaves_no_file(server_module, http_server, tmp_path):
    http_server.routes["/file"] = FILE_DATA
    chunks = server_module.stream_to_file(
        server_module.DownloadSpec(http_server.base_url + "/file", str(tmp_path / "a"))
    )
    next(chunks)
    chunks.close()
    assert not list(tmp_path.iterdir())


def test_truncated_download_of_undeclared_size_leaves_no_file(server_module, http_server, tmp_path):
    http_server.routes["/file"] = 200, FILE_DATA, {"Content-Length": len(FILE_DATA) + 1}
    download = server_module.DownloadSpec(http_server.base_url + "/file", str(tmp_path / "a"))
    with pytest.raises(server_module.WebServiceError, match="its size of 10 bytes"):
        list(server_module.stream_to_file(download))
    assert not list(tmp_path.iterdir())


def test_join_safe_path_accepts_subdirectories(server_module):
    assert server_module.join_safe_path("cache", "textures/a.png") == os.path.join("cache", "textures", "a.png")


@pytest.mark.parametrize("relative_path", ["", "../a", "a/../../b", "..\\a", "/a", "C:a", "a/./b", "a\0b"])
def test_join_safe_path_rejects_unsafe_paths(server_module, relative_path):
    with pytest.raises(server_module.WebServiceError, match="outside the download directory"):
        server_module.join_safe_path("cache", relative_path)


def test_proxy_is_bypassed_on_loopback_and_named_in_an_error(server_module, http_server, monkeypatch):
    http_server.routes["/status"] = {"status": "ok"}
    with contextlib.closing(MockHttpServer()) as proxy:
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        for name in ("http_proxy", "https_proxy"):
            monkeypatch.setenv(name, proxy.base_url)
        assert server_module.fetch_json(http_server.base_url + "/status") == {"status": "ok"}
        assert not proxy.requests
        with pytest.raises(server_module.WebServiceError, match="set HTTPS_PROXY"):
            server_module.fetch_json("https://service.invalid/status")
        assert [request.method for request in proxy.requests] == ["CONNECT"]

        # A configured service on another machine can use HTTP, and cannot redirect to this one or back.
        proxy.routes |= {"/status": {}, "/moved": (302, b"", {"Location": http_server.base_url + "/status"})}
        http_server.routes["/moved"] = 302, b"", {"Location": "http://service.invalid/status"}
        assert server_module.fetch_json("http://service.invalid/status", allow_http=True) == {}
        for base_url in ("http://service.invalid", http_server.base_url):
            with pytest.raises(server_module.WebServiceError, match="only one of the two is on this machine"):
                server_module.fetch_json(base_url + "/moved", allow_http=True)


def test_oversized_json_response_is_refused(server_module, http_server):
    server_module.MAX_JSON_RESPONSE_BYTES = 10
    http_server.routes["/status"] = {"status": "completed"}
    with pytest.raises(server_module.WebServiceError, match="larger than the limit of 10 bytes"):
        server_module.fetch_json(http_server.base_url + "/status")
