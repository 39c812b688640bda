"""The Hub's side of model repositories that are written to: branches, commits and large files."""

import base64
import hashlib
import json
import re
from urllib.parse import parse_qs, unquote, urlsplit

from fake_hub import Handler

DATE = "2026-01-01T00:00:00.000Z"


def allow_writing(hub):
    hub.private, hub.branches, hub.large, hub.token = {}, {}, {}, "hf_planted_hub_secret"
    hub.commits = []  # the branch of each
    hub.RequestHandlerClass = WritingHandler
    return hub


def commit(hub, repo, branch, files):
    name = hashlib.sha1(repr((repo, branch, len(hub.revisions))).encode()).hexdigest()
    hub.revisions[repo, name] = hub.branches[repo][branch] = name, files
    return name


def is_large(name):
    return name.endswith(".safetensors")


def described(name, content):
    blob = hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()
    found = {"type": "file", "path": name, "size": len(content), "oid": blob}
    large = {"oid": hashlib.sha256(content).hexdigest(), "size": len(content), "pointerSize": 130}
    return found | {"lfs": large, "oid": "0" * 40} if is_large(name) else found


class WritingHandler(Handler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        if self.has_trouble(path.partition("/checkpoint-")[0].partition("/probe-")[0]):
            return None
        if path.startswith("/large/"):
            hub.large[path.removeprefix("/large/")] = body
            return self.reply({})
        if self.headers["Authorization"] != f"Bearer {hub.token}":
            return self.reply({"error": "Invalid credentials in Authorization header"}, 401)
        if path == "/api/validate-yaml":
            return self.reply({})
        if path == "/api/repos/create":
            asked = json.loads(body)
            repo = f"{asked.get('organization') or 'me'}/{asked['name']}"
            if not (known := repo in hub.private):
                hub.private[repo], hub.branches[repo] = asked.get("private", asked.get("visibility") == "private"), {}
                commit(hub, repo, "main", {})
            return self.reply({"url": f"{hub.url}/{repo}"}, 409 if known else 200)
        if path.endswith("/info/lfs/objects/batch"):
            upload = lambda one: {"actions": {"upload": {"href": f"{hub.url}/large/{one['oid']}"}}}  # noqa: E731
            return self.reply({"objects": [one | upload(one) for one in json.loads(body)["objects"]]})
        repo, action, branch, file = re.fullmatch(
            r"(?:/api/models)?/([^/]+/[^/]+)(?:/([^/]+))?(?:/([^/]+))?(?:/(.*))?", path
        ).groups()
        branches = hub.branches[repo]
        if action is None:
            return self.reply({"id": repo, "private": hub.private[repo], "sha": branches["main"][0]})
        if action == "refs":
            refs = [{"name": name, "ref": f"refs/heads/{name}", "targetCommit": branches[name][0]} for name in branches]
            return self.reply({"branches": refs, "tags": [], "converts": []})
        if action == "branch" and self.command == "POST":
            if not (known := branch in branches):
                branches[branch] = hub.revisions[repo, json.loads(body)["startingPoint"]]
            return self.reply({}, 409 if known else 200)
        if not (found := branches.get(branch) or hub.revisions.get((repo, branch))):
            return self.answer(404, headers={"X-Error-Code": "RevisionNotFound"})
        return self.on_branch(repo, action, branch, file, body, *found)

    def on_branch(self, repo, action, branch, file, body, head, files):
        hub = self.server
        if action == "branch":
            del hub.branches[repo][branch]
            return self.reply({})
        if action == "commits":
            ends = [head, next(name for other, name in hub.revisions if other == repo)]
            return self.reply([{"id": end, "authors": [], "date": DATE, "title": "", "message": ""} for end in ends])
        if action in ("paths-info", "tree"):
            asked = files if action == "tree" else parse_qs(body.decode())["paths"]
            return self.reply([described(name, files[name]) for name in asked if name in files])
        if action == "preupload":
            names = [one["path"] for one in json.loads(body)["files"]]
            modes = [{"path": name, "uploadMode": "lfs" if is_large(name) else "regular"} for name in names]
            return self.reply({"files": [mode | {"shouldIgnore": False} for mode in modes]})
        if action == "commit":
            files = dict(files)
            for line in map(json.loads, body.splitlines()):
                kind, value = line["key"], line["value"]
                if kind == "deletedFile":
                    del files[value["path"]]
                elif kind != "header":
                    content = hub.large[value["oid"]] if kind == "lfsFile" else base64.b64decode(value["content"])
                    files[value["path"]] = content
            name = commit(hub, repo, branch, files)
            hub.commits.append(branch)
            return self.reply({"commitUrl": f"{hub.url}/{repo}/commit/{name}", "commitOid": name})
        assert action == "resolve", action
        return self.send_file(files.get(file), {"X-Repo-Commit": head})

    do_HEAD = do_POST = do_PUT = do_DELETE = do_GET

    def reply(self, content, status=200):
        self.answer(status, json.dumps(content).encode(), {"Content-Type": "application/json"})
