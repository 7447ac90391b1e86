"""Loopback TCP servers for fault injection: arbitrary handlers, and a proxy that can corrupt the add-on's responses."""

import contextlib
import socket
import socketserver
import threading


@contextlib.contextmanager
def serve_tcp(handle_connection):
    """Yield the port of a server that calls `handle_connection(connection)` for each connection."""

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            with contextlib.suppress(OSError):
                handle_connection(self.request)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()


def read_message(connection):
    data = b""
    while not data.endswith(b"\0") and (chunk := connection.recv(65536)):
        data += chunk
    return data


def forward_request(port, request):
    with socket.create_connection(("127.0.0.1", port)) as upstream:
        upstream.sendall(request)
        return read_message(upstream)


def serve_proxy(port, deliver_response):
    """Forward each request to `port`, and leave the response to `deliver_response(connection, request, response)`."""

    def handle_connection(connection):
        request = read_message(connection)
        if request:
            deliver_response(connection, request, forward_request(port, request))

    return serve_tcp(handle_connection)
