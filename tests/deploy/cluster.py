"""A real Kubernetes API server. It has no nodes: it validates and stores objects, and runs none."""

import json
import os
import secrets
from contextlib import contextmanager

import yaml

from tests.deploy.tools import attempt, daemon, free_ports, run

_ANYTHING = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}


class Cluster:
    def __init__(self, kubeconfig):
        own = {name: value for name, value in os.environ.items() if not name.startswith(("HELM_", "KUBE"))}
        self._environment = own | {"KUBECONFIG": str(kubeconfig), "KUBECACHEDIR": str(kubeconfig.parent)}

    def run(self, *command, **settings):
        return run(*command, env=self._environment, **settings)

    def get(self, namespace, kind, name):
        return json.loads(self.run("kubectl", "get", kind, name, "-n", namespace, "-o", "json"))

    def restricted_namespace(self, name):
        self.run("kubectl", "create", "namespace", name)
        self.run("kubectl", "label", "namespace", name, "pod-security.kubernetes.io/enforce=restricted")

    def objection(self, namespace, *objects):
        """Why the API server would not create these, or an empty string."""
        flags = ["-n", namespace, "--dry-run=server", "--validate=strict", "--warnings-as-errors", "-f", "-"]
        text = yaml.safe_dump_all(objects)
        done = attempt("kubectl", "create", *flags, input=text, env=self._environment)
        return done.stderr + done.stdout if done.returncode else ""

    def allow_kind(self, group, kind):
        """Lets Helm install a custom resource. test_custom_resources.py checks its fields."""
        plural = f"{kind.lower()}s"
        definition = {
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": {"name": f"{plural}.{group}"},
            "spec": {
                "group": group,
                "scope": "Namespaced",
                "names": {"kind": kind, "plural": plural},
                "versions": [{"name": "v1", "served": True, "storage": True, "schema": _ANYTHING}],
            },
        }
        self.run("kubectl", "create", "-f", "-", input=json.dumps(definition))
        self.run("kubectl", "wait", "--for=condition=Established", f"crd/{plural}.{group}")


def pod(spec):
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "trial"}, "spec": spec}


@contextmanager
def api_server(folder):
    store, peer, port = free_ports(3)
    store, peer, url = f"http://127.0.0.1:{store}", f"http://127.0.0.1:{peer}", f"https://127.0.0.1:{port}"
    token, key = secrets.token_hex(), folder / "accounts.key"
    run("openssl", "genrsa", "-out", key, "2048")
    (folder / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
    kubeconfig = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "test", "cluster": {"server": url, "certificate-authority": "apiserver.crt"}}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    (folder / "kubeconfig").touch(0o600)
    (folder / "kubeconfig").write_text(json.dumps(kubeconfig))
    etcd = [
        *[f"--data-dir={folder}/etcd", f"--listen-client-urls={store}", f"--advertise-client-urls={store}"],
        *[f"--listen-peer-urls={peer}", f"--initial-advertise-peer-urls={peer}"],
        f"--initial-cluster=default={peer}",
    ]
    server = [
        *[f"--etcd-servers={store}", f"--secure-port={port}", f"--cert-dir={folder}"],
        *["--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none"],
        *[f"--token-auth-file={folder}/tokens.csv", "--anonymous-auth=false"],
        *[f"--service-account-key-file={key}", f"--service-account-signing-key-file={key}"],
        *[f"--service-account-issuer={url}", "--service-cluster-ip-range=10.0.0.0/24"],
        "--disable-admission-plugins=ServiceAccount",  # no controller makes the default account
    ]
    client = {"verify": False, "headers": {"Authorization": f"Bearer {token}"}}
    with (
        daemon(folder, "etcd", *etcd, ready=f"{store}/health"),
        daemon(folder, "kube-apiserver", *server, ready=f"{url}/readyz", **client),
    ):
        cluster = Cluster(folder / "kubeconfig")
        for kind in ("ServiceMonitor", "PrometheusRule"):
            cluster.allow_kind("monitoring.coreos.com", kind)
        yield cluster
