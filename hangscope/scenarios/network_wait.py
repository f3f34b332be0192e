"""A request without a timeout goes to a server that never answers."""

import socket

if __name__ == "__main__":
    server = socket.create_server(("127.0.0.1", 0))
    connection = socket.create_connection(server.getsockname())
    connection.sendall(b"GET /shard-17 HTTP/1.0\r\n\r\n")
    print("the job is ready", flush=True)
    print(connection.recv(1024))
