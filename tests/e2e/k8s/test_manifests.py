"""What a schema cannot check: that the manifests agree with the code and with each other."""

import os
import re
import subprocess

import pytest
import ray
import yaml
from ray.serve.schema import ServeDeploySchema

from serve_app.app import ENGINE_DRAIN_S, GATEWAY_DRAIN_S
from serve_app.config import parse_settings
from tests.support.children import ROOT

MONITORING = ROOT / "k8s/components/monitoring"


@pytest.mark.parametrize(("overlay", "device"), [("cpu", "cpu"), ("gpu", "cuda")])
def test_an_overlay_has_room_for_what_its_settings_ask(build, overlay, device):
    objects = build(overlay)
    spec = objects["RayService"]["spec"]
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

    environment = yaml.safe_load((ROOT / "k8s/base/environment.yaml").read_text())["data"]
    drain_s = int(environment["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"])
    guarded = objects["NetworkPolicy"]["spec"]["podSelector"]["matchLabels"]
    for group in cluster["headGroupSpec"], engines, gateways:
        pod = group["template"]["spec"]
        assert pod["terminationGracePeriodSeconds"] > drain_s > max(ENGINE_DRAIN_S, GATEWAY_DRAIN_S)
        assert pod["containers"][0]["image"] == f"warmroute:{overlay}"
        assert guarded.items() <= group["template"]["metadata"]["labels"].items()
    rules = objects["NetworkPolicy"]["spec"]["ingress"]
    assert [rule["ports"] for rule in rules if "from" not in rule] == [[{"port": 8000}]]


@pytest.mark.slow
def test_an_api_server_accepts_both_overlays_and_every_component(tool, shared_data, tmp_path):
    dry_run = shared_data("kuberay_rayservice_crd.yaml").parents[1] / "scripts/k8s-dry-run"
    tool("etcd"), tool("kube-apiserver")
    k8s = os.path.relpath(ROOT / "k8s", tmp_path)
    optional = [f"{k8s}/components/{n}" for n in ("head-fault-tolerance", "shared-model-cache")]
    everything = {"resources": [f"{k8s}/overlays/gpu"], "components": optional}
    (tmp_path / "kustomization.yaml").write_text(yaml.safe_dump(everything))
    folders = ROOT / "k8s/overlays/cpu", ROOT / "k8s/overlays/gpu", tmp_path
    ended = subprocess.run([dry_run, *folders], capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    assert ended.stdout.count("rayservice.ray.io/warmroute serverside-applied") == 3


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
}
CALM = TROUBLE | {
    'up{job="warmroute"}': "1x30",
    "warmroute_replicas": "1x30",
    'warmroute_requests_total{status="429"}': "0x30",
    'warmroute_requests_total{status="503"}': "0x30",
    'warmroute_time_to_first_token_seconds_bucket{le="4.0"}': "0+89x30",
    "warmroute_resumed_streams_total": "0x10 8x20",  # one replica's death
    "warmroute_preemptions_total": "0x30",
}


def test_every_alert_fires_in_trouble_and_none_in_calm(tool, tmp_path):
    alerts = re.findall(r"alert: (\w+)", (MONITORING / "alerts.yml").read_text())
    manual = (ROOT / "docs/operating.md").read_text()
    assert [alert for alert in alerts if f"`{alert}`" not in manual] == []

    def case(series, firing):
        query = 'count(ALERTS{alertstate="firing"}) or vector(0)'
        return {
            "interval": "1m",
            "input_series": [{"series": name, "values": v} for name, v in series.items()],
            "promql_expr_test": [
                {"expr": query, "eval_time": "28m", "exp_samples": [{"value": firing}]}
            ],
        }

    tests = [case(TROUBLE, len(alerts)), case(CALM, 0)]
    script = {"rule_files": [str(MONITORING / "alerts.yml")], "tests": tests}
    (tmp_path / "test.yml").write_text(yaml.safe_dump(script))
    subprocess.run([tool("promtool"), "test", "rules", tmp_path / "test.yml"], check=True)
