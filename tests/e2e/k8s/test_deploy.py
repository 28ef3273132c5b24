"""The manifest's own Serve config, on a head and a node of each worker group."""

import re
import shlex

import httpx
import psutil
import pytest
import yaml

from tests.support.children import ROOT
from tests.support.serving.clusters import ray_cluster
from tests.support.serving.servers import eventually
from tests.support.serving.traffic import CASES, ask

pytestmark = pytest.mark.slow


def flags_of(group, **more):
    """KubeRay joins these into a shell command. The test's nodes keep to loopback."""
    params = group["rayStartParams"] | more
    words = (f"--{name}={value}" for name, value in params.items() if name != "dashboard-host")
    return shlex.split(" ".join(words))


def test_the_manifests_config_deploys_through_the_rest_api(build, tiny_model, tmp_path):
    spec = build("cpu")["RayService", "warmroute"]["spec"]
    config = yaml.safe_load(spec["serveConfigV2"])
    small = {"model": str(tiny_model), "served_model_name": "tiny", "min_gateways": 1}
    config["applications"][0]["args"] |= small | {"cpu_threads": 1}
    # An extra model that does not resolve, and that the config names, must not fail the rest.
    config["applications"][0]["args"]["extra_models"] = [
        {"model": "./no", "served_model_name": "no"}
    ]
    config["applications"][0]["deployments"] += [
        {"name": "Engine-no", "ray_actor_options": {"num_cpus": 3}}
    ]
    (tenants := tmp_path / "tenants.yaml").write_text(f"- {{name: a, key_sha256: {'a' * 64}}}")
    env = {"WARMROUTE_API_KEY": "secret", "WARMROUTE_TENANTS_FILE": str(tenants)}
    head = spec["rayClusterConfig"]["headGroupSpec"]
    engines, gateways = spec["rayClusterConfig"]["workerGroupSpecs"]
    cpus = engines["template"]["spec"]["containers"][0]["resources"]["limits"]["cpu"]

    with ray_cluster(*flags_of(head), key="secret", **env) as cluster:
        server, gateway_node = cluster.server, cluster.add_node(flags_of(gateways))
        cluster.put(config)
        # As when the engines' group has no pod yet: the gateway is up, and Ray asks for a node.
        server.wait_for_replicas(0)
        assert server.http.get("/health").status_code == 200
        engine_node = cluster.add_node(flags_of(engines, **{"num-cpus": cpus}))
        cluster.wait_until_running()
        server.wait_for_replicas(1)

        assert ask(server.client, CASES[0], 20) == ask(server.client, CASES[0], 20)
        assert server.http.get("/v1/models", headers={"authorization": ""}).status_code == 401
        for node, deployment in (engine_node, "Engine"), (gateway_node, "Gateway"):
            (actor,) = cluster.actors(deployment)
            assert psutil.Process(actor["pid"]) in node.processes()

        # What the YAML overrides has not displaced our router or our scaling policy.
        assert server.metric("routing_decisions_total", decision="prefix") == 1
        deployed = cluster.application()["deployments"]["Engine"]["deployment_config"]
        assert "ScalingPolicy" in deployed["autoscaling_config"]["policy"]["policy_function"]

        ports = {8000: server.port, 8265: cluster.dashboard_port, 52365: engine_node.agent_port}
        for group in head, engines:
            for name, probe in group["template"]["spec"]["containers"][0].items():
                if name.endswith("Probe"):
                    url = f"http://127.0.0.1:{ports[probe['httpGet']['port']]}"
                    httpx.get(url + probe["httpGet"]["path"], trust_env=False).raise_for_status()

        alerts = (ROOT / "k8s/components/monitoring/alerts.yml").read_text()
        scraped = eventually(lambda: server.http.get("/metrics").text)
        assert [name for name in re.findall(r"warmroute_\w+", alerts) if name not in scraped] == []
