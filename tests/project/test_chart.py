"""Validates the Helm chart's manifests against their schemas, and runs the real server as they would start it."""

import json
import re
import shutil
import signal
from contextlib import ExitStack
from pathlib import Path

import grpc
import httpx
import jsonschema
import kubernetes_validate
import pytest
import yaml
from charts import CHART, EXAMPLES, Pod, cluster_with, command_of, helm, pods_of, render, secrets_of
from full_size import DEPLOYMENTS, write_config
from prometheus_client.parser import text_string_to_metric_families
from runner.test_hosts import GREEDY, free_ports, statuses, tokens_of
from servers import PATIENCE, wait_for

from tpu_serve import Client
from tpu_serve.cli.flags import given
from tpu_serve.cli.main import parse
from tpu_serve.config import EngineConfig, engine_config
from tpu_serve.planning.dry_run import dry_run
from tpu_serve.planning.targets import GENERATIONS, Target
from tpu_serve.serving.config import ServerConfig

pytestmark = pytest.mark.chart

MINIMAL = dict(model="org/model", tpu=dict(type="v6e", topology="2x2"))
MAXIMAL = dict(
    model="org/model",
    tpu=dict(type="v5p", topology="2x2x4"),
    parallel=dict(stages=2),
    env=[dict(name="A", value="b")],
    image=dict(pullSecrets=["pull"]),
    weights=dict(claimName="downloads"),
    compileCache=dict(claimName="programs"),
    hubToken=dict(secretName="hub"),
    apiKey=dict(secretName="keys"),
    groupSecret=dict(secretName="hosts"),
    serviceAccount=dict(name="ours"),
    service=dict(type="LoadBalancer", annotations={"networking.gke.io/load-balancer-type": "Internal"}),
    resources=dict(requests=dict(memory="100Gi")),
    nodeSelector={"cloud.google.com/gke-spot": "true"},
    tolerations=[dict(key="spot", operator="Exists")],
    podAnnotations=dict(a="b"),
    inferencePool=dict(enabled=True, protocol="grpc", endpointPicker=dict(name="picker")),
    **{name: dict(enabled=True) for name in ("monitoring", "autoscaling", "dashboard")},
)
MULTI_HOST = MINIMAL | dict(tpu=dict(type="v6e", topology="4x4"))
POOL = dict(enabled=True, endpointPicker=dict(name="picker"))
CUSTOM_RESOURCES = yaml.safe_load(Path(__file__).with_name("custom_resources.yaml").read_text())


def strict_schema(schema):
    """Returns the schema with unknown fields forbidden at every level."""
    if "items" in schema:
        return schema | dict(items=strict_schema(schema["items"]))
    if "properties" not in schema:
        return schema
    fields = {name: strict_schema(field) for name, field in schema["properties"].items()}
    return schema | dict(type="object", properties=fields, additionalProperties=False)


def validate(manifest, version):
    if schema := CUSTOM_RESOURCES.get(f"{manifest['apiVersion']} {manifest['kind']}"):
        assert manifest.keys() == {"apiVersion", "kind", "metadata", "spec"}
        jsonschema.validate(manifest["spec"], strict_schema(schema))
        manifest = dict(apiVersion="v1", kind="PodTemplate", metadata=manifest["metadata"])
    kubernetes_validate.validate(manifest, version, strict=True)


@pytest.mark.parametrize("name", [*EXAMPLES, "minimal", "maximal"])
def test_it_lints_and_validates(name):
    values = (EXAMPLES | dict(minimal=MINIMAL, maximal=MAXIMAL))[name]
    linted = helm("lint", "--strict", values=values)
    assert linted.returncode == 0, linted.stdout
    manifests = render(values)
    templates = [dict(apiVersion="v1", kind="PodTemplate", template=pod) for pod in pods_of(manifests)[:2]]
    for manifest in (*manifests.values(), *templates):
        validate(manifest, "1.30" if name == "minimal" else "1.36")


@pytest.mark.parametrize("kind", ["Service", "LeaderWorkerSet", "PodMonitoring", "InferencePool"])
def test_validation_notices_an_unknown_field(kind):
    manifest = render(MAXIMAL)[kind]
    manifest["spec"]["misspelt"] = 1
    with pytest.raises(jsonschema.ValidationError, match="misspelt"):
        validate(manifest, "1.36")


