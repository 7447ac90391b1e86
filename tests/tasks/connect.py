"""The MCP server command that an agent is given: `connect.py PORT` pipes stdin and stdout to the runner's relay."""

import os
import socket
import sys
import threading


def forward_stdin(connection):
    while data := os.read(0, 65536):
        connection.sendall(data)
    connection.shutdown(socket.SHUT_WR)


def main(port):
    connection = socket.create_connection(("127.0.0.1", int(port)))
    threading.Thread(target=forward_stdin, args=(connection,), daemon=True).start()
    while data := connection.recv(65536):
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    main(*sys.argv[1:])
