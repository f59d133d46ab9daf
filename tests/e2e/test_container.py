"""deploy/, as far as it runs with no container engine and no nodes."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from contextlib import ExitStack
from pathlib import Path

import httpx
import kubernetes_validate
import pytest
import yaml
from cloudcoil.models.keda.v1alpha1 import ScaledObject

from tests.support import (
    ENVIRONMENT,
    ROOT,
    Folder,
    free_port,
    is_listening,
    key_pair,
    plain,
    program,
    started,
    wait_for,
)

DEPLOY = ROOT / "deploy"
USER = 10001
TOKEN = "a-Token-of-enough-length"
PROBES = ("startupProbe", "readinessProbe", "livenessProbe")
# Root's home may hold the interpreter, so the user keeps the right to read, and no other.
AS_USER = (
    f"setpriv --reuid={USER} --regid={USER} --clear-groups --inh-caps=+dac_read_search "
    "--ambient-caps=+dac_read_search"
).split() * (os.geteuid() == 0)


def manifests(name):
    built = subprocess.check_output([program("kubectl"), "kustomize", DEPLOY / name])
    return list(yaml.safe_load_all(built))


def without_keda(built):
    return [each for each in built if not each["apiVersion"].startswith("keda.sh/")]


def containers(name):
    templates = [each.get("spec", {}).get("template") for each in manifests(name)]
    return [each for template in templates if template for each in template["spec"]["containers"]]


def give_to_user(folder):
    for path in [folder, *folder.rglob("*")] if AS_USER else []:
        os.chown(path, USER, USER, follow_symlinks=False)


@pytest.mark.parametrize("name", sorted(p.parent.name for p in DEPLOY.glob("*/kustomization.yaml")))
def test_the_manifests_fit_the_kubernetes_schemas(name):
    built = without_keda(manifests(name))
    for manifest in built:
        kubernetes_validate.validate(manifest, "1.33", strict=True)
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(built[-1] | {"spec": {"no": "such"}}, "1.33", strict=True)


def test_a_real_api_server_accepts_the_manifests(tmp_path):
    folder, port = Folder(tmp_path), free_port()
    certificate, key = key_pair(folder, "api")
    folder.write("tokens.csv", f"{TOKEN},admin,1,system:masters")
    store, peer = (f"http://127.0.0.1:{port + n}" for n in (1, 2))
    etcd = f"""--listen-client-urls={store} --advertise-client-urls={store} --unsafe-no-fsync
        --listen-peer-urls={peer} --initial-advertise-peer-urls={peer}
        --initial-cluster=default={peer}"""
    api = f"""--etcd-servers={store} --bind-address=127.0.0.1 --secure-port={port}
        --advertise-address=127.0.0.1 --endpoint-reconciler-type=none --token-auth-file=tokens.csv
        --tls-cert-file={certificate} --tls-private-key-file={key} --service-account-issuer=test
        --service-account-key-file={key} --service-account-signing-key-file={key}"""
    kubectl = f"kubectl -s https://localhost:{port} --token {TOKEN} --cache-dir cache"
    kubectl += f" --certificate-authority {certificate}"
    quietly = {"cwd": tmp_path, "stderr": subprocess.DEVNULL}
    with (
        started([program("etcd"), *etcd.split()], **quietly),
        started([program("kube-apiserver"), *api.split()], **quietly),
    ):
        wait_for(lambda: folder.shell(f"{kubectl} get --raw /readyz || true").stdout == "ok", 120)
        folder.shell(
            f"{kubectl} label namespace default pod-security.kubernetes.io/warn=restricted"
        )
        for each in DEPLOY.glob("*/kustomization.yaml"):
            folder.write(
                "all.yaml", yaml.dump_all(built := without_keda(manifests(each.parent.name)))
            )
            done = folder.shell(f"{kubectl} apply --warnings-as-errors -f all.yaml")
            assert done.stdout.count(" created") == len(built)


def test_the_consumers_scaler_fits_kedas_schema_and_watches_their_group():
    (scaler,) = [each for each in manifests("stream") if each["kind"] == "ScaledObject"]
    parsed = ScaledObject.model_validate(scaler)
    assert parsed.model_dump(by_alias=True, exclude_unset=True)["spec"] == scaler["spec"]
    with pytest.raises(ValueError, match="scaleTargetRef"):
        ScaledObject.model_validate(scaler | {"spec": {"triggers": []}})
    (consumer,), (trigger,) = containers("stream"), scaler["spec"]["triggers"]
    watched = {"kafka": "bootstrapServers", "input": "topic", "group": "consumerGroup"}
    assert {f"--{flag}={trigger['metadata'][key]}" for flag, key in watched.items()} < set(
        consumer["args"]
    )


@pytest.fixture(scope="module")
def image(tmp_path_factory, zoo):
    """Run the Dockerfile's steps from USER on, in a temp folder. Gives the last WORKDIR, the
    variables, and the ENTRYPOINT and CMD. pip finds every dependency in the tests' environment."""
    root = tmp_path_factory.mktemp("image")
    for parent in root.parents[:3] if AS_USER else ():  # javac ignores the user's right to read
        parent.chmod(parent.stat().st_mode | 0o001)
    text = (DEPLOY / "Dockerfile").read_text().partition(f"\nUSER {USER}\n")[2]
    text = re.sub(r"/(opt|srv)/servekit", rf"{root}/\1", text)
    site = root / "opt/venv/lib" / f"python3.{sys.version_info.minor}" / "site-packages"
    site.mkdir(parents=True)
    (site / "installed.pth").write_text(sysconfig.get_path("purelib"))
    environment = ENVIRONMENT | {"HOME": str(root), "TMPDIR": str(root)}
    # pip reads this variable's 0 as "no isolation", and then uses the hatchling that is installed.
    environment |= {"PIP_NO_INDEX": "1", "PIP_NO_BUILD_ISOLATION": "0"}
    environment["PYTHONPATH"] = ""  # the image must run its own installed copy
    allowed = re.findall(r"^!([^/\n]+)", (ROOT / ".dockerignore").read_text(), re.M)
    folder, commands = root, {}
    for step, rest in re.findall(r"^([A-Z]+) (.*)", text, re.M):
        if step in ("ARG", "ENV"):
            name, value = rest.replace("$PATH", environment["PATH"]).split("=", 1)
            environment[name] = root.as_uri() if "INDEX" in name else value
        elif step == "WORKDIR":
            (folder := Path(rest)).mkdir(exist_ok=True)
        elif step == "COPY":
            _, *sources, target = rest.split()
            for source in sources:
                assert source.partition("/")[0] in allowed
                (folder / target).mkdir(parents=True, exist_ok=True)
                origin = zoo.archive("colours") if source == "model_store" else ROOT / source
                if origin.is_dir():
                    shutil.copytree(origin, folder / target, dirs_exist_ok=True)
                else:
                    shutil.copy(origin, folder / target)
            give_to_user(root)
        elif step == "RUN":
            Folder(folder).shell([*AS_USER, "sh", "-c", rest], **environment)
        elif step in ("ENTRYPOINT", "CMD"):
            commands[step] = json.loads(rest)
        else:
            assert step == "EXPOSE"
    assert (site / "servekit/server/log4j2.xml").is_file()
    yield Folder(folder), environment, commands
    Folder(folder).stop()


