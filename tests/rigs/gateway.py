"""An HTTP gateway in front of MinIO that records each request, and can answer in MinIO's place."""

import http.client
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit


class Gateway(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream, self.url = urlsplit(upstream).port, f"http://127.0.0.1:{self.server_port}"
        self.requests = []
        """Each one's method, path and headers."""
        self.answer = lambda request: None
        """May return a status and an S3 error code, to answer with them instead of passing the request on."""

    def handle_error(self, request, client_address):
        """A client that is killed resets its connections."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def _serve(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((self.command, self.path, self.headers))
        if answer := self.server.answer(self):
            status, content = answer[0], f"<Error><Code>{answer[1]}</Code><Message>no</Message></Error>".encode()
            content = content if status >= 400 else b""
            headers = [("Content-Length", len(content))]
        else:
            upstream = http.client.HTTPConnection("127.0.0.1", self.server.upstream)
            upstream.request(self.command, self.path, body, {k: v for k, v in self.headers.items() if k != "Expect"})
            reply = upstream.getresponse()
            status, content = reply.status, reply.read()
            headers = [it for it in reply.getheaders() if it[0].lower() not in ("transfer-encoding", "connection")]
            headers += [] if reply.getheader("Content-Length") else [("Content-Length", len(content))]
            upstream.close()
        self.send_response_only(status)
        for header in headers:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _serve


@contextmanager
def gateway_to(upstream):
    with Gateway(upstream) as gateway:
        threading.Thread(target=gateway.serve_forever, args=[0.02], daemon=True).start()
        yield gateway
        gateway.shutdown()
