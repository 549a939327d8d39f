"""The files in clusters/, checked with the programs that read them. Nothing here needs a cluster or a container."""

import json
import os
import re
import subprocess
from functools import cache
from pathlib import Path

import pytest
from helpers import METRICS, ROOT, program
from jsonschema import Draft4Validator
from ruamel.yaml import YAML

CLUSTERS = ROOT / "clusters"
FOLDERS = sorted(path.parent for path in CLUSTERS.rglob("kustomization.yaml") if path.parent.name != "images")
GUIDE = (CLUSTERS / "openshift" / "README.md").read_text()
CONTAINERFILE = (CLUSTERS / "Containerfile").read_text()
RAY_KINDS = ("RayCluster", "RayJob", "RayService")
QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/"}


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@cache
def build(folder):
    return list(YAML(typ="safe").load_all(run(program("kustomize", "conda-forge"), "build", folder)))


def resources(*kinds):
    built = [each for folder in FOLDERS if folder.parent.name == "openshift" for each in build(folder)]
    return [each for each in built if not kinds or each["kind"] in kinds]


def config_maps():
    return {each["metadata"]["name"]: each["data"] for each in resources("ConfigMap")}


def find(value, key):
    """Every value under that key, at any depth."""
    if isinstance(value, dict) and key in value:
        yield value[key]
    for child in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from find(child, key)


def pods(*kinds):
    found = resources(*kinds or RAY_KINDS)
    return [*find(found, "template"), *find(found, "submitterPodTemplate")]


def environment(container):
    """What a container gets from the manifests. A value from a Secret is the reference to it."""
    shared = {
        key: value for ref in find(container, "configMapRef") for key, value in config_maps()[ref["name"]].items()
    }
    return shared | {each["name"]: each.get("value") or each["valueFrom"] for each in container.get("env", [])}


def mounts(container):
    return {each["mountPath"]: each for each in container.get("volumeMounts", [])}


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_a_kustomization_builds_and_holds_no_secret(folder):
    assert build(folder)
    assert "Secret" not in [each["kind"] for each in build(folder)]


def test_each_folder_can_be_deleted_without_harm_to_the_others():
    names = [(each["kind"], each["metadata"]["name"]) for each in resources()]
    assert len(names) == len(set(names))


def test_every_container_is_restricted_with_no_fixed_user():
    for pod in pods():
        for container in pod["spec"]["containers"]:
            assert container["securityContext"] == {
                "runAsNonRoot": True,
                "allowPrivilegeEscalation": False,
                "capabilities": {"drop": ["ALL"]},
                "seccompProfile": {"type": "RuntimeDefault"},
            }
            assert container["resources"]["limits"]["memory"]
    for key in ("runAsUser", "runAsGroup", "fsGroup", "hostPath", "hostNetwork", "hostPort"):
        assert not list(find(resources(), key))


def test_images_and_ray_versions_follow_the_containerfile():
    assert {image.split("/")[0] for image in find(resources(), "image")} == {"YOUR-REGISTRY"}
    assert set(find(resources(), "rayVersion")) == set(re.findall(r"ARG RAY_VERSION=(.+)", CONTAINERFILE))
    for sources in re.findall(r"^COPY (.+) \S+$", CONTAINERFILE, re.MULTILINE):
        assert all((ROOT / source).exists() for source in sources.split())


def test_what_a_pod_refers_to_is_built_or_is_in_the_guide():
    for pod in pods():
        mounted = {mount["name"] for each in pod["spec"]["containers"] for mount in mounts(each).values()}
        assert mounted == {volume["name"] for volume in pod["spec"].get("volumes", [])}
        assert {ref["name"] for key in ("configMap", "configMapRef") for ref in find(pod, key)} <= config_maps().keys()
        assert all(f"oc create secret generic {ref['name']} " in GUIDE for ref in find(pod, "secretRef"))
        assert all(f"`{claim}`" in GUIDE for claim in find(pod, "claimName"))
    for pod in find(resources("RayCluster", "RayJob"), "template"):
        assert all({"name": "acc-secrets"} in find(each, "secretRef") for each in pod["spec"]["containers"])
    assert {"name": "acc-secrets"} not in find(resources("RayService"), "secretRef")


