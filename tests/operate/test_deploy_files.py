"""What can be checked with no Kubernetes, no Docker engine and no GitHub."""

import json
import os
import re
import shutil
import subprocess
import sys

import kubernetes_validate
import pytest
import yaml

from rollout_service.config.loading import load_config
from tests.support.services import ROOT

KUBERNETES = "1.33"


def manifest(name):
    return yaml.safe_load((ROOT / f"deploy/kubernetes/{name}.yaml").read_text())


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/*.yaml")), ids=lambda path: path.name)
def test_each_config_loads_and_is_commented(path):
    assert load_config(path).model == yaml.safe_load(path.read_text())["model"]
    assert path.read_text().startswith("# ")


def test_the_manifests_fit_the_schemas_of_kubernetes_and_each_other():
    cluster = manifest("rayjob")["spec"]["rayClusterSpec"]
    head, worker = (group["template"] for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]))
    pods = [{"apiVersion": "v1", "kind": "Pod", **template} for template in (head, worker)]
    for each in (*pods, manifest("service"), manifest("storage/volume")):
        kubernetes_validate.validate(each, KUBERNETES, strict=True)
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(pods[0] | {"spec": head["spec"] | {"volume": []}}, KUBERNETES, strict=True)

    service, monitor = manifest("service")["spec"], manifest("podmonitor")["spec"]
    assert service["selector"] == monitor["selector"]["matchLabels"] == head["metadata"]["labels"]
    ports = {port["name"]: port["containerPort"] for port in head["spec"]["containers"][0]["ports"]}
    config = load_config(ROOT / "configs/cluster.yaml")
    assert (
        ports[service["ports"][0]["targetPort"]] == ports[monitor["podMetricsEndpoints"][0]["port"]] == config.http.port
    )
    gpus = int(worker["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"])
    assert (cluster["workerGroupSpecs"][0]["replicas"], gpus) == (
        config.engine.replicas,
        config.engine.gpus_per_replica,
    )
    assert f"\nray=={cluster['rayVersion']}\n" in (ROOT / "deploy/constraints.txt").read_text()


def test_the_compose_file_is_valid_and_its_files_exist():
    compose = ["docker-compose"] if shutil.which("docker-compose") else ["docker", "compose"]
    command = [*compose, "--file", ROOT / "docker/compose.yaml", "config", "--format", "json"]
    services = json.loads(subprocess.check_output(command, env=os.environ | {"ROLLOUT_SERVICE_TOKEN": "x"}))["services"]
    assert sorted(services) == ["grafana", "prometheus", "rollouts"]
    mounted = [each["source"] for service in services.values() for each in service["volumes"] if each["type"] == "bind"]
    assert [os.path.exists(path) for path in mounted] == [True] * 3


@pytest.mark.parametrize("name", ["cpu", "gpu"])
def test_a_dockerfile_copies_files_that_exist_and_drops_root(name):
    text = (ROOT / f"docker/{name}.Dockerfile").read_text()
    assert all((ROOT / source).exists() for line in re.findall(r"^COPY (.*) ", text, re.M) for source in line.split())
    assert re.findall(r"^USER (.*)", text, re.M) == ["1000"]


def test_the_workflow_fits_the_schema_of_github_and_calls_the_ci_script(tmp_path):
    def check(path):
        command = [sys.executable, "-m", "check_jsonschema", "--builtin-schema", "vendor.github-workflows", path]
        return subprocess.run(command).returncode

    workflow = ROOT / ".github/workflows/ci.yml"
    assert check(workflow) == 0
    misspelt = tmp_path / "misspelt.yml"
    misspelt.write_text(workflow.read_text().replace("timeout-minutes", "timeout"))
    assert check(misspelt) == 1

    assert yaml.safe_load(workflow.read_text())["jobs"]["ci"]["steps"][-1] == {"run": ".ci/run"}
    assert os.access(ROOT / ".ci/run", os.X_OK)


def make(*arguments):
    return subprocess.check_output(["make", "--no-print-directory", *arguments], cwd=ROOT, text=True)


def test_make_help_lists_every_target():
    targets = re.findall(r"^(\w[\w-]*):", (ROOT / "Makefile").read_text(), re.M)
    assert re.findall(r"^(\S+) +\S", make("help"), re.M) == targets


def test_plain_make_installs():
    assert make("--dry-run", "--always-make") == make("--dry-run", "--always-make", "install")
