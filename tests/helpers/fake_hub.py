"""A Hub on the loopback interface, which implements the part of the protocol that the real client uses."""

import base64
import hashlib
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import PurePosixPath
from urllib.parse import parse_qs, unquote, urlsplit

lazy from huggingface_hub import ModelCard

TOKEN = "hf_owner_token"
GATED_MESSAGE = "Access to this model is restricted and you are not in the authorized list."
PAYMENT_MESSAGE = "Hosting a Docker Space requires a subscription."


@dataclass
class Repo:
    private: bool
    commits: list = field(default_factory=lambda: [{}])
    secrets: dict = field(default_factory=dict)
    sdk: str | None = None
    gated: bool = False

    @property
    def files(self):
        return self.commits[-1]

    def export_files(self, directory):
        for name, data in self.files.items():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / name).write_bytes(data)

    def get_commit(self, revision):
        index = len(self.commits) - 1 if revision in (None, "main") else int(revision, 16)
        return f"{index:040x}", self.commits[index]


def list_tree(files, directory, is_recursive):
    """The entries of the files and of the directories below `directory`."""
    entries = {
        name: {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
        for name, data in files.items()
    }
    parents = {str(parent) for name in files for parent in PurePosixPath(name).parents[:-1]}
    entries |= {name: {"type": "directory", "path": name, "oid": "0" * 40} for name in parents}
    root = PurePosixPath(directory or "")
    return [x for name, x in entries.items() if root in PurePosixPath(name).parents[: None if is_recursive else 1]]


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def send_reply(self, status, body=b"", headers=()):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def find_repo(self, repo_type, name):
        repo = self.server.repos.get(name if repo_type in (None, "models") else f"{repo_type}/{name}")
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        is_authorized = token == TOKEN or (self.command != "POST" and self.server.read_tokens.get(token) == name)
        if repo and (is_authorized or not (repo.private or self.command == "POST")):
            return repo
        self.send_reply(404, headers={"X-Error-Code": "RepoNotFound"})
        return None

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        if match := re.fullmatch(r"/api/(\w+)/([^/]+/[^/]+)(?:/(revision|tree)/([^/]+))?(?:/(.*))?", path):
            if repo := self.find_repo(match[1], match[2]):
                sha, files = repo.get_commit(match[4])
                tree = list_tree(files, match[5], "recursive=true" in self.path.lower())
                info = {
                    "id": match[2],
                    "sha": sha,
                    "private": repo.private,
                    "siblings": [{"rfilename": n} for n in files],
                }
                self.send_reply(200, tree if match[3] == "tree" else info)
        elif not (match := re.fullmatch(r"/(?:(spaces|datasets)/)?([^/]+/[^/]+)/resolve/([^/]+)/(.+)", path)):
            self.send_reply(404)
        elif repo := self.find_repo(match[1], match[2]):
            sha, files = repo.get_commit(match[3])
            if repo.gated:
                self.send_reply(403, headers={"X-Error-Code": "GatedRepo", "X-Error-Message": GATED_MESSAGE})
            elif (data := files.get(match[4])) is None:
                self.send_reply(404, headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": sha})
            elif bounds := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
                self.send_reply(206, data[int(bounds[1]) : int(bounds[2]) + 1])
            else:
                self.send_reply(200, data, {"ETag": f'"{hashlib.sha1(data).hexdigest()}"', "X-Repo-Commit": sha})

    do_HEAD = do_GET

    def do_POST(self):
        path, body = urlsplit(self.path).path, self.rfile.read(int(self.headers["Content-Length"]))
        if path == "/api/validate-yaml":
            return self.send_reply(200, {})
        if match := re.fullmatch(r"/api/datasets/([^/]+/[^/]+)/paths-info/(.+)", path):
            entries = list_tree(self.server.repos[f"datasets/{match[1]}"].get_commit(match[2])[1], "", True)
            return self.send_reply(200, [x for x in entries if x["path"] in parse_qs(body.decode())["paths"]])
        if path == "/api/repos/create":
            request = json.loads(body)
            name = (
                f"{'spaces/' * (request.get('type') == 'space')}{request['organization'] or 'owner'}/{request['name']}"
            )
            exists = name in self.server.repos
            if request.get("type") == "space" and self.server.requires_payment:
                return self.send_reply(402, {"error": PAYMENT_MESSAGE})
            visibility = request.get("visibility", self.server.default_visibility)
            self.server.repos.setdefault(name, Repo(visibility == "private", sdk=request.get("sdk")))
            return self.send_reply(409 if exists else 200, {"url": f"{self.server.url}/{name}"})
        repo_type, name, action = re.match(r"/api/(models|spaces)/([^/]+/[^/]+)/(\w+)", path).groups()
        if not (repo := self.find_repo(repo_type, name)):
            return None
        if action == "secrets":
            repo.secrets[json.loads(body)["key"]] = json.loads(body)["value"]
            return self.send_reply(200, {})
        if action == "preupload":
            files = json.loads(body)["files"]
            return self.send_reply(
                200, {"files": [{"path": f["path"], "uploadMode": "regular", "shouldIgnore": False} for f in files]}
            )
        if name in self.server.failing:
            return self.send_reply(400, {"error": "simulated commit failure"})
        files = dict(repo.files)
        for line in map(json.loads, body.splitlines()):
            if line["key"] == "file":
                files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "deletedFile":
                del files[line["value"]["path"]]
        repo.commits.append(files)
        sha = repo.get_commit(None)[0]
        return self.send_reply(200, {"commitOid": sha, "commitUrl": f"{self.server.url}/{name}/commit/{sha}"})


class FakeHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.repos, self.failing, self.url = {}, set(), f"http://127.0.0.1:{self.server_port}"
        self.default_visibility, self.requires_payment, self.read_tokens = "public", False, {}

    def create_read_token(self, repo_id):
        """A fine-grained token that can only read `repo_id`."""
        token = f"hf_read_{len(self.read_tokens)}"
        self.read_tokens[token] = repo_id
        return token

    def read_card(self, repo_id):
        return ModelCard(self.repos[repo_id].files["README.md"].decode())


def start():
    server = FakeHub()
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    return server