def test_every_ray_node_is_quiet_probed_and_has_folders_to_write():
    for pod in find(resources(), "template"):
        ray = pod["spec"]["containers"][0]
        settings = environment(ray)
        assert QUIET.items() <= settings.items()
        assert {"startupProbe", "readinessProbe", "livenessProbe"} <= ray.keys()  # KubeRay's own may need wget
        assert {"name": mounts(ray)[settings["HOME"]]["name"], "emptyDir": {}} in pod["spec"]["volumes"]
        for name in ("XDG_DATA_HOME", "ACC_CACHE", "HF_HOME"):
            assert Path(settings[name]).is_relative_to(settings["HOME"])
            assert f"{name}={settings[name]}" in CONTAINERFILE
    assert all(f"{name}={value}" in CONTAINERFILE for name, value in QUIET.items())


@pytest.mark.parametrize("kind", RAY_KINDS)
def test_a_head_asks_for_a_token_and_probes_no_metadata_address(kind):
    assert list(find(resources(kind), "authOptions")) == [{"mode": "token"}]
    [head] = [group["template"]["spec"] for group in find(resources(kind), "headGroupSpec")]
    ray = head["containers"][0]
    mount = mounts(ray)[f"{environment(ray)['HOME']}/ray_bootstrap_config.yaml"]
    [volume] = [each for each in head["volumes"] if each["name"] == mount["name"]]
    assert config_maps()[volume["configMap"]["name"]][mount["subPath"]] == "{}"


def test_the_keeper_shares_the_folder_settings_and_token_of_ray():
    [cluster] = resources("RayCluster")
    ray, keeper = cluster["spec"]["headGroupSpec"]["template"]["spec"]["containers"]
    token = {"secretKeyRef": {"name": cluster["metadata"]["name"], "key": "auth_token"}}
    assert keeper["command"] == ["acc", "keep"]
    assert mounts(keeper)["/tmp/ray"] == mounts(ray)["/tmp/ray"]
    assert environment(keeper) == environment(ray) | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token}


def test_the_job_is_a_collective_of_its_own_and_its_output_lasts():
    [job] = resources("RayJob")
    pod = job["spec"]["rayClusterSpec"]["headGroupSpec"]["template"]["spec"]
    [ray] = pod["containers"]
    output = Path(re.search(r"--output (\S+)", job["spec"]["entrypoint"])[1])
    lasting = [volume["name"] for volume in pod["volumes"] if "persistentVolumeClaim" in volume]
    assert mounts(ray)[str(output.parent)]["name"] in lasting
    assert environment(ray)["ACC_COLLECTIVE_ID"] != config_maps()["acc-collective"]["ACC_COLLECTIVE_ID"]
    assert job["spec"]["shutdownAfterJobFinishes"]


def test_the_service_has_room_for_its_model_at_the_address_in_the_guide():
    [service] = resources("RayService")
    [application] = YAML(typ="safe").load(service["spec"]["serveConfigV2"])["applications"]
    [model] = application["args"]["llm_configs"]
    [group] = service["spec"]["rayClusterConfig"]["workerGroupSpecs"]
    gpus = group["template"]["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"]
    declared = json.loads(json.loads(group["rayStartParams"]["resources"]))
    assert int(gpus) >= model["engine_kwargs"]["tensor_parallel_size"]
    assert group["maxReplicas"] >= model["deployment_config"]["autoscaling_config"]["max_replicas"]
    assert f"accelerator_type:{model['accelerator_type']}" in declared
    assert f"http://{service['metadata']['name']}-serve-svc:8000{application['route_prefix']}/v1" in GUIDE


def test_the_network_policy_covers_every_pod_and_keeps_the_project_from_the_models():
    [policy] = [each["spec"] for each in resources("NetworkPolicy")]
    assert all(policy["podSelector"]["matchLabels"].items() <= pod["metadata"]["labels"].items() for pod in pods())
    assert set(find(policy, "port")) <= set(find(pods(), "containerPort"))
    assert all(rule["from"] for rule in policy["ingress"])
    assert [rule["from"] for rule in policy["ingress"] if "ports" not in rule] == [
        [{"podSelector": policy["podSelector"]}]
    ]
    [project] = [rule for rule in policy["ingress"] if {"podSelector": {}} in rule["from"]]
    assert set(find(project, "port")) == {8265, 10001}


