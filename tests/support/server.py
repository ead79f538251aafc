"""A folder served on loopback, as a web server or a bucket would, with faults on request."""

import hashlib
import re
import socket
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qs, unquote, urlsplit

HANG = "hang"
CUT = "cut"


class Served(NamedTuple):
    key: str
    status: int
    size: int
    query: str
    authorization: str | None


class Server(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder = folder
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.absent = 404
        self.honours_range = True
        self.is_private = False
        self.latency_seconds = 0
        self.faults = {}
        """By key: an iterator of statuses, (status, headers), HANG or CUT, before it is served."""
        self.has_tags = True
        self.page_size = 1000
        self.moved = None
        """A status, and the prefix of keys that it redirects to another."""
        self.before_answer = lambda key: None
        self.log = []
        self.released = threading.Event()
        self._connections = set()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.released.set()
        self.shutdown()
        self.server_close()
        # Clients keep connections open, and each would hold a thread for the rest of the run.
        for connection in list(self._connections):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def process_request(self, request, address):
        self._connections.add(request)
        super().process_request(request, address)

    def close_request(self, request):
        self._connections.discard(request)
        super().close_request(request)

    def handle_error(self, *_):
        """Clients hang up when they cancel."""

    def requests_for(self, key):
        return [each for each in self.log if each.key == key]


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        server = self.server
        url = urlsplit(self.path)
        # Google's JSON interface.
        self.key = re.sub(r"^storage/v1/b/([^/]+)/o/", r"\1/", unquote(url.path).lstrip("/"))
        self.query = url.query
        time.sleep(server.latency_seconds)
        server.before_answer(self.key)
        fault = next(server.faults.get(self.key, iter(())), None)
        path = server.folder / self.key
        if fault == HANG:
            server.released.wait()
            self.close_connection = True
        elif isinstance(fault, int):
            self.answer(fault)
        elif isinstance(fault, tuple):
            self.answer(fault[0], headers=fault[1])
        elif server.moved and self.key.startswith(server.moved[1]):
            status, old, new = server.moved
            self.answer(status, headers={"Location": self.path.replace(old, new, 1)})
        elif server.is_private and "Authorization" not in self.headers:
            self.answer(403)
        elif "list-type" in url.query:
            self.list_folders(path, parse_qs(url.query), is_cut=fault == CUT)
        elif not path.is_file():
            self.answer(server.absent)
        else:
            self.send_file(path.read_bytes(), is_cut=fault == CUT)

    def do_HEAD(self):
        self.key = self.path.lstrip("/")
        self.query = ""
        self.answer(200, headers={"x-amz-bucket-region": "us-east-1"})

    def list_folders(self, bucket, query, is_cut):
        prefix = query.get("prefix", [""])[0]
        start = int(query.get("continuation-token", [0])[0])
        stop = start + self.server.page_size
        names = sorted(each.name for each in (bucket / prefix).glob("*") if each.is_dir())
        found = "".join(
            f"<CommonPrefixes><Prefix>{prefix}{n}/</Prefix></CommonPrefixes>"
            for n in names[start:stop]
        )
        found += f"<NextContinuationToken>{stop}</NextContinuationToken>" * (stop < len(names))
        page = f'<ListBucketResult xmlns="urn:bucket">{found}</ListBucketResult>'
        self.answer(200, page.encode(), is_cut=is_cut)

    def send_file(self, content, is_cut):
        headers = {"ETag": f'"{hashlib.sha1(content).hexdigest()}"', "x-goog-generation": "1"}
        headers = headers if self.server.has_tags else {}
        span = re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers.get("Range", ""))
        if not (span and self.server.honours_range):
            return self.answer(200, content, headers, is_cut)
        start = int(span[1]) if span[1] else max(len(content) - int(span[2]), 0)
        part = content[start : int(span[2]) + 1 if span[1] and span[2] else None]
        headers["Content-Range"] = f"bytes {start}-{start + len(part) - 1}/{len(content)}"
        return self.answer(206, part, headers, is_cut)

    def answer(self, status, body=b"", headers=None, is_cut=False):
        authorization = self.headers.get("Authorization")
        self.server.log.append(Served(self.key, status, len(body), self.query, authorization))
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body[: len(body) // 2] if is_cut else body)
        self.close_connection |= is_cut