@pytest.mark.parametrize(
    ("tpu", "accelerator", "hosts", "chips", "devices"),
    [
        (("v5e", "1x1"), "tpu-v5-lite-podslice", 1, 1, 1),
        (("v5e", "2x4"), "tpu-v5-lite-podslice", 1, 8, 8),
        (("v6e", "2x4", 4), "tpu-v6e-slice", 2, 4, 8),
        (("v6e", "4x8"), "tpu-v6e-slice", 8, 4, 32),
        (("v5p", "2x2x2"), "tpu-v5p-slice", 2, 4, 8),
        (("v7x", "1x1x1"), "tpu7x", 1, 1, 2),
        (("v7x", "2x2x1"), "tpu7x", 1, 4, 8),
        (("v7x", "2x2x2"), "tpu7x", 2, 4, 16),
    ],
)
def test_the_tpu_values_determine_hosts_chips_and_devices(tpu, accelerator, hosts, chips, devices):
    pods = pods_of(render(MINIMAL | dict(tpu=dict(zip(("type", "topology", "chipsPerHost"), tpu, strict=False)))))
    assert len(pods) == hosts
    for pod in pods:
        nodes = {"cloud.google.com/gke-tpu-accelerator": accelerator, "cloud.google.com/gke-tpu-topology": tpu[1]}
        assert pod["spec"]["nodeSelector"] == nodes
        assert pod["spec"]["containers"][0]["resources"]["limits"] == {"google.com/tpu": chips}
        assert parse(command_of(pod)[1:]).tensor_parallel_size == devices


def test_the_chart_and_the_planner_know_the_same_slices():
    chips = yaml.safe_load((CHART / "files" / "chips.yaml").read_text())
    assert {name: tuple(chip["topologies"]) for name, chip in chips.items()} == {
        name: generation.topologies for name, generation in GENERATIONS.items()
    }
    assert all(chips[name]["devices"] == generation.devices_per_chip for name, generation in GENERATIONS.items())


@pytest.mark.parametrize(
    ("example", "deployment"),
    [
        *zip(
            ["qwen3-30b-fp8", "qwen3-vl-30b-fp8", "glm-4.5-air-fp8", "qwen3-30b-int8", "qwen3-235b"],
            DEPLOYMENTS,
            strict=True,
        )
    ],
)
def test_each_example_is_one_of_the_five_deployments_and_fits(tmp_path, example, deployment):
    model, quantization, target, settings = DEPLOYMENTS[deployment]
    arguments = parse(command_of(pods_of(render(EXAMPLES[example]))[0])[1:])
    ServerConfig(**given(arguments, ServerConfig))
    assert settings.items() <= vars(arguments).items() and Target.parse(target) == Target(
        *EXAMPLES[example]["tpu"].values()
    )
    config = engine_config(given(arguments, EngineConfig))
    assert dry_run(str(write_config(tmp_path, model, quantization)), config, target, False).fits


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (dict(model=""), "model is needed"),
        (dict(tpu=dict(topology="2x2")), "tpu.type is needed"),
        (dict(tpu=dict(type="v4", topology="2x2")), "v7x"),
        (dict(tpu=dict(type="v7x", topology="2x2")), "but v7x comes in 1x1x1, 2x2x1, 2x2x2"),
        (dict(tpu=dict(type="v6e", topology="4x4", chipsPerHost=8)), "the hosts of v6e 4x4 have 4 chips"),
        (dict(parallel=dict(stages=3)), "3 stages cannot share the 4 devices"),
        (dict(parallel=dict(stages=2, partition=[1, 2, 3])), "parallel.partition has 3"),
        (dict(parallel=dict(tensor=8)), "asks for 8 devices, but v6e 2x2 has 4"),
        (dict(parallel=dict(tensor=8), tpu=dict(type="v6e", topology="4x4")), "must use all"),
        (dict(args=["--tensor_parallel_size=2"]), "use the value parallel.tensor"),
        (dict(args=["--ssl-certfile", "a"]), "end TLS at a gateway"),
        (dict(weights=dict(bucket="b")), "go together"),
        (dict(weights=dict(source="bucket", bucket="gs://b")), "name alone"),
        (dict(weights=dict(source="volume")), "needs weights.claimName"),
        (dict(weights=dict(fileCacheGiB=8)), "no use without a bucket"),
        (dict(weights=dict(mountOptions="file-cache:max-size-mb:-1")), "use the value weights.fileCacheGiB"),
        (dict(service=dict(type="LoadBalancer"), apiKey=dict(enabled=False)), "needs apiKey.enabled"),
        (dict(ports=dict(grpc=29501)), "join the hosts"),
        (dict(autoscaling=dict(enabled=True)), "needs monitoring.enabled"),
        (dict(inferencePool=dict(enabled=True)), "endpointPicker.name"),
        (dict(replica=2), "replica"),
    ],
)
def test_an_impossible_combination_says_why(values, message):
    done = helm("template", "tide", values=MINIMAL | values)
    assert done.returncode and message in done.stderr


