"""What a schema cannot check: that the manifests agree with the code and with each other."""

import re
import subprocess
from pathlib import Path

import pytest
import ray
import yaml
from ray.serve.schema import ServeDeploySchema

from serve_app.app import ENGINE_DRAIN_S, GATEWAY_DRAIN_S
from serve_app.config import parse_settings
from serve_app.http.auth import KEY_VARIABLE, METRICS_KEY_VARIABLE
from tests.support.children import ROOT

MONITORING = ROOT / "k8s/components/monitoring"
SERVICE = "RayService", "warmroute"


def groups_of(objects):
    cluster = objects[SERVICE]["spec"]["rayClusterConfig"]
    return cluster["headGroupSpec"], *cluster["workerGroupSpecs"]


def stop_times(objects, group):
    """The seconds after SIGTERM at which Ray stops draining, and at which the pod is killed."""
    pod = group["template"]["spec"]
    own = {variable["name"]: variable.get("value") for variable in pod["containers"][0]["env"]}
    environment = objects["ConfigMap", "warmroute-environment"]["data"] | own
    drain_s = int(environment["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"])
    return drain_s, pod["terminationGracePeriodSeconds"]


@pytest.mark.parametrize(("overlay", "device"), [("cpu", "cpu"), ("gpu", "cuda")])
def test_an_overlay_has_room_for_what_its_settings_ask(build, overlay, device):
    objects = build(overlay)
    spec = objects[SERVICE]["spec"]
    cluster = spec["rayClusterConfig"]
    (application,) = ServeDeploySchema(**yaml.safe_load(spec["serveConfigV2"])).applications
    settings = parse_settings(application.args)
    engines, gateways = cluster["workerGroupSpecs"]
    assert (settings.device, cluster["rayVersion"]) == (device, ray.__version__)
    assert engines["maxReplicas"] >= settings.effective_max_replicas
    assert gateways["maxReplicas"] >= 2 * settings.effective_max_gateways

    wanted = application.deployments[0].ray_actor_options
    limits = engines["template"]["spec"]["containers"][0]["resources"]["limits"]
    assert wanted.num_cpus == int(limits["cpu"])
    assert (wanted.num_gpus or 0) == int(limits.get("nvidia.com/gpu", 0)) == (device == "cuda")

    assert spec["rayClusterDeletionDelaySeconds"] > GATEWAY_DRAIN_S
    for group in engines, gateways:
        drain_s, grace_s = stop_times(objects, group)
        assert grace_s > drain_s > max(ENGINE_DRAIN_S, GATEWAY_DRAIN_S)
    budget = objects["PodDisruptionBudget", "warmroute-gateways"]["spec"]
    assert budget["minAvailable"] < settings.min_gateways  # or no drain would ever end

    policy = objects["NetworkPolicy", "warmroute"]["spec"]
    guarded = policy["podSelector"]["matchLabels"]
    for group in groups_of(objects):
        (container,) = group["template"]["spec"]["containers"]
        assert container["image"] == f"warmroute:{overlay}"
        assert "ephemeral-storage" in container["resources"]["requests"]
        assert guarded.items() <= group["template"]["metadata"]["labels"].items()
    assert [rule["ports"] for rule in policy["ingress"] if "from" not in rule] == [[{"port": 8000}]]


def test_a_single_gpu_changes_clusters_with_most_of_a_requests_wait_left(build):
    objects = build("gpu", "single-gpu", "head-fault-tolerance")
    spec, (_, engines, gateways) = objects[SERVICE]["spec"], groups_of(objects)
    settings = parse_settings(yaml.safe_load(spec["serveConfigV2"])["applications"][0]["args"])
    drain_s, grace_s = stop_times(objects, engines)
    assert drain_s < grace_s
    assert spec["rayClusterDeletionDelaySeconds"] + grace_s < settings.queue_timeout_s / 4
    assert stop_times(objects, gateways)[0] > GATEWAY_DRAIN_S


def test_kuberay_waits_for_the_head_to_stop_and_for_redis_to_be_cleaned(build):
    objects = build("gpu", "head-fault-tolerance")
    drain_s, grace_s = stop_times(objects, groups_of(objects)[0])
    annotations = objects[SERVICE]["metadata"]["annotations"]
    job_deadline_s, worker_reconnect_s = 300, 600  # KubeRay's
    assert drain_s < grace_s < int(annotations["ray.io/gcs-ft-deletion-timeout"]) - job_deadline_s
    assert grace_s < worker_reconnect_s / 2  # the next head starts only when this one has gone


