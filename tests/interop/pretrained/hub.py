"""A mock of the Hugging Face hub on loopback, with the routes that downloading uses."""

import hashlib
import http.server
import json
import urllib.parse

NAME = "someone/tiny"


class Hub(http.server.ThreadingHTTPServer):
    """One repository.

    Attributes:
        commits: Each commit's files, by its hash.
        refs: The commit of each branch or tag.
        requests: The paths that were asked for.
        status: Given a path, returns an HTTP error to answer with, or None to serve it.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.refs, self.requests = {}, {}, []
        self.status = lambda path: None

    def push(self, files, ref="main"):
        commit = _hash(str(len(self.commits)).encode())
        self.commits[commit], self.refs[ref] = files, commit
        return commit


def _hash(data):
    return hashlib.sha1(data).hexdigest()


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urllib.parse.unquote(urllib.parse.urlsplit(self.path).path)
        hub.requests.append(path)
        if status := hub.status(path):
            return self.answer(status)
        if NAME not in path:
            return self.answer(404, {"X-Error-Code": "RepoNotFound"})
        route, revision, *rest = (path.partition(NAME)[2] or "/revision/main").split("/")[1:]
        if (commit := hub.refs.get(revision, revision)) not in hub.commits:
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        files, headers = hub.commits[commit], {"X-Repo-Commit": commit}
        if route == "revision":
            siblings = [{"rfilename": name} for name in files]
            body = json.dumps({"id": NAME, "sha": commit, "siblings": siblings}).encode()
        elif route == "tree":
            tree = [
                {"type": "file", "path": name, "size": len(data), "oid": _hash(data)}
                for name, data in files.items()
            ]
            body = json.dumps(tree).encode()
        elif (body := files.get("/".join(rest))) is None:
            return self.answer(404, headers | {"X-Error-Code": "EntryNotFound"})
        return self.answer(200, headers | {"ETag": f'"{_hash(body)}"'}, body)

    do_HEAD = do_GET

    def answer(self, status, headers=(), body=b""):
        self.send_response(status)
        for name, value in (dict(headers) | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *arguments):
        """Keeps the tests' output quiet."""
