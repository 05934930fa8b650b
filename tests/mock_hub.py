"""Serve as much of the Hugging Face Hub's HTTP interface as pulling and pushing use, on loopback."""

import base64
import hashlib
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

TOKEN, USER = "hf_test", "ada"


@dataclass
class Repository:
    files: dict[str, bytes] = field(default_factory=dict)
    private: bool = False
    card: dict = field(default_factory=dict)

    @property
    def commit(self):
        return hashlib.sha1(repr(sorted(self.files.items())).encode()).hexdigest()


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories, self.large_files = {}, {}
        self.downloads = []  # Names each file that was sent whole.
        self.is_down = False
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def publish(self, name, folder, **settings):
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        self.repositories[name] = Repository(files, **settings)
        return self.repositories[name]

    def close(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def _send(self, status, body=None, **headers):
        body = body if isinstance(body, bytes) else json.dumps({} if body is None else body).encode()
        self.send_response(status)
        for name, value in ({"Content_Length": len(body)} | headers).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def _answer(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        is_user = self.headers.get("Authorization") == f"Bearer {TOKEN}"
        if hub.is_down:
            return self._send(400)
        if path.startswith("/large/"):
            hub.large_files[path.removeprefix("/large/")] = body
            return self._send(200)
        if path == "/api/validate-yaml":
            return self._send(200)
        if (self.command == "POST" or path == "/api/whoami-v2") and not is_user:
            return self._send(401, {"error": "Invalid credentials in Authorization header"})
        if path == "/api/whoami-v2":
            return self._send(200, {"name": USER})
        if path == "/api/repos/create":
            return self._create(json.loads(body))
        name, action, rest = re.match(r"(?:/api/models)?/([^/]+/[^/]+?|[^/]+)(?:\.git)?(?:/(revision|tree|resolve|"
                                      r"preupload|commit|info)/(.*))?$", path).groups()  # fmt: skip
        repository = hub.repositories.get(name)
        if not repository or (repository.private and not is_user):
            return self._send(404, X_Error_Code="RepoNotFound")
        if action in ("revision", "resolve") and rest.partition("/")[0] not in ("main", repository.commit):
            return self._send(404, X_Error_Code="RevisionNotFound")
        getattr(self, f"_{action or 'revision'}")(name, repository, rest, body)

    do_GET = do_HEAD = do_POST = do_PUT = _answer

    def _create(self, request):
        if request["organization"] != USER:
            return self._send(403, {"error": "You don't have the rights to create a model under this namespace"})
        name, repositories = f"{USER}/{request['name']}", self.server.repositories
        status = 409 if name in repositories else 200
        private = request.get("private") or request.get("visibility") == "private"
        repositories.setdefault(name, Repository({".gitattributes": b"*.safetensors filter=lfs"}, private))
        self._send(status, {"url": f"{self.server.url}/{name}"})

    def _revision(self, name, repository, *_):
        facts = {"id": name, "sha": repository.commit, "private": repository.private, "cardData": repository.card}
        self._send(200, facts | {"siblings": [{"rfilename": file} for file in repository.files]})

    def _tree(self, name, repository, *_):
        files = repository.files.items()
        self._send(200, [{"type": "file", "path": own, "size": len(data), "oid": _id(data)} for own, data in files])

    def _resolve(self, name, repository, rest, _):
        file, headers = rest.partition("/")[2], {"X_Repo_Commit": repository.commit}
        if (data := repository.files.get(file)) is None:
            return self._send(404, X_Error_Code="EntryNotFound", **headers)
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            return self._send(206, data[int(span[1]) : int(span[2]) + 1])
        if self.command == "GET":
            self.server.downloads.append(file)
        self._send(200, data, ETag=f'"{_id(data)}"', **headers)

    def _preupload(self, name, repository, _, body):
        modes = {own["path"]: own["path"].endswith(".safetensors") for own in json.loads(body)["files"]}
        files = [
            {"path": own, "uploadMode": "lfs" if large else "regular", "shouldIgnore": False}
            for own, large in modes.items()
        ]
        self._send(200, {"files": files})

    def _info(self, name, repository, _, body):
        objects = json.loads(body)["objects"]
        uploads = [own | {"actions": {"upload": {"href": f"{self.server.url}/large/{own['oid']}"}}} for own in objects]
        self._send(200, {"objects": uploads})

    def _commit(self, name, repository, _, body):
        for line in map(json.loads, body.splitlines()):
            match line:
                case {"key": "file", "value": {"path": file, "content": content}}:
                    repository.files[file] = base64.b64decode(content)
                case {"key": "lfsFile", "value": {"path": file, "oid": checksum}}:
                    repository.files[file] = self.server.large_files[checksum]
                case {"key": "deletedFile", "value": {"path": file}}:
                    del repository.files[file]
        address = f"{self.server.url}/{name}/commit/{repository.commit}"
        self._send(200, {"commitUrl": address, "commitOid": repository.commit})


def _id(data):
    return hashlib.sha1(data).hexdigest()