@pytest.mark.parametrize("overlay", ["cpu", "gpu"])
def test_only_the_engines_reach_the_kv_store_and_its_volume_has_room(build, overlay):
    objects = build(overlay, "kv-store", "kv-store-s3", "shared-model-cache")
    head, engines, gateways = groups_of(objects)
    assert "kv-store" not in yaml.safe_dump([head, gateways])

    config = (ROOT / f"k8s/overlays/{overlay}/model.yaml").read_text().replace("# kv_", "kv_")
    (application,) = yaml.safe_load(yaml.safe_load(config)["spec"]["serveConfigV2"])["applications"]
    settings, pod = parse_settings(application["args"]), engines["template"]["spec"]
    (container,) = pod["containers"]
    # A folder below the mount, since the volume's root belongs to another user.
    mounts = {Path(mount["mountPath"]): mount["name"] for mount in container["volumeMounts"]}
    (volume,) = (v for v in pod["volumes"] if v["name"] == mounts[Path(settings.kv_store).parent])
    claim = objects["PersistentVolumeClaim", volume["persistentVolumeClaim"]["claimName"]]["spec"]
    size = int(claim["resources"]["requests"]["storage"].removesuffix("Gi")) * 2**30
    assert (size > 1.1e9 * settings.kv_store_gb, claim["accessModes"]) == (True, ["ReadWriteMany"])
    assert settings.handover_timeout_s < stop_times(objects, engines)[0]

    secret = container["envFrom"][-1]["secretRef"]["name"]
    assert f"create secret generic {secret} " in (ROOT / "docs/kubernetes.md").read_text()
    assert objects["NetworkPolicy", "warmroute"]["spec"]["policyTypes"] == ["Ingress"]  # S3 is out


def test_every_pod_follows_edits_of_the_tenants_file(build, monkeypatch):
    objects = build("gpu", "tenants")
    for group in groups_of(objects):
        pod = group["template"]["spec"]
        (container,) = pod["containers"]
        for variable in container["env"]:
            monkeypatch.setenv(variable["name"], variable.get("value", "secret"))
        path = Path(parse_settings({"model": "m"}).tenants_file)
        (mount,) = (m for m in container["volumeMounts"] if m["mountPath"] == str(path.parent))
        (volume,) = (v for v in pod["volumes"] if v["name"] == mount["name"])
        assert "subPath" not in mount
        command = f"create secret generic {volume['secret']['secretName']} --from-file={path.name}"
        assert command in (ROOT / "docs/kubernetes.md").read_text()
        monkeypatch.undo()


@pytest.mark.parametrize(
    ("components", "variable"), [([], KEY_VARIABLE), (["metrics-key"], METRICS_KEY_VARIABLE)]
)
def test_prometheus_holds_one_key_and_the_gateways_take_it(build, components, variable):
    objects = build("gpu", *components)
    volumes = objects["Deployment", "warmroute-prometheus"]["spec"]["template"]["spec"]["volumes"]
    (secret,) = (volume["secret"] for volume in volumes if "secret" in volume)
    (item,) = secret["items"]
    assert f"/etc/warmroute/{item['path']}" in (MONITORING / "prometheus.yml").read_text()
    source = {"secretKeyRef": {"name": secret["secretName"], "key": item["key"]}}
    for group in groups_of(objects):
        (container,) = group["template"]["spec"]["containers"]
        assert container["env"].count({"name": variable, "valueFrom": source}) == 1


def test_ray_reads_every_serve_variable_of_the_environment():
    environment = yaml.safe_load((ROOT / "k8s/base/environment.yaml").read_text())["data"]
    source = (Path(ray.__file__).parent / "serve/_private/constants.py").read_text()
    names = [name for name in environment if name.startswith("RAY_SERVE_")]
    assert [name for name in names if f'"{name}"' not in source] == []