def test_the_cpu_image_refuses_cuda_wheels(tmp_path):
    """The `image` fixture runs the real install. Here Python does nothing, to save a second one."""
    folder = Folder(tmp_path)
    for name in ("python3", "python"):
        folder.write(f"venv/bin/{name}", "#!/bin/sh\n").chmod(0o755)
    variables = {"PATH": f"{tmp_path}/venv/bin:{ENVIRONMENT['PATH']}", "VARIANT": "cpu"}
    variables["CPU_TORCH_INDEX"] = tmp_path.as_uri()
    folder.shell(["sh", DEPLOY / "install.sh"], **variables)
    (tmp_path / "venv/lib/python3.11/site-packages/nvidia").mkdir(parents=True)
    done = folder.shell(["sh", DEPLOY / "install.sh"], expect=1, **variables)
    assert "CUDA wheels" in done.stderr


def test_a_pod_of_the_image_serves_with_the_shared_token_as_a_user(image, tmp_path):
    folder, environment, commands = image
    assert "Usage" in folder.shell([*AS_USER, *commands["CMD"], "--help"], **environment).stdout
    server, proxy = sorted(containers("server"), key=lambda each: each["name"], reverse=True)
    port, public, master = free_port(), free_port(), free_port()
    config = (DEPLOY / "server/nginx.conf").read_text().replace(":8080", f":{port}")
    (tmp_path / "nginx.conf").write_text(
        config.replace("listen 8000", f"listen 127.0.0.1:{public}")
    )
    script = shutil.copy(DEPLOY / "server" / Path(proxy["command"][1]).name, tmp_path)
    program("nginx")

    def start(command, **variables):
        arguments = {"cwd": folder.root, "env": environment | variables}
        return started([*AS_USER, *command], **arguments)

    def get(path, **headers):
        return httpx.get(f"http://127.0.0.1:{public}{path}", headers=headers, trust_env=False)

    def passes(probe):
        request = server[probe]["httpGet"]
        assert request["port"] == proxy["ports"][0]["containerPort"]
        return get(request["path"]).status_code == 200

    def post(token, path="/predictions/colours"):
        url, headers = f"http://127.0.0.1:{public}{path}", {"Authorization": f"Bearer {token}"}
        return httpx.post(url, content=plain("red"), headers=headers, trust_env=False, timeout=60)

    (folder.root / ".servekit").mkdir(exist_ok=True)
    give_to_user(folder.root)
    folder.root.chmod(0o555)  # as in the pod, where only that folder is a volume
    folder.shell(["sh", script], expect=1, SERVEKIT_TOKEN='"; too short')
    arguments = [each.replace("0.0.0.0", "127.0.0.1") for each in server["args"]]
    with ExitStack() as stack:
        tokens = {"SERVEKIT_TOKEN": f"{TOKEN}\n", "SERVEKIT_OTHER_TOKEN": TOKEN[::-1]}
        stack.enter_context(start(["sh", script], **tokens))
        wait_for(lambda: is_listening(public))
        assert not any(map(passes, PROBES))
        command = [program("tini"), "-s", "--", *arguments, "--port", port]
        serving = stack.enter_context(start(command))
        wait_for(lambda: passes("startupProbe"), 120)
        assert all(map(passes, PROBES))
        assert 0 not in {process.uids().effective for process in folder.server_processes()}
        assert post(TOKEN).json()["predictions"][0]["label"] == "red"
        assert post(TOKEN[::-1]).status_code == 200
        assert post(TOKEN.lower()).status_code == post(TOKEN + "x").status_code == 401
        assert post(TOKEN, "/models").status_code == 404
        assert get("/ui").status_code == get("/v2/models/colours/ready").status_code == 200
        for path in ("/v2", "/openapi.json", "/v2/models/colours"):
            assert get(path).status_code == 401
            reply = get(path, Authorization=f"Bearer {TOKEN}").raise_for_status()
        route = f"/v2/models/colours/versions/{reply.json()['versions'][0]}/infer"
        assert post(TOKEN, route).json()["predictions"][0]["label"] == "red"
        assert get("/v2/models/colours/%2e%2e/%2e%2e/%2e%2e/ui").status_code == 401

        folder.root.chmod(0o755)  # the Locust Job writes its results there
        leader, follower = (each["args"] for each in containers("load-test"))
        leader += [f"--host=http://127.0.0.1:{public}", "--models=colours", "--expect-workers=1"]
        leader += ["--users=2", "--run-time=5s", "--warm-up=0", "--master-bind-host=127.0.0.1"]
        follower += ["--master-host=127.0.0.1", f"--master-port={master}"]
        with (
            start([*leader, f"--master-bind-port={master}"], SERVEKIT_TOKEN=TOKEN) as locust,
            start(follower, SERVEKIT_TOKEN=TOKEN),
        ):
            assert locust.wait(120) == 0
        serving.terminate()
        assert serving.wait(60) == 0
