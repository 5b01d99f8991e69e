"""As much of a wandb server as the real client needs, on loopback. It keeps what it is sent."""

import gzip
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

KEY = "a" * 40


@dataclass
class Run:
    keys: dict = field(default_factory=dict)
    # By their offsets.
    lines: dict = field(default_factory=dict)
    summary: dict = field(default_factory=dict)
    exit_code: int | None = None

    @property
    def history(self):
        return [json.loads(self.lines[offset]) for offset in sorted(self.lines)]

    @property
    def steps(self):
        return [row["_step"] for row in self.history]


class Server:
    def __init__(self):
        self.runs, self.trials, self.port = {}, [], 0
        self.refusing = False
        self.start()

    @property
    def env(self):
        return {
            "WANDB_MODE": None,
            "WANDB_BASE_URL": f"http://127.0.0.1:{self.port}",
            "WANDB_API_KEY": KEY,
            "HOME": str(Path.cwd()),
        }

    def start(self):
        self._http = ThreadingHTTPServer(("127.0.0.1", self.port), Handler)
        self._http.owner, self.port = self, self._http.server_address[1]
        threading.Thread(target=self._http.serve_forever, daemon=True).start()

    def stop(self):
        self._http.shutdown()
        self._http.server_close()

    def answer(self, query, given):
        project = {"id": "p", "name": "runner", "entity": {"id": "e", "name": "team"}}
        if "upsertBucket" in query:
            name = given.get("name") or given["id"]
            run = self.runs.setdefault(name, Run())
            run.keys |= {key: value for key, value in given.items() if value is not None}
            bucket = {"id": name, "name": name, "displayName": run.keys.get("displayName")}
            bucket |= {"project": project, "historyLineCount": len(run.lines)}
            return {"upsertBucket": {"bucket": bucket, "inserted": True}}
        if "RunResumeStatus" in query:
            return {"model": {**project, "bucket": self._resumed(given["name"])}}
        if "createRunFiles" in query:
            return {"createRunFiles": {"runID": "r", "uploadHeaders": [], "files": []}}
        if "createArtifact" in query:
            # As if it had the table's files already.
            stored = {"id": "a", "state": "COMMITTED", "artifactSequence": {}}
            return {"createArtifact": {"artifact": stored}}
        if "ArtifactType" in query:
            return {"project": None}
        if "createAgent" in query:
            return {"createAgent": {"agent": {"id": "agent"}}}
        if "agentHeartbeat" in query:
            commands = json.dumps([self.trials.pop(0)] if self.trials else [])
            return {"agentHeartbeat": {"agent": {"id": "agent"}, "commands": commands}}
        if re.search(r"\bsweep\(", query):
            sweep = {"id": "s", "name": "tuning", "state": "RUNNING", "config": self.sweep}
            return {"project": {"sweep": {**sweep, "runs": {"edges": []}}}}
        if "viewer" in query:
            return {"viewer": {"id": "u", "entity": "team", "username": "user", "flags": "{}"}}
        return {}

    def _resumed(self, name):
        if not (run := self.runs.get(name)):
            return None
        tail = [run.lines[max(run.lines)]] if run.lines else []
        return {
            **{"id": name, "name": name, "summaryMetrics": json.dumps(run.summary)},
            **{"historyLineCount": len(run.lines), "historyTail": json.dumps(tail)},
            **{"logLineCount": 0, "eventsLineCount": 0, "eventsTail": "[]", "tags": []},
            **{"config": run.keys.get("config", "{}"), "wandbConfig": '{"t": 1}'},
        }

    def stream(self, name, sent):
        run, files = self.runs[name], sent.get("files", {})
        if history := files.get("wandb-history.jsonl"):
            run.lines |= dict(enumerate(history["content"], history["offset"]))
        if summary := files.get("wandb-summary.json"):
            run.summary = json.loads(summary["content"][-1])
        if sent.get("complete"):
            run.exit_code = sent["exitcode"]
        return {"exitcode": None, "limits": {}}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body, server = self.rfile.read(int(self.headers["Content-Length"])), self.server.owner
        sent = json.loads(gzip.decompress(body) if self.headers["Content-Encoding"] else body)
        if server.refusing:
            self.reply({"errors": [{"message": "user is not logged in"}]}, 401)
        elif self.path.endswith("/file_stream"):
            self.reply(server.stream(self.path.split("/")[-2], sent))
        else:
            self.reply({"data": server.answer(sent.get("query", ""), sent.get("variables") or {})})

    def reply(self, value, status=200):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(value).encode())

    def log_message(self, *arguments):
        pass
