"""A loopback server for the Hub client's data sets and models, and for plain URLs. It can misbehave."""

import hashlib
import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

PAGE = 3  # entries of a tree in one answer, and all that a repository's info names


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.revisions = {}  # (data set, branch or commit): (commit, files)
        self.files = {}  # served under /files/
        self.served = []  # (path, bytes sent, Authorization)
        self.ranges, self.drop_every, self.token, self.down = True, 0, None, False
        self.troubles = {}  # by the end of a path: (status, headers) for each of its next requests; status 0 hangs up
        self.asked = []  # (time, path)
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def publish(self, dataset, files, branch="main"):
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self.revisions[dataset, branch] = self.revisions[dataset, commit] = commit, files
        return commit

    def handle_error(self, request, address):
        pass  # a client that hangs up


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        if hub.down:
            return self.answer(503)
        if self.has_trouble(path):
            return None
        if path.startswith("/files/"):
            return self.send_file(hub.files.get(path.removeprefix("/files/")), {})
        if hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            return self.answer(401, headers={"X-Error-Code": "GatedRepo"})
        if asked := re.fullmatch(r"/api/datasets/(\w+/\w+)(?:/revision/(.+))?", path):
            commit, files = hub.revisions.get((asked[1], asked[2] or "main"), (None, {}))
            info = {"id": asked[1], "sha": commit, "siblings": [{"rfilename": name} for name in files][:PAGE]}
            return self.answer(200 if commit else 404, json.dumps(info).encode())
        if asked := re.fullmatch(r"/api/(?:datasets|models)/(\w+/\w+)/tree/(\w+)", path):
            return self.send_tree(path, hub.revisions[asked[1], asked[2]][1])
        asked = re.fullmatch(r"(?:/datasets)?/(\w+/\w+)/resolve/(\w+)/(.+)", path)
        if not asked or (asked[1], asked[2]) not in hub.revisions:
            return self.answer(404, headers={"X-Error-Code": "RevisionNotFound"})
        commit, files = hub.revisions[asked[1], asked[2]]
        return self.send_file(files.get(asked[3]), {"X-Repo-Commit": commit})

    do_HEAD = do_GET

    def has_trouble(self, path):
        self.server.asked.append((time.monotonic(), path))
        for end, answers in self.server.troubles.items():
            if path.endswith(end) and answers:
                status, headers = answers.pop(0)
                if status:
                    self.answer(status, headers=headers)
                return True
        return False

    def send_tree(self, path, files):
        query = parse_qs(urlsplit(self.path).query)
        assert query["recursive"][0].lower() == "true"
        folders = {name.rpartition("/")[0] for name in files} - {""}
        entries = [{"type": "directory", "path": name, "oid": "0"} for name in sorted(folders)]
        entries += [{"type": "file", "path": name, "oid": "0", "size": len(files[name])} for name in files]
        start = int(query.get("cursor", [0])[0])
        link = f'<{self.server.url}{path}?recursive=true&cursor={start + PAGE}>; rel="next"'
        headers = {"Link": link} if start + PAGE < len(entries) else {}
        self.answer(200, json.dumps(entries[start : start + PAGE]).encode(), headers)

    def send_file(self, content, headers):
        if content is None:
            return self.answer(404, headers=headers | {"X-Error-Code": "EntryNotFound"})
        hub, status, size = self.server, 200, len(content)
        headers["ETag"] = f'"{hashlib.sha1(content).hexdigest()}"'
        if hub.ranges and (wanted := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")):
            start, end = int(wanted[1]), min(size, int(wanted[2] or size) + 1)
            status, content = 206, content[start:end]
            headers["Content-Range"] = f"bytes {start}-{end - 1}/{size}"
        drop = self.command == "GET" and hub.drop_every and len(hub.served) % hub.drop_every == 0
        if self.command == "GET":
            hub.served.append((self.path, len(content), self.headers["Authorization"]))
        return self.answer(status, content, headers, len(content) // 2 if drop else None)

    def answer(self, status, content=b"", headers=None, stop_after=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content[:stop_after])
