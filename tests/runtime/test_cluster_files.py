"""The files in cluster/, against KubeRay's and Ray's own schemas."""

import json
import re
from pathlib import Path

import jsonschema
import pytest
import ray
import yaml
from ray.serve.schema import ServeDeploySchema

from distmono.runtime.serving.settings import ServiceSettings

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
    for sources in re.findall(r"^COPY (.+) \S+$", dockerfile, re.M):
        assert all((ROOT / source).exists() for source in sources.split())
    for name in KUBERAY:
        version = re.search(r"rayVersion: (\S+)", (ROOT / "cluster" / name).read_text())[1]
        assert f'"ray=={version}"' in dockerfile
    assert (ROOT / read("ray-job.yaml")["spec"]["entrypoint"].split()[2]).exists()