def test_selectors_reach_the_pods_that_they_mean():
    manifests = render(MAXIMAL)
    labels = [pod["metadata"]["labels"] for pod in pods_of(manifests)[:2]]

    def selected(kind, field="selector"):
        selector = manifests[kind]["spec"][field]
        return [selector.get("matchLabels", selector).items() <= each.items() for each in labels]

    assert selected("Service") == selected("PodMonitoring") == selected("InferencePool") == [True, False]
    assert selected("PodDisruptionBudget") == selected("NetworkPolicy", "podSelector") == [True, True]
    group, target = manifests["LeaderWorkerSet"], manifests["HorizontalPodAutoscaler"]["spec"]["scaleTargetRef"]
    assert target == dict(apiVersion=group["apiVersion"], kind=group["kind"], name=group["metadata"]["name"])
    assert "replicas" not in group["spec"] and target["name"] != manifests["Service"]["metadata"]["name"]


def test_nothing_is_open_by_default():
    manifests = render(MINIMAL | dict(networkPolicy=dict(clients=[])))
    assert manifests["Service"]["spec"]["type"] == "ClusterIP"
    policy = manifests["NetworkPolicy"]["spec"]
    assert policy["ingress"] == [{"from": [dict(podSelector=policy["podSelector"])]}]
    assert manifests["Secret"]["data"] != render(MINIMAL)["Secret"]["data"]
    pod = pods_of(manifests)[0]["spec"]
    assert pod["securityContext"]["runAsNonRoot"] and pod["containers"][0]["securityContext"]["readOnlyRootFilesystem"]


@pytest.mark.parametrize(
    ("chip", "version", "accepted"),
    [
        ("v7x", "v1.33.5-gke.1080000", False),
        ("v7x", "v1.34.0-gke.2011000", False),
        ("v7x", "v1.34.0-gke.2201000", True),
        ("v7x", "v1.35.1-gke.1000", True),
        ("v5p", "v1.30.0-gke.1000", True),
    ],
)
def test_v7x_needs_a_recent_cluster(chip, version, accepted):
    values = MINIMAL | dict(tpu=dict(type=chip, topology="2x2x1"))
    done = helm("template", "tide", f"--kube-version={version}", values=values)
    assert (done.returncode == 0, "v7x needs GKE 1.34" in done.stderr) == (accepted, not accepted)


def test_the_hosts_of_a_group_share_a_secret_of_their_own():
    def sources(manifests):
        variables = [variable for pod in pods_of(manifests) for variable in pod["spec"]["containers"][0]["env"]]
        return [each["valueFrom"]["secretKeyRef"] for each in variables if each["name"] == "TPU_SERVE_GROUP_SECRET"]

    generated = render(MULTI_HOST | dict(apiKey=dict(enabled=False)))
    assert sources(generated) == [dict(name="tide-g", key="group-secret")] * 4 and list(secrets_of(generated)) == [
        "tide-g"
    ]
    provided = render(MAXIMAL)
    assert sources(provided) == [dict(name="hosts", key="group-secret")] * 4 and not secrets_of(provided)
    single_host = render(MINIMAL)
    assert not sources(single_host) and list(secrets_of(single_host)) == ["tide"]


