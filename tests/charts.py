"""Renders the chart with helm, and runs a pod's container as a process."""

import base64
import json
import os
import re
import subprocess
from pathlib import Path

import httpx
import yaml
from servers import COMMAND, PATIENCE, Server

DEPLOY = Path(__file__).parents[1] / "deploy"
CHART = DEPLOY / "helm" / "tpu-serve"
EXAMPLES = {path.stem: yaml.safe_load(path.read_text()) for path in sorted((DEPLOY / "examples").glob("*.yaml"))}


def helm(*words, values):
    command = ["helm", *words, CHART, "--values", "-"]
    return subprocess.run(command, input=json.dumps(values), capture_output=True, text=True, check=False)


def render(values):
    """The manifests, by kind."""
    done = helm("template", "tide", values=values)
    assert done.returncode == 0, done.stderr
    manifests = list(filter(None, yaml.safe_load_all(done.stdout)))
    by_kind = {manifest["kind"]: manifest for manifest in manifests}
    assert len(by_kind) == len(manifests)
    return by_kind


def pods_of(manifests):
    """The template of each host of one replica."""
    if "Deployment" in manifests:
        return [manifests["Deployment"]["spec"]["template"]]
    group = manifests["LeaderWorkerSet"]["spec"]["leaderWorkerTemplate"]
    return [group["leaderTemplate"], *[group["workerTemplate"]] * (group["size"] - 1)]


def command_of(pod):
    """As the kubelet expands it."""
    (container,) = pod["spec"]["containers"]
    words = container["command"] + container["args"]
    assert not any(re.search(r"\$\(", word.replace("$$", "")) for word in words)
    return [word.replace("$$", "$") for word in words]


class Pod(Server):
    """Its mounts lie under `root`, and each of its chips is a CPU device."""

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
        image = dict(PATH=str(COMMAND.parent), TMPDIR=str(root / "tmp"))  # which has no compiler either
        image |= {name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ}
        self.start(list(map(mounted, command_of(pod))), image | self.environment | no_tpu | injected)

    def __enter__(self):
        return self

    def port_named(self, name):
        return next(port["containerPort"] for port in self.container["ports"] if port["name"] == name)

    def probes(self):
        """Whether the startup, the readiness and the liveness probe pass."""

        def passes(request):
            url = f"http://127.0.0.1:{self.port_named(request['port'])}{request['path']}"
            return httpx.get(url, timeout=PATIENCE, trust_env=False).status_code < 400

        return tuple(passes(self.container[f"{kind}Probe"]["httpGet"]) for kind in ("startup", "readiness", "liveness"))