def test_prometheus_finds_and_reaches_the_observer():
    [cluster], [monitor], [policy] = resources("RayCluster"), resources("PodMonitor"), resources("NetworkPolicy")
    ray = cluster["spec"]["headGroupSpec"]["template"]["spec"]["containers"][0]
    [endpoint] = monitor["spec"]["podMetricsEndpoints"]
    [port] = [each["containerPort"] for each in ray["ports"] if each["name"] == endpoint["port"]]
    [rule] = [each for each in policy["spec"]["ingress"] if port in find(each, "port")]
    from_kuberay = {"ray.io/cluster": cluster["metadata"]["name"], "ray.io/node-type": "head"}
    assert monitor["spec"]["selector"]["matchLabels"] == from_kuberay
    assert environment(ray)["ACC_METRICS_ADDRESS"] == f"0.0.0.0:{port}"
    assert list(find(rule, "kubernetes.io/metadata.name")) == ["openshift-user-workload-monitoring"]


def strict(schema):
    """As Kubernetes validates with --validate=strict: a field that the schema does not list is an error."""
    schema = dict(schema)
    if "properties" in schema:
        schema["properties"] = {name: strict(child) for name, child in schema["properties"].items()}
        schema.setdefault("additionalProperties", schema.get("x-kubernetes-preserve-unknown-fields", False))
    for key in ("items", "additionalProperties"):
        if isinstance(schema.get(key), dict):
            schema[key] = strict(schema[key])
    return schema


@pytest.mark.parametrize("kind", RAY_KINDS)
def test_a_ray_resource_fits_the_schema_of_kuberay(kind):
    if not (path := os.environ.get("KUBERAY_SCHEMAS")):
        pytest.skip(
            "Set KUBERAY_SCHEMAS to a JSON file that maps each Ray kind to the openAPIV3Schema of its version v1, "
            "from ray-operator/config/crd/bases in github.com/ray-project/kuberay or from `oc get crd`."
        )
    validator = Draft4Validator(strict(json.loads((ROOT / path).read_text())[kind]))
    [resource] = resources(kind)
    assert [f"{error.json_path}: {error.message}" for error in validator.iter_errors(resource)] == []
    assert not validator.is_valid(json.loads(json.dumps(resource).replace('"mountPath"', '"subpath": "", "mountPath"')))


def promtool(*arguments):
    return run(program("promtool", "prometheus.io, or Debian's package prometheus"), *arguments)


def alerts():
    return next(find(YAML(typ="safe").load(CLUSTERS / "monitoring" / "alerts.yaml"), "rules"))


def queries():
    dashboard = json.loads((CLUSTERS / "monitoring" / "dashboard.json").read_text())
    return [query.replace("$__rate_interval", "5m") for query in find(dashboard, "expr")]


COMPLETED, FAILED = (f'acc_tasks_ended_total{{role="clerk",state="{state}"}}' for state in ("completed", "failed"))
HEALTHY = {
    "acc_journal_up{}": "1x60",
    "acc_stop_all{}": "0x60",
    'acc_agents{role="clerk",state="down"}': "0x56 1x3",  # a restart
    'acc_agents{role="clerk",state="asleep"}': "3x60",
    'acc_decisions_open{kind="approval"}': "2x60",
    'acc_decisions_open{kind="in_doubt"}': "0x60",
    "acc_decision_oldest_seconds{}": "0+30x60",
    COMPLETED: "0+20x60",
    FAILED: "0+1x60",
    'acc_tasks_ended_total{role="seldom",state="failed"}': "0x50 1x9",
    'acc_tasks_open{role="clerk",state="waiting",reason="approval"}': "2x60",
    'acc_tasks_open{role="clerk",state="waiting",reason="model_starting"}': "0x45 4x14",
    'acc_peer_link_up{peer="hub"}': "1x60",
    "acc_trace_backlog_events{}": "50x60",
}
TROUBLE = {
    "AccCollectiveSilent": {"acc_journal_up{}": "1x30 stale"},
    "AccJournalDown": {"acc_journal_up{}": "1x50 0x9"},
    "AccAgentsDown": {'acc_agents{role="clerk",state="down"}': "0x50 1x9"},
    "AccStopAll": {"acc_stop_all{}": "0x50 1x9"},
    "AccEffectInDoubt": {'acc_decisions_open{kind="in_doubt"}': "0x50 1x9"},
    "AccDecisionWaiting": {"acc_decision_oldest_seconds{}": "600+60x60"},
    "AccTasksFailing": {FAILED: "0+10x60"},
    "AccCodeUnavailable": {'acc_tasks_open{role="clerk",state="waiting",reason="code_unavailable"}': "0x50 1x9"},
    "AccModelNotStarting": {'acc_tasks_open{role="clerk",state="waiting",reason="model_starting"}': "4x60"},
    "AccPeerLinkDown": {'acc_peer_link_up{peer="hub"}': "1x30 0x29"},
    "AccTracesBehind": {"acc_trace_backlog_events{}": "0+1000x60"},
}


