"""Renders the chart with helm, and runs a pod's container as a process."""

import base64
import json
import os
import re
import subprocess
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
import yaml
from servers import COMMAND, PATIENCE, Server

DEPLOY = Path(__file__).parents[1] / "deploy"
CHART = DEPLOY / "helm" / "tpu-serve"
EXAMPLES = {path.stem: yaml.safe_load(path.read_text()) for path in sorted((DEPLOY / "examples").glob("*.yaml"))}


def helm(*arguments, values):
    command = ["helm", *arguments, CHART, "--values", "-"]
    return subprocess.run(command, input=json.dumps(values), capture_output=True, text=True, check=False)


def render(values, *flags):
    """Renders the chart as the release "tide", and returns the manifests by kind.

    A Secret or a ConfigMap that is not named after the release is keyed by its name instead.
    """

    def key(manifest):
        name = manifest["metadata"]["name"]
        return name if manifest["kind"] in ("Secret", "ConfigMap") and name != "tide" else manifest["kind"]

    done = helm("template", "tide", *flags, values=values)
    assert done.returncode == 0, done.stderr
    manifests = list(filter(None, yaml.safe_load_all(done.stdout)))
    by_key = {key(manifest): manifest for manifest in manifests}
    assert len(by_key) == len(manifests)
    return by_key


def secrets_of(manifests):
    """Returns the data of each Secret, by the Secret's name."""
    return {each["metadata"]["name"]: each["data"] for each in manifests.values() if each["kind"] == "Secret"}


@contextmanager
def cluster_with(manifests, folder):
    """Runs a fake Kubernetes API server on loopback that holds the manifests' Secrets. Yields helm's flags for it."""
    versions = {each["apiVersion"] for each in manifests.values()}
    groups = [(version, *version.split("/")) for version in versions - {"v1"}]
    groups = [
        dict(name=name, versions=[dict(groupVersion=group_version, version=version)])
        for group_version, name, version in groups
    ]
    responses = {
        "/version": dict(major="1", minor="34", gitVersion="v1.34.1"),
        "/api": dict(kind="APIVersions", versions=["v1"]),
        "/apis": dict(kind="APIGroupList", groups=groups),
    }
    for each in manifests.values():
        version, kind = each["apiVersion"], each["kind"]
        path = "/api/v1" if version == "v1" else f"/apis/{version}"
        listed = responses.setdefault(path, dict(kind="APIResourceList", groupVersion=version, resources=[]))
        listed["resources"].append(dict(name=f"{kind.lower()}s", kind=kind, namespaced=True, verbs=["get"]))
        if kind == "Secret":
            responses[f"/api/v1/namespaces/default/secrets/{each['metadata']['name']}"] = each

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            response = responses.get(self.path.partition("?")[0])
            self.send_response(200 if response else 404)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(response or {}).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        config = {
            "clusters": [dict(name="ours", cluster=dict(server=f"http://127.0.0.1:{server.server_port}"))],
            "contexts": [dict(name="ours", context=dict(cluster="ours", namespace="default"))],
            "current-context": "ours",
        }
        (folder / "kubeconfig").write_text(json.dumps(config))
        yield [
            f"--kubeconfig={folder / 'kubeconfig'}",
            "--dry-run=server",
            "--is-upgrade",
            "--disable-openapi-validation",
        ]
        server.shutdown()


def pods_of(manifests):
    """Returns the pod template of each host in one replica, starting with the leader."""
    if "Deployment" in manifests:
        return [manifests["Deployment"]["spec"]["template"]]
    group = manifests["LeaderWorkerSet"]["spec"]["leaderWorkerTemplate"]
    return [group["leaderTemplate"], *[group["workerTemplate"]] * (group["size"] - 1)]


def command_of(pod):
    """Returns the container's command line, as the kubelet expands it."""
    (container,) = pod["spec"]["containers"]
    arguments = container["command"] + container["args"]
    assert not any(re.search(r"\$\(", word.replace("$$", "")) for word in arguments)
    return [word.replace("$$", "$") for word in arguments]


class Pod(Server):
    """Runs a pod's container as a local process. Its mounts are folders under `root`, and its chips are CPU devices."""

    def __init__(self, pod, secrets, root, **injected):
        (self.container,) = pod["spec"]["containers"]
        mounts = [mount["mountPath"] for mount in self.container["volumeMounts"]]
        for mount in mounts:
            (root / mount[1:]).mkdir(exist_ok=True)

        def mounted(text):
            return re.sub(rf"(^|=)({'|'.join(mounts)})(?=/|$)", lambda found: f"{found[1]}{root}{found[2]}", text)

        def value(variable):
            if "value" in variable:
                return mounted(variable["value"])
            source = variable["valueFrom"]["secretKeyRef"]
            return base64.b64decode(secrets[source["name"]][source["key"]]).decode()

        self.environment = {variable["name"]: value(variable) for variable in self.container["env"]}
        chips = str(self.container["resources"]["limits"]["google.com/tpu"])
        no_tpu = dict(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES=chips, PJRT_NPROC="16", TPU_SKIP_MDS_QUERY="1")
        image = dict(PATH=str(COMMAND.parent), TMPDIR=str(root / "tmp"))  # like the image, this has no compiler
        image |= {name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ}
        self.start(list(map(mounted, command_of(pod))), image | self.environment | no_tpu | injected)

    def __enter__(self):
        return self

    def port_named(self, name):
        return next(port["containerPort"] for port in self.container["ports"] if port["name"] == name)

    def probes(self):
        """Returns whether the startup, readiness and liveness probes pass."""

        def passes(request):
            url = f"http://127.0.0.1:{self.port_named(request['port'])}{request['path']}"
            return httpx.get(url, timeout=PATIENCE, trust_env=False).status_code < 400

        return tuple(passes(self.container[f"{kind}Probe"]["httpGet"]) for kind in ("startup", "readiness", "liveness"))
