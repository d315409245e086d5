"""The chart, rendered by Helm: against Kubernetes' schemas, and against the server that it runs."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from support.server import Server

CHART = Path(__file__).parents[2] / "examples/cluster/helm"
REQUIRED = {"image": "trtstack:test", "model": "/engines/one"}
EVERYTHING = {
    "engines": {"claimName": "engines"},
    "cache": {"claimName": "cache"},
    "apiKeySecret": "keys",
    "env": [{"name": "NCCL_DEBUG", "value": "WARN"}],
    "gpus": 2,
    "resources": {"limits": {"memory": "64Gi"}},
    "nodeSelector": {"card": "h100"},
    "tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists"}],
    "imagePullSecrets": [{"name": "registry"}],
    "runtimeClassName": "nvidia",
    "autoscaling": {"kind": "hpa"},
}
KEDA = {"kind": "keda", "prometheusAddress": "http://prometheus.example:9090"}

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(shutil.which("helm") is None, reason="helm is not on the path"),
]


def helm_template(values):
    command = ["helm", "template", "chat", CHART, "--kube-version=1.30.0", "--values=-"]
    return subprocess.run(command, input=yaml.safe_dump(values), capture_output=True, text=True)


def render(**values):
    done = helm_template(REQUIRED | values)
    assert done.returncode == 0, done.stderr
    return {each["kind"]: each for each in yaml.safe_load_all(done.stdout) if each}


def pod_of(resources):
    return resources["Deployment"]["spec"]["template"]["spec"]


@pytest.mark.parametrize("version", ["1.28", "1.37"])
@pytest.mark.parametrize("values", [{}, {"gpus": 0}, EVERYTHING], ids=["default", "cpu", "all"])
def test_it_meets_kubernetes_schemas(values, version):
    schemas = pytest.importorskip("kubernetes_validate", reason="`make test-full` installs it")
    resources = render(**values)
    assert len(resources) == 4 + ("autoscaling" in values)
    for resource in resources.values():
        schemas.validate(resource, version, strict=True)
    [container] = pod_of(resources)["containers"]
    gpus = container["resources"].get("limits", {}).get("nvidia.com/gpu")
    assert gpus == (values.get("gpus", 1) or None)

    container["livenesProbe"] = container.pop("livenessProbe")
    with pytest.raises(schemas.ValidationError):
        schemas.validate(resources["Deployment"], version, strict=True)


def test_the_server_has_the_flags_routes_and_metrics_that_it_names(scripted_engine, tmp_path):
    resources = render(config={"max-body-size": 4_000_000}, drainSeconds=7, autoscaling=KEDA)
    [container] = pod_of(resources)["containers"]
    (tmp_path / "serve.json").write_text(resources["ConfigMap"]["data"]["serve.json"])
    flags = [flag.replace("/etc/trtstack", str(tmp_path)) for flag in container["args"]]
    with Server(scripted_engine, *flags, "--host=127.0.0.1", "--port=0") as server:
        for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
            assert server.http.get(container[probe]["httpGet"]["path"]).status_code == 200
        metrics = server.http.get("/metrics").text
    [trigger] = resources["ScaledObject"]["spec"]["triggers"]
    [metric] = render(**EVERYTHING)["HorizontalPodAutoscaler"]["spec"]["metrics"]
    assert re.search(r"\((\S+?\{)", trigger["metadata"]["query"])[1] in metrics
    assert f"\n{metric['pods']['metric']['name']}{{" in metrics
    assert "replicas" not in resources["Deployment"]["spec"]
    waited = int(container["lifecycle"]["preStop"]["exec"]["command"][1])
    assert pod_of(resources)["terminationGracePeriodSeconds"] > waited + 7


@pytest.mark.parametrize(
    ("values", "error"),
    [
        ({"image": ""}, "image"),
        ({"gpu": 1}, "gpu"),
        ({"config": {"port": 80}}, "port"),
        ({"autoscaling": {"kind": "keda"}}, "prometheusAddress"),
        ({"autoscaling": {"minReplicas": 9}}, "exceeds maxReplicas"),
    ],
)
def test_bad_values_are_refused(values, error):
    done = helm_template(REQUIRED | values)
    assert done.returncode != 0 and error in done.stderr