def scenario(trouble, firing):
    """An hour of two collectives, of which "shop" has the trouble."""
    series = [
        {"series": name.replace("{", f'{{collective="{collective}",'), "values": values}
        for collective, samples in (("shop", HEALTHY | trouble), ("other", HEALTHY))
        for name, values in samples.items()
    ]
    check = {
        "expr": 'count by (alertname, collective) (ALERTS{alertstate="firing"})',
        "eval_time": "60m",
        "exp_samples": [{"labels": f'{{alertname="{name}",collective="shop"}}', "value": 1} for name in firing],
    }
    return {"interval": "1m", "input_series": series, "promql_expr_test": [check]}


def test_each_alert_fires_for_its_own_trouble_and_none_without():
    guide = (CLUSTERS / "monitoring" / "README.md").read_text()
    command = re.search(r"^(sed .*) > \S+$", guide, re.MULTILINE)[1]
    Path("rules.yaml").write_text(run("sh", "-c", command, cwd=CLUSTERS / "monitoring"))
    tests = [scenario({}, []), *(scenario(trouble, [name]) for name, trouble in TROUBLE.items())]
    Path("tests.yaml").write_text(json.dumps({"rule_files": ["rules.yaml"], "tests": tests}))
    promtool("check", "rules", "rules.yaml")
    promtool("test", "rules", "tests.yaml")
    assert [rule["alert"] for rule in alerts()] == list(TROUBLE) == re.findall(r"`(Acc\w+)`", guide)


def test_every_query_of_the_dashboard_is_valid_and_keeps_to_one_collective():
    rules = [{"record": f"query_{number}", "expr": query} for number, query in enumerate(queries())]
    Path("rules.yaml").write_text(json.dumps({"groups": [{"name": "dashboard", "rules": rules}]}))
    promtool("check", "rules", "rules.yaml")
    assert set(re.findall(r'(acc_\w+)\{collective="\$collective"', " ".join(queries()))) == METRICS.keys()
    assert all(query.count("acc_") == query.count("$collective") for query in queries())


def test_queries_use_only_metrics_and_labels_that_exist():
    for query in [*queries(), *(rule["expr"] + rule["annotations"]["summary"] for rule in alerts())]:
        known = {"collective"}.union(*(METRICS[name] for name in re.findall(r"acc_\w+", query)))
        grouped = [name for names in re.findall(r"\b(?:by|on) \((.*?)\)", query) for name in names.split(", ")]
        assert {*grouped, *re.findall(r'(\w+)="', query), *re.findall(r"\$labels\.(\w+)", query)} <= known, query


SECRETS = {"POSTGRES_PASSWORD": "password", "ACC_JOURNAL_KEY": "key", "RAY_AUTH_TOKEN": "token"}


def compose_config(secrets):
    Path("secrets.env").write_text("".join(f"{name}={value}\n" for name, value in secrets.items()))
    files = ["--file", CLUSTERS / "podman" / "compose.yaml", "--env-file", "secrets.env"]
    return json.loads(run(program("docker-compose", "conda-forge"), *files, "config", "--format", "json", env={}))


def test_the_compose_file_joins_its_services_and_publishes_on_loopback_only():
    services = compose_config(SECRETS)["services"]
    postgres, head, keeper, worker = (services[name] for name in ("postgres", "head", "keeper", "worker"))
    url = "postgresql://{POSTGRES_USER}:{POSTGRES_PASSWORD}@postgres/{POSTGRES_DB}".format(**postgres["environment"])
    assert {port.get("host_ip") for ports in find(services, "ports") for port in ports} == {"127.0.0.1"}
    assert head["environment"] == keeper["environment"] == worker["environment"]
    assert head["environment"]["ACC_JOURNAL_URL"] == url
    assert head["environment"]["RAY_AUTH_MODE"] == "token"
    assert int(head["environment"]["ACC_METRICS_ADDRESS"].split(":")[1]) in find(head["ports"], "target")
    assert (keeper["network_mode"], keeper["volumes"]) == ("service:head", head["volumes"])
    assert "--port=6379" in head["command"] and "--address=head:6379" in worker["command"]


@pytest.mark.parametrize("name", SECRETS)
def test_the_compose_file_has_no_default_for_a_secret(name):
    with pytest.raises(AssertionError, match=f"required variable {name}"):
        compose_config(SECRETS | {name: ""})
    assert name in (CLUSTERS / "podman" / "README.md").read_text()
