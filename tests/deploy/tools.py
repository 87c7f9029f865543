"""The programs that the chart's tests run."""

import json
import os
import shlex
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from functools import cache

import pytest
import yaml

from tests.servers import ROOT

CHART = ROOT / "deploy" / "helm" / "triton-omni"
IMAGE = {"image": {"repository": "example/triton-omni"}}


def tool(name):
    search = os.pathsep.join([str(ROOT / ".tools" / "kubernetes" / "bin"), os.environ["PATH"]])
    if found := shutil.which(name, path=search):
        return found
    how = "install it" if name == "openssl" else "run deploy/install-test-tools, or put it on PATH"
    return (pytest.fail if os.environ.get("CI") else pytest.skip)(f"there is no {name}; {how}")


def helm(action, release, values, *flags, kubeconfig=os.devnull):
    """It sees none of the user's own settings, and so none of their clusters."""
    with tempfile.TemporaryDirectory() as home:
        return subprocess.run(
            [tool("helm"), action, release, CHART, "--values=-", *flags],
            input=json.dumps(IMAGE | values, ensure_ascii=False),
            env={"KUBECONFIG": str(kubeconfig), "HOME": home},
            capture_output=True,
            encoding="utf-8",
            timeout=60,
        )


@cache
def _manifest(values, release, namespace):
    done = helm("template", release, json.loads(values), f"--namespace={namespace}")
    assert done.returncode == 0, done.stderr
    return done.stdout


def render(values, release="demo", namespace="models"):
    """The objects by kind, and then by name."""
    objects = {}
    for each in filter(
        None, yaml.load_all(_manifest(json.dumps(values), release, namespace), yaml.CSafeLoader)
    ):
        assert objects.setdefault(each["kind"], {}).setdefault(each["metadata"]["name"], each) is each
    return objects


def workloads(objects):
    """By name, all that have pods."""
    return objects.get("Deployment", {}) | objects.get("StatefulSet", {})


def volumes_of(workload):
    """Those of its first pod, to which a StatefulSet's controller adds a claim from each template."""
    volumes = list(workload["spec"]["template"]["spec"]["volumes"])
    for template in workload["spec"].get("volumeClaimTemplates", ()):
        name = template["metadata"]["name"]
        claim = {"claimName": f"{name}-{workload['metadata']['name']}-0"}
        volumes.append({"name": name, "persistentVolumeClaim": claim})
    return volumes


def selects(selector, labels):
    expressions = selector.get("matchExpressions", [])
    return selector["matchLabels"].items() <= labels.items() and all(
        (labels.get(each["key"]) in each["values"]) == {"In": True, "NotIn": False}[each["operator"]]
        for each in expressions
    )


def write_certificate(folder, *addresses):
    """One that signs itself, in the files of a Secret from cert-manager."""
    names = ",".join(f"IP:{address}" for address in addresses)
    request = shlex.split("req -x509 -newkey rsa:2048 -nodes -subj /CN=test -keyout tls.key -out tls.crt")
    command = [tool("openssl"), *request, "-addext", f"subjectAltName={names}"]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    shutil.copy(folder / "tls.crt", folder / "ca.crt")
    return {name: (folder / name).read_bytes() for name in ("tls.crt", "tls.key", "ca.crt")}


@contextmanager
def daemon(folder, name, *flags):
    """Gives a check that it still runs. Its data is thrown away, so it is simply killed."""
    command, log = [tool(name), *flags], folder / f"{name}.log"
    with log.open("wb") as file, subprocess.Popen(command, stdout=file, stderr=file, cwd=folder) as process:

        def check():
            assert process.poll() is None, log.read_text()[-3000:]

        try:
            yield check
        finally:
            process.kill()
