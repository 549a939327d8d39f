"""An OTLP receiver over HTTP, which keeps what it gets."""

import gzip
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest


class Receiver(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.status, self.requests, self.headers = f"http://127.0.0.1:{self.server_port}", 200, [], []
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def spans(self):
        scopes = (scope for request in self.requests for each in request.resource_spans for scope in each.scope_spans)
        return [span for scope in scopes for span in scope.spans]

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body, status = self.rfile.read(int(self.headers["Content-Length"])), self.server.status
        self.server.headers.append(self.headers)
        if (status := status if self.path == "/v1/traces" else 404) == 200:
            body = gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body
            self.server.requests.append(ExportTraceServiceRequest.FromString(body))
        self.send_response_only(status)
        self.end_headers()
