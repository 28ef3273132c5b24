"""Good and broken models in one application, deployed as KubeRay does it."""

import pytest

from tests.support.serving import extra_models as models
from tests.support.serving.servers import eventually

pytestmark = pytest.mark.slow


def test_broken_models_leave_the_others_serving(cluster, server, tiny_model, tmp_path):
    other = models.other_model(tmp_path / "other")
    late = models.without_weights(other, tmp_path / "late")
    extra = {
        "org/late #1": {"model": str(late)},
        "sleepy": {"model": str(other), "min_replicas": 0, "scale_down_delay_s": 2},
        "unplaced": {"model": str(other), "queue_timeout_s": 20},
        "garbled": {"model": str(models.with_broken_tokenizer(other, tmp_path / "garbled"))},
        "absent": {"model": "./no/such/folder"},
    }
    entries = [own | {"served_model_name": name, "device": "cpu"} for name, own in extra.items()]
    args = {"model": str(tiny_model), "served_model_name": "main", "device": "cpu"}
    # Serve would wait out a drain for a replica that it never placed, when the next file deploys.
    unplaced = {"name": "Engine-unplaced", "graceful_shutdown_timeout_s": 1}
    # It fits the cluster's four CPUs only if it takes the main model's.
    unplaced["ray_actor_options"] = {"num_cpus": 4}
    application = {"name": "warmroute", "import_path": "serve_app:build_app"}
    application |= {"args": args | {"extra_models": entries}, "deployments": [unplaced]}
    cluster.put({"applications": [application]})
    cluster.wait_until_running()
    server.wait_for_replicas(1)

    def state(name):
        assert cluster.application()["status"] == "RUNNING"
        return models.extra_models(server).get(name, {})

    eventually(lambda: state("sleepy"))
    assert state("sleepy")["replicas"] == []
    assert models.check_answer(server, "sleepy", other) == 0  # which wakes it
    assert models.check_answer(server, "main", tiny_model) == 0

    eventually(lambda: state("org/late #1").get("error"), 120)
    models.check_refusal(server, "org/late #1", "model.safetensors")
    models.add_weights(other, late)
    models.check_refusal(server, "garbled", "tokenizer")
    models.check_refusal(server, "absent", "neither a folder")
    eventually(lambda: state("unplaced").get("error"), 120)
    models.check_refusal(server, "unplaced", "has not placed")

    eventually(lambda: state("org/late #1")["replicas"], 120)
    eventually(lambda: "error" not in state("org/late #1"))
    assert [models.check_answer(server, "org/late #1", other) for _ in "12"] == [0, 32]
    eventually(lambda: not state("sleepy")["replicas"], 120)
    assert server.metric("model_failing") == 3
    assert "model event=cannot_start name='org/late #1'" in server.all_logs()
