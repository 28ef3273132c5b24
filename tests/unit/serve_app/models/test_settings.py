"""The entries of `extra_models`, and how models divide a machine."""

import pickle
import re
import sys
from dataclasses import replace

import pytest

from replica import LLM
from replica.errors import SetupError
from replica.model_config.adapters import AdapterSpec
from replica.model_config.spec import ModelSpec, resolve
from replica.settings import Settings
from serve_app import cli
from serve_app.app import _engine_resources, build_app, deployment_name
from serve_app.config import parse_settings, settings_by_model
from serve_app.models.sharing import share_gpu_memory, share_gpus, share_server


def test_entries_as_people_write_them_inherit_nothing(monkeypatch):
    entries = "org/a", '{"model": "b", "max-num-seqs": "3"}', "{model: c}", "model: d"
    flags = [word for entry in entries for word in ("--extra-models", entry)]
    monkeypatch.setattr(sys, "argv", ["warmroute", "serve", *flags, "M", "--block-size=32"])
    monkeypatch.setattr("serve_app.cli.serve.run", (served := []).append)
    cli.main()
    assert settings_by_model(served[0].settings) == [
        Settings(model="M", block_size=32),
        Settings(model="org/a"),
        Settings(model="b", max_num_seqs=3),
        Settings(model="c"),
        Settings(model="d"),
    ]
    for alone in "a", {"model": "a"}:
        assert parse_settings({"model": "M", "extra_models": alone}).extra_models == (
            {"model": "a"},
        )


@pytest.mark.parametrize(
    ("entry", "said"),
    [
        ({"model": "b", "min-replica": 2}, "min_replica (did you mean min_replicas?)"),
        ({"model": "b", "max_num_seqs": 0}, "max_num_seqs must be above 0"),
        ({"device": "cpu"}, "model: Field required"),
        ({"model": "b", "api-key": "sk-secret"}, "set api_key at the top level"),
        ({"model": "b", "extra_models": ["c"]}, "set extra_models at the top level"),
        ("{model: b, api_key: *sk-secret}", "not valid YAML"),
        (["b"], "a model's name, or settings"),
        ("", "model must not be empty"),
        ("M", "the main model has the name 'M' too"),
        ({"model": "b", "served_model_name": ["b", "a"]}, "number 1 has the name 'a' too"),
        ({"model": "b", "lora_modules": {"sql": "y"}}, "the main model has the name 'sql' too"),
    ],
)
def test_a_bad_entry_is_named_by_its_number(entry, said):
    with pytest.raises(SetupError, match=f"^extra_models, number 2.*{re.escape(said)}") as error:
        parse_settings({"model": "M", "lora_modules": "sql=x", "extra_models": ["a", entry]})
    assert "sk-secret" not in str(error.value)


def test_llm_refuses_them():
    with pytest.raises(SetupError, match="extra_models is only for a server"):
        LLM("M", extra_models=["a"])


def test_deployments_have_safe_and_distinct_names():
    models = "a/b", "a-b", "a#b", "a b", "模型", "模", "x" * 300, "y" + "x" * 300, "Gateway"
    names = {deployment_name(model) for model in models}
    assert len(names) == len(models)
    assert all(re.fullmatch(r"Engine-[A-Za-z0-9_.-]{1,69}", name) for name in names)


def test_no_key_reaches_a_deployment(tiny_model):
    args = {"model": str(tiny_model), "api_key": "sk-secret", "metrics_key": "sk-secret-2"}
    extra = {"model": str(tiny_model), "served_model_name": "b"}
    main, _, _, [(other, _)] = build_app(
        args | {"extra_models": [extra]}
    )._bound_deployment.init_args
    assert (other.name, b"sk-secret" in pickle.dumps((main, other))) == ("b", False)


@pytest.fixture(scope="module")
def specs(tiny_model):
    """Makes one for each set of settings, named 0, 1 and so on."""
    base = resolve(Settings(model=str(tiny_model), device="cpu"))

    def specs(*each, **common):
        main, *extras = (
            replace(base, name=str(number), settings=replace(base.settings, **common | own))
            for number, own in enumerate(each)
        )
        return main, extras

    return specs


def test_each_engine_learns_of_the_tenants_the_gateways_and_the_other_workers(specs):
    each = {"tenants_file": "t", "max_replicas": 2}, {"max_replicas": 3}, {"device": "cuda"}
    main, (cpu, gpu) = share_server(*specs(*each))
    assert [own.settings.max_workers for own in (main, cpu, gpu)] == [5, 5, 1]
    alone = Settings(model="m", tenants_file="t", max_replicas=3, max_gateways=6)
    assert cpu.settings.max_replica_calls == alone.max_replica_calls
    assert main.settings.effective_max_gateways == 6
    with pytest.raises(SetupError, match="the main model has the name '0' too"):
        share_server(main, [replace(cpu, adapters=(AdapterSpec("0", "digest"),))])


@pytest.mark.parametrize("cpus", [2, 5, 64])
def test_all_replicas_fit_the_cpus(specs, monkeypatch, cpus):
    monkeypatch.setattr("ray.is_initialized", lambda: True)
    monkeypatch.setattr("ray.cluster_resources", lambda: {"CPU": cpus})
    main, extras = specs({"max_replicas": 3}, {"cpu_threads": 4}, {"device": "cuda"})
    everyone = [spec.settings for spec in (main, *extras)]
    asked = [_engine_resources(own, everyone)["num_cpus"] for own in everyone]
    assert min(asked) > 0
    assert 3 * asked[0] + asked[1] + asked[2] <= cpus
    assert (asked == [1, 4, 1]) == (cpus == 64)


@pytest.mark.parametrize(
    ("gpus", "wanted", "given"),
    [
        (1, [(1, 1), (1, 1), (0, 1)], [(1, 1), None, None]),
        (1, [(0, 1), (1, 1), (0, 1)], [(0, 1), None, (0, 1)]),
        (4, [(1, 4), (2, 2), (0, 4)], [(1, 2), (2, 2), (0, 1)]),
        (3, [(2, 3), (2, 2)], [(2, 2), (1, 1)]),
    ],
)
def test_gpus_go_to_the_main_model_first(specs, gpus, wanted, given):
    each = ({"min_replicas": low, "max_replicas": high} for low, high in wanted)
    main, extras = share_gpus(*specs(*each, device="cuda"), gpus)
    assert given == [
        (m.settings.min_replicas, m.settings.max_replicas) if isinstance(m, ModelSpec) else None
        for m in (main, *extras)
    ]


def test_counts_on_a_named_device_are_kept_for_a_cluster_that_grows(specs):
    main, extras = specs({"max_replicas": 4}, {}, device="cuda")
    assert share_gpus(main, extras, 1, fitted=()) == (main, extras)


def test_standalone_models_divide_a_gpus_memory(specs):
    each = ({"gpu_memory_utilization": share} for share in (0.6, 0.9, 0.4))
    too_large, fits = share_gpu_memory(*specs(*each, device="cuda"))
    assert "the other models leave 0.40" in too_large.reason
    assert isinstance(fits, ModelSpec)
