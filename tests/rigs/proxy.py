"""A loopback proxy in front of MinIO that can refuse, answer 503, hang, cut uploads off, or be slow."""

import socket
import struct
import threading
import time
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

FAULTS = ("refuse", "503", "hang", "cut")

_BODY = b"<Error><Code>ServiceUnavailable</Code><Message>Try later</Message></Error>"
_UNAVAILABLE = b"HTTP/1.1 503 Supervisor Unavailable\r\nConnection: close\r\nContent-Length: %d\r\n\r\n%s"


class Proxy:
    def __init__(self, upstream):
        self.fault = None
        """One of FAULTS, or None to pass everything on."""
        self.hits = 0
        """Requests that met a fault."""
        self.latency = 0
        """The seconds by which each request is late."""
        self.passes_writes = threading.Event()
        """Writes wait while this is clear."""
        self.passes_writes.set()
        self._upstream = ("127.0.0.1", urlsplit(upstream).port)
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self.listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=[self.listener.accept()[0]], daemon=True).start()

    def _serve(self, client):
        with suppress(OSError), client, socket.create_connection(self._upstream) as server:
            for side in (client, server):
                side.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=self._pass_back, args=[server, client], daemon=True).start()
            self._pass_on(client, server)
            server.shutdown(socket.SHUT_RDWR)

    def _pass_on(self, client, server):
        while chunk := client.recv(2**16):
            if starts_request := chunk.startswith((b"GET ", b"HEAD ", b"PUT ", b"DELETE ")):
                time.sleep(self.latency)
            if chunk.startswith(b"PUT "):
                self.passes_writes.wait(180)
            fault = self.fault
            if fault is None or (fault == "cut" and starts_request):
                server.sendall(chunk)
                continue
            self.hits += 1
            if fault == "cut":
                server.sendall(chunk[: len(chunk) // 2])
            elif fault == "503":
                client.sendall(_UNAVAILABLE % (len(_BODY), _BODY))
            elif fault == "hang":
                while client.recv(2**16):
                    pass
            else:
                client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            return

    def _pass_back(self, server, client):
        with suppress(OSError):
            while chunk := server.recv(2**16):
                client.sendall(chunk)
            client.shutdown(socket.SHUT_RD)


@contextmanager
def proxy_to(upstream):
    proxy = Proxy(upstream)
    with proxy.listener:
        yield proxy
        proxy.listener.shutdown(socket.SHUT_RDWR)