def test_secrets_are_random_and_survive_an_upgrade(tmp_path, monkeypatch):
    monkeypatch.setenv("KUBECACHEDIR", str(tmp_path))
    installed = render(MULTI_HOST)
    values = [
        value
        for each in (installed, render(MULTI_HOST))
        for data in secrets_of(each).values()
        for value in data.values()
    ]
    assert len(set(values)) == 4
    with cluster_with(installed, tmp_path) as flags:
        assert secrets_of(render(MULTI_HOST | dict(replicas=2), *flags)) == secrets_of(installed)


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_a_gke_gateway_gets_its_policies_and_its_probes_get_through(protocol):
    manifests = render(MINIMAL | dict(inferencePool=POOL | dict(protocol=protocol), ports=dict(http=8123)))
    pool = dict(group="inference.networking.k8s.io", kind="InferencePool", name="tide")
    health, backend = (manifests[kind]["spec"] for kind in ("HealthCheckPolicy", "GCPBackendPolicy"))
    assert health["targetRef"] == backend["targetRef"] == pool
    probe = health["default"]["config"]["httpHealthCheck"]
    assert (probe["port"], probe["requestPath"]) == (8123, "/health")
    assert backend["default"] == dict(timeoutSec=3600, connectionDraining=dict(drainingTimeoutSec=100))
    probers = [dict(ipBlock=dict(cidr=cidr)) for cidr in ("35.191.0.0/16", "130.211.0.0/22")]
    assert {"from": probers, "ports": [dict(port=8123)]} in manifests["NetworkPolicy"]["spec"]["ingress"]


def test_another_gateway_gets_no_gke_resources():
    manifests = render(MINIMAL | dict(inferencePool=POOL | dict(gateway="other")))
    assert manifests.keys() - render(MINIMAL).keys() == {"InferencePool"}
    assert manifests["NetworkPolicy"] == render(MINIMAL)["NetworkPolicy"]


@pytest.mark.parametrize(("given_size", "megabytes"), [({}, 4 * 80 * 1024), (dict(fileCacheGiB=1000), 1024000)])
def test_a_bucket_is_downloaded_in_parallel_into_a_bounded_cache(given_size, megabytes):
    for pod in pods_of(render(MULTI_HOST | dict(weights=dict(source="bucket", bucket="b", **given_size)))):
        volumes = {volume["name"]: volume for volume in pod["spec"]["volumes"]}
        options = set(volumes["weights"]["csi"]["volumeAttributes"]["mountOptions"].split(","))
        expected = ("enable-parallel-downloads:true", "cache-file-for-range-read:true", f"max-size-mb:{megabytes}")
        assert {"implicit-dirs", *(f"file-cache:{option}" for option in expected)} <= options
        assert volumes["gke-gcsfuse-cache"]["emptyDir"] == dict(medium="Memory")


def test_the_file_cache_can_be_turned_off():
    for pod in pods_of(render(MULTI_HOST | dict(weights=dict(source="bucket", bucket="b", fileCacheGiB=0)))):
        volumes = {volume["name"]: volume for volume in pod["spec"]["volumes"]}
        options = volumes["weights"]["csi"]["volumeAttributes"]["mountOptions"]
        assert re.fullmatch(r"implicit-dirs,uid=\d+,gid=\d+", options) and "gke-gcsfuse-cache" not in volumes


def test_special_characters_reach_the_command_unchanged():
    model, template = 'a: "b" #$(TPU_SERVE_API_KEY)', "--chat-template={{ $$ }}\n---\n$(HOME)"
    arguments = parse(command_of(pods_of(render(MINIMAL | dict(model=model, args=[template])))[0])[1:])
    assert (arguments.model_flag, f"--chat-template={arguments.chat_template}") == (model, template)


