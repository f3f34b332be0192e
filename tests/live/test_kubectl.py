"""What the real kubectl makes of our arguments, seen by an API server that refuses every exec."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import pytest
from harness import hangscope, needs

pytestmark = [needs("kubectl"), pytest.mark.long]
PODS = "/api/v1/namespaces/team/pods"
POD = {
    "apiVersion": "v1",
    "kind": "Pod",
    "metadata": {"name": "train-0", "namespace": "team"},
    "spec": {"containers": [{"name": "logs"}, {"name": "pytorch"}]},
    "status": {"phase": "Running"},
}
ANSWERS = {
    "/version": {"major": "1", "minor": "32", "gitVersion": "v1.32.0"},
    "/api": {"kind": "APIVersions", "versions": ["v1"]},
    "/apis": {"kind": "APIGroupList", "groups": []},
    "/api/v1": {
        "kind": "APIResourceList",
        "groupVersion": "v1",
        "resources": [{"name": "pods", "kind": "Pod", "namespaced": True, "verbs": ["get"]}],
    },
    PODS: {"apiVersion": "v1", "kind": "PodList", "items": [POD]},
    f"{PODS}/train-0": POD,
}
REFUSAL = {"apiVersion": "v1", "kind": "Status", "status": "Failure", "code": 403}
REFUSAL |= {"reason": "Forbidden", "message": 'pods "train-0" is forbidden'}


class Api(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        self.server.asked[url.path] = parse_qs(url.query)
        body = json.dumps(ANSWERS.get(url.path, REFUSAL)).encode()
        self.send_response(200 if url.path in ANSWERS else 403)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_GET


def test_asks_for_the_pods_and_runs_the_collector_in_each(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Api) as server:
        server.asked = {}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        options = ["--k8s", "app in (train,eval)", "--namespace", "team", "--container", "pytorch"]
        options.append(f"--transport-option=--server=http://127.0.0.1:{server.server_port}")
        variables = {"HOME": str(tmp_path), "KUBECONFIG": "/dev/null", "NO_PROXY": "127.0.0.1"}
        refusal = hangscope("attach", *options, env=variables)
        server.shutdown()
    assert (refusal.returncode, "train-0: forbidden" in refusal.stderr) == (2, True), refusal.stderr
    assert server.asked[PODS]["labelSelector"] == ["app in (train,eval)"]
    asked = server.asked[f"{PODS}/train-0/exec"]
    assert asked["command"][:2] == ["sh", "-c"]
    assert (asked["container"], asked["stdin"], "tty" in asked) == (["pytorch"], ["true"], False)