def test_each_image_in_the_manual_takes_torch_from_its_index():
    dockerfile = (ROOT / "k8s/Dockerfile").read_text().replace("\\\n", "")
    default, step = re.search(r"^ARG TORCH=(\w+).*?^RUN (.*?)$", dockerfile, re.M | re.S).groups()
    manual = (ROOT / "docs/kubernetes.md").read_text()
    indexes = []
    for value in re.findall(r"^\| `TORCH=(\w+)`", manual, re.M):
        script = f'pip() {{ echo "$@"; }}; TORCH={value}; {step}'
        arguments = subprocess.check_output(["sh", "-c", script], text=True)
        indexes.append((value, re.findall(r"--index-url (\S+)", arguments)))
    own = [(name, [f"https://download.pytorch.org/whl/{name}"]) for name in ("cu126", "cpu")]
    assert indexes == [(default, []), *own]
    # The manual's CUDA and driver versions are those of this release's wheels.
    (release,) = re.findall(r"^torch==(\d+\.\d+)", (ROOT / "constraints.txt").read_text(), re.M)
    assert f"torch {release}" in manual


def test_prometheus_accepts_its_config(tool):
    config = MONITORING / "prometheus.yml"
    subprocess.run([tool("promtool"), "check", "config", "--syntax-only", config], check=True)


# A fleet in trouble of every kind, sampled each minute.
TROUBLE = {
    'up{job="warmroute"}': "0x30",
    "warmroute_replicas": "0x30",
    "warmroute_min_replicas": "1x30",
    "warmroute_target_ttft_seconds": "2x30",
    'warmroute_requests_total{status="200"}': "0+90x30",
    'warmroute_requests_total{status="429"}': "0+5x30",
    'warmroute_requests_total{status="503"}': "0+5x30",
    'warmroute_time_to_first_token_seconds_bucket{le="4.0"}': "0+50x30",
    'warmroute_time_to_first_token_seconds_bucket{le="8.0"}': "0+90x30",
    'warmroute_time_to_first_token_seconds_bucket{le="+Inf"}': "0+90x30",
    "warmroute_resumed_streams_total": "0+1x30",
    "warmroute_preemptions_total": "0+10x30",
    "warmroute_store_errors_total": "0+1x30",
    "warmroute_store_failing": "0x30",  # as with a full disk, which can still be read
    "warmroute_model_failing": "1x30",
    "warmroute_tenants_file_refused": "1x30",
}
CALM = TROUBLE | {
    'up{job="warmroute"}': "1x30",
    "warmroute_replicas": "1x30",
    'warmroute_requests_total{status="429"}': "0x30",
    'warmroute_requests_total{status="503"}': "0x30",
    'warmroute_time_to_first_token_seconds_bucket{le="4.0"}': "0+89x30",
    "warmroute_resumed_streams_total": "0x10 8x20",  # one replica's death
    "warmroute_preemptions_total": "0x30",
    "warmroute_store_errors_total": "0x20 3x10",  # a moment's outage
    "warmroute_model_failing": "0x23 1x7",  # a node that is on its way
    "warmroute_tenants_file_refused": "0x30",
}


def of_model(name, series):
    """As a server with extra_models labels them."""
    label = f'{{model="{name}"'
    return {
        key.replace("{", f"{label},") if "{" in key else f"{key}{label}}}": values
        for key, values in series.items()
        if not key.startswith(("up", "warmroute_tenants"))
    }


def test_every_alert_fires_in_trouble_and_none_in_calm(tool, tmp_path):
    alerts = re.findall(r"alert: (\w+)", (MONITORING / "alerts.yml").read_text())
    manual = (ROOT / "docs/operating.md").read_text()
    assert [alert for alert in alerts if f"`{alert}`" not in manual] == []

    def case(series, firing, labels=""):
        query = f'count(ALERTS{{alertstate="firing",{labels}}}) or vector(0)'
        return {
            "interval": "1m",
            "input_series": [{"series": name, "values": v} for name, v in series.items()],
            "promql_expr_test": [
                {"expr": query, "eval_time": "28m", "exp_samples": [{"value": firing}]}
            ],
        }

    tests = [case(TROUBLE, len(alerts)), case(CALM, 0)]
    tests.append(case(CALM | {"warmroute_store_failing": "1x30"}, 1))
    # A busy model's good answers must not hide a small one's errors.
    busy = CALM | {'warmroute_requests_total{status="200"}': "0+90000x30"}
    both = of_model("busy", busy) | of_model("small", TROUBLE)
    tests += case(both, len(alerts) - 2, 'model="small"'), case(both, 0, 'model!="small"')
    script = {"rule_files": [str(MONITORING / "alerts.yml")], "tests": tests}
    (tmp_path / "test.yml").write_text(yaml.safe_dump(script))
    subprocess.run([tool("promtool"), "test", "rules", tmp_path / "test.yml"], check=True)