def named_metrics(manifests):
    """Returns the metric that the autoscaler uses, with its type, and the metrics that the dashboard queries."""
    (scaled_on,) = manifests["HorizontalPodAutoscaler"]["spec"]["metrics"]
    _, gauge, kind = scaled_on["pods"]["metric"]["name"].split("|")
    panels = json.loads(manifests["ConfigMap"]["data"]["tpu-serve.json"])["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    return (gauge, kind), {name for query in queries for name in re.findall(r"([\w:]+){", query)}


@pytest.mark.parametrize("tpu", [dict(topology="2x2"), dict(topology="2x4", chipsPerHost=4)], ids=["one host", "two"])
def test_the_manifests_run_the_real_server_from_start_to_drain(long_qwen, tmp_path, tpu):
    http = free_ports()
    values = dict(model="tiny", tpu=dict(type="v6e", **tpu), ports=dict(http=http, grpc=http + 1))
    values |= dict(
        weights=dict(source="volume", claimName="models"), args=["--dtype=float32", "--max-num-batched-tokens=2"]
    )
    values |= dict(inferencePool=POOL | dict(protocol="grpc"))
    manifests = render(values | {name: dict(enabled=True) for name in ("monitoring", "autoscaling", "dashboard")})
    shutil.copytree(long_qwen.folder, tmp_path / "models" / "tiny")
    templates, secrets = pods_of(manifests), secrets_of(manifests)

    def started(index):
        webhook = dict(LWS_LEADER_ADDRESS="127.0.0.1", LWS_GROUP_SIZE=str(len(templates)), LWS_WORKER_INDEX=str(index))
        cache_all = dict(JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0")
        return Pod(templates[index], secrets, tmp_path, **cache_all, **(webhook if len(templates) > 1 else {}))

    with ExitStack() as stack:
        leader = stack.enter_context(started(0))
        leader.logged("Listening on")
        assert leader.probes() == (False, False, True)
        pods = [leader, *(stack.enter_context(started(index)) for index in range(1, len(templates)))]
        assert leader.ready().probes() == (True, True, True)
        assert any((tmp_path / "cache").rglob("jit_step*"))

        target, key = f"127.0.0.1:{leader.port_named('grpc')}", leader.environment["TPU_SERVE_API_KEY"]
        with Client(target, timeout=PATIENCE) as anonymous, pytest.raises(grpc.RpcError) as caught:
            anonymous.generate([1])
        assert caught.value.code() == grpc.StatusCode.UNAUTHENTICATED
        client = stack.enter_context(Client(target, api_key=key, timeout=PATIENCE))
        assert client.generate([1, 2], max_tokens=8, **GREEDY).choices[0].token_ids == long_qwen.greedy([1, 2], 8)

        (endpoint,) = manifests["PodMonitoring"]["spec"]["endpoints"]
        page = httpx.get(f"http://127.0.0.1:{leader.port_named(endpoint['port'])}{endpoint['path']}", trust_env=False)
        families = list(text_string_to_metric_families(page.text))
        scaled_on, shown = named_metrics(manifests)
        assert scaled_on in [(family.name, family.type) for family in families]
        labelled = {sample.name for family in families for sample in family.samples if "model_name" in sample.labels}
        assert len(shown) > 9 and shown <= labelled

        probe = manifests["HealthCheckPolicy"]["spec"]["default"]["config"]["httpHealthCheck"]
        assert httpx.get(f"http://127.0.0.1:{probe['port']}{probe['requestPath']}", trust_env=False).status_code == 200
        plugins = yaml.safe_load(manifests["tide-picker"]["data"]["config.yaml"])["plugins"]
        (source,) = [plugin["parameters"] for plugin in plugins if plugin["type"] == "metrics-data-source"]
        scraped = httpx.get(f"http://127.0.0.1:{source['port']}{source['path']}", trust_env=False).text
        assert "vllm:num_requests_waiting{" in scraped and "vllm:cache_config_info{" in scraped

        # This stream keeps the server draining until it is closed.
        long_stream = client.generate_stream([1], max_tokens=8000, **GREEDY)
        stream = client.generate_stream([1, 2], max_tokens=30, **GREEDY)
        _, first = next(long_stream), next(stream)
        for pod in pods:
            pod.process.send_signal(signal.SIGTERM)
        wait_for(lambda: leader.probes() == (False, False, True))
        assert tokens_of([first, *stream]) == long_qwen.greedy([1, 2], 30)
        long_stream.close()
        assert statuses(pods) == [0] * len(pods)
        unwanted = ["Traceback", key, leader.environment.get("TPU_SERVE_GROUP_SECRET", key)]
        assert not any(word in pod.log for word in unwanted for pod in pods)

    for template in templates:
        pre_stop = template["spec"]["containers"][0]["lifecycle"]["preStop"]["sleep"]["seconds"]
        drain = parse(command_of(template)[1:]).shutdown_timeout
        assert template["spec"]["terminationGracePeriodSeconds"] > pre_stop + drain
