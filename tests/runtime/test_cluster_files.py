"""The files in cluster/, against KubeRay's and Ray's own schemas."""

import json
import re
from fnmatch import fnmatch
from pathlib import Path

import jsonschema
import pytest
import ray
import yaml
from ray.serve.schema import ServeDeploySchema

from distmono.runtime import autoscaler
from distmono.serving.settings import ServiceSettings

ROOT = Path(__file__).parents[2]
KUBERAY = ["ray-cluster.yaml", "ray-job.yaml", "ray-service.yaml"]


def read(name):
    return yaml.safe_load((ROOT / "cluster" / name).read_text())


def strict(schema):
    """Kubernetes drops an unknown field silently; here a misspelt one must fail."""
    if isinstance(schema, dict):
        if schema.get("type") == "object" and "properties" in schema:
            schema.setdefault("additionalProperties", False)
        for part in schema.values():
            strict(part)
    return schema


@pytest.mark.parametrize("name", KUBERAY)
def test_kuberay_accepts_it(real_data, name):
    resource = read(name)
    text = (real_data / "kuberay" / f"ray.io_{resource['kind'].lower()}s.yaml").read_text()
    definition = yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))["spec"]
    schemas = {f"{definition['group']}/{v['name']}": v["schema"] for v in definition["versions"]}
    validator = jsonschema.Draft4Validator(
        strict(schemas[resource["apiVersion"]]["openAPIV3Schema"])
    )
    validator.validate(resource)
    resource["spec"]["misspelt"] = 1
    assert not validator.is_valid(resource)


def test_the_launcher_accepts_it():
    schema = json.loads((Path(ray.__file__).parent / "autoscaler/ray-schema.json").read_text())
    jsonschema.validate(read("aws.yaml"), schema)


def test_serve_accepts_both_and_they_build_one_application():
    configs = [
        read("serve.yaml"),
        yaml.safe_load(read("ray-service.yaml")["spec"]["serveConfigV2"]),
    ]
    applications = [ServeDeploySchema.model_validate(config).applications[0] for config in configs]
    assert len({application.import_path for application in applications}) == 1
    for application in applications:
        ServiceSettings.of(**application.args)


def test_the_image_has_the_files_and_the_ray_that_the_resources_name():
    dockerfile = (ROOT / "cluster/Dockerfile").read_text()
    sent = (ROOT / "cluster/Dockerfile.dockerignore").read_text().split()
    copied = " ".join(re.findall(r"^COPY (.+) /src\S+$", dockerfile, re.M)).split()
    assert all((ROOT / source).exists() and f"!{source}" in sent for source in copied)
    links = [path for path in (ROOT / "distmono").rglob("*") if path.is_symlink()]
    assert {str(link.resolve().relative_to(ROOT.resolve())) for link in links} <= set(copied)
    assert "--constraint /src/constraints.txt" in dockerfile
    for name in KUBERAY:
        version = re.search(r"rayVersion: (\S+)", (ROOT / "cluster" / name).read_text())[1]
        assert f"ray=={version}" in (ROOT / "constraints.txt").read_text().split()
    assert (ROOT / read("ray-job.yaml")["spec"]["entrypoint"].split()[2]).exists()


def test_the_image_finds_the_driver_where_gke_mounts_it():
    lines = re.findall(r"^ENV (.+)$", (ROOT / "cluster/Dockerfile").read_text(), re.M)
    variables = dict(word.split("=") for line in lines for word in line.split())
    assert "/usr/local/nvidia/lib64" in variables["LD_LIBRARY_PATH"].split(":")


def test_the_launchers_head_may_start_its_workers():
    config = read("aws.yaml")
    policy = json.loads((ROOT / "cluster/aws-head-policy.json").read_text())
    allowed = {rule["Action"]: rule["Resource"] for rule in policy["Statement"]}
    worker = config["available_node_types"]["gpu"]["node_config"]
    assert fnmatch(
        f"arn:aws:iam::1:role/{worker['IamInstanceProfile']['Name']}", allowed["iam:PassRole"]
    )
    parameter = worker["ImageId"].replace("resolve:ssm:", "arn:aws:ssm:us-west-2::parameter")
    assert fnmatch(parameter, allowed["ssm:GetParameters"])
    assert [node.get("GPU", 0) for node in autoscaler.nodes_of(config)] == [0] + [4] * 8
    assert len(autoscaler.nodes_of(config | {"max_workers": 3})) == 4


@pytest.mark.parametrize("name", KUBERAY)
def test_the_head_pod_finds_the_limits_of_its_cluster(name, monkeypatch, tmp_path):
    """Ray's own reading of the resource, which a stand-in for Kubernetes hands over."""
    spec = read(name)["spec"]
    spec = spec.get("rayClusterSpec") or spec.get("rayClusterConfig") or spec
    resources = {"rayclusters/ours": {"metadata": {"name": "ours", "namespace": "n"}, "spec": spec}}
    client = "ray.autoscaler._private.kuberay.node_provider.KubernetesHttpApiClient"
    monkeypatch.setattr(client, lambda namespace: {"n": resources}[namespace])
    (tmp_path / "namespace").write_text("n\n")
    monkeypatch.setattr(autoscaler, "_NAMESPACE", tmp_path / "namespace")
    monkeypatch.setenv("RAY_CLUSTER_NAME", "ours")
    nodes = autoscaler.nodes_of(autoscaler._config("0"))
    assert [(node["CPU"], node.get("GPU", 0)) for node in nodes] == [(0, 0)] + [(7, 1)] * 8
    spec["enableInTreeAutoscaling"] = False
    assert autoscaler._config("0") is None
