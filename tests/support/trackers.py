"""Stand-ins for MLflow's and wandb's servers, on this machine, which the real clients talk to."""

import gzip
import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_GET(self):
        content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.headers.get("Content-Encoding") == "gzip":
            content = gzip.decompress(content)
        address = urlsplit(self.path)
        request = dict(parse_qsl(address.query))
        with suppress(ValueError):
            request |= json.loads(content)
        service = self.server.service
        service.requests += 1
        if service.outage == "hangs":
            return service.is_gone.wait()
        status, answer = (service.outage, "No.") if service.outage else service.answer(address.path, request)
        body = json.dumps(answer).encode()
        with suppress(OSError):  # The client may have given up.
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", len(body))
            self.end_headers()
            self.wfile.write(body)
        return None

    do_POST = do_PUT = do_GET


class _Service:
    outage = None
    """The HTTP status that answers every request, or "hangs"."""
    requests = 0

    @contextmanager
    def running(self):
        self.is_gone = threading.Event()
        with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
            server.service = self
            self.host = f"127.0.0.1:{server.server_port}"
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
            try:
                yield self
            finally:
                self.is_gone.set()
                server.shutdown()


class MLflowServer(_Service):
    def __init__(self):
        self.runs = {}

    @property
    def run(self):
        (run,) = self.runs.values()
        return run

    def history(self, name):
        """The steps and values of a metric, in the order in which they came."""
        return [(int(each["step"]), each["value"]) for each in self.run["metrics"] if each["key"] == name]

    def answer(self, path, request):
        action = path.rpartition("/")[2]
        if action == "get-by-name":
            return 200, {"experiment": {"experiment_id": "1", "lifecycle_stage": "active"}}
        if action == "create":
            request["run_id"] = f"run{len(self.runs)}"
            self.runs[request["run_id"]] = {"status": "RUNNING", "metrics": [], "params": [], "tags": []}
        if (run := self.runs.get(request.get("run_id"))) is None:
            return 404, {"error_code": "RESOURCE_DOES_NOT_EXIST", "message": "There is no such run."}
        for kind in ("metrics", "params"):
            run[kind] += request.get(kind, [])
        run["status"] = request.get("status", run["status"])
        info = {"run_id": request["run_id"], "experiment_id": "1", "status": run["status"], "lifecycle_stage": "active"}
        return 200, {"run": {"info": info, "data": {"params": run["params"]}}, "run_info": info}


class WandbServer(_Service):
    def __init__(self):
        self.ids, self.rows, self.exit_codes = set(), {}, []

    def history(self, name):
        return [(row["trainer/global_step"], row[name]) for _, row in sorted(self.rows.items()) if name in row]

    def answer(self, path, request):
        if path.endswith("/file_stream"):
            lines = request.get("files", {}).get("wandb-history.jsonl", {"content": [], "offset": 0})
            self.rows |= dict(enumerate(map(json.loads, lines["content"]), lines["offset"]))
            self.exit_codes += [request["exitcode"]] if "exitcode" in request else []
            return 200, {}
        query, variables = request.get("query", ""), request.get("variables") or {}
        project = {"id": "p", "name": "isotron", "entity": {"id": "e", "name": "me"}}
        if "upsertBucket" in query:
            self.ids.add(name := variables.get("name") or variables["id"])
            return 200, {"data": {"upsertBucket": {"bucket": {"id": name, "name": name, "project": project}}}}
        if "RunResumeStatus" in query:
            return 200, {"data": {"model": project | {"bucket": self._resumed_run() if self.ids else None}}}
        if "createRunFiles" in query:
            files = [{"name": name, "uploadUrl": f"http://{self.host}/upload"} for name in variables["files"]]
            return 200, {"data": {"createRunFiles": {"runID": variables["run"], "uploadHeaders": [], "files": files}}}
        return 200, {"data": {}}

    def _resumed_run(self):
        last = json.dumps(self.rows[max(self.rows)] if self.rows else {})
        counts = {"historyLineCount": len(self.rows), "logLineCount": 0, "eventsLineCount": 0}
        tails = {"historyTail": json.dumps([last] if self.rows else []), "eventsTail": "[]"}
        return {"summaryMetrics": last, "config": "{}", "wandbConfig": '{"t": 1}', **counts, **tails}
