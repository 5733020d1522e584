"""`make test-cluster`: a real Ray cluster and an S3 server, on loopback."""

import io
import shlex
import subprocess
from contextlib import chdir, contextmanager
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest
import yaml

from ap2serve import Predictor
from tests.cluster.loopback import NODE
from tests.serve.helpers import AP2, SAMPLES, eventually

RAY_JOB = yaml.safe_load((Path(__file__).parents[2] / "deploy/rayjob.yaml").read_text())
# Sampling is slow enough to be interrupted, and with a seed its answers are the same anywhere.
OPTIONS = ("--method", "mc-30", "--seed", "1", "--compare", "ap2", "--threads", "1")
PATIENCE_S = 300


def predict(*arguments):
    return subprocess.run([*AP2, "predict", *arguments], capture_output=True, text=True, timeout=PATIENCE_S)


def finished(*arguments):
    result = predict(*arguments)
    assert result.returncode == 0, result.stderr
    return result.stdout


@contextmanager
def running(*arguments):
    with Path("log").open("w") as log, subprocess.Popen([*AP2, "predict", *arguments], stderr=log) as run:
        try:
            yield run
        finally:
            run.kill()


def written():
    return [name for part in Path("ray.parquet").glob("part-*") for name in pd.read_parquet(part)["name"]]


def assert_same_rows(found, wanted):
    found, wanted = (rows.sort_values("name", ignore_index=True) for rows in (found, wanted))
    lists = ["probabilities", "variances", "logit_means", "logit_variances"]
    plain = [rows.drop(columns=[*lists, "comparisons"], errors="ignore") for rows in (found, wanted)]
    pd.testing.assert_frame_equal(*plain, atol=1e-5)
    for column in lists:
        np.testing.assert_allclose(*(np.stack(rows[column].dropna()) for rows in (found, wanted)), atol=1e-4)


def write_photos():
    """512 pictures and a broken file."""
    Path("photos").mkdir()
    for index in range(512):
        Path(f"photos/{index:03}.png").write_bytes(SAMPLES[index % 10])
    Path("photos/100-broken.png").write_bytes(b"?")
    return "photos"


@pytest.fixture
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_photos()


@pytest.fixture(scope="module")
def local_rows(tmp_path_factory):
    with chdir(tmp_path_factory.mktemp("local")):
        assert "has 513 images" in finished(write_photos(), "--out", "local.parquet", *OPTIONS)
        return pd.read_parquet("local.parquet")


def actors_under(node):
    raylet = psutil.Process(node.all_processes["raylet"][0].process.pid)
    return [child for child in raylet.children(recursive=True) if "_Actor" in " ".join(child.cmdline())]


def test_a_node_is_killed_halfway(cluster, photos, local_rows):
    second = cluster.add_node(num_cpus=1, **NODE)
    with running(photos, "--out", "ray.parquet", "--ray", cluster.address, *OPTIONS) as run:
        eventually(
            lambda: run.poll() is not None or (len(written()) >= 100 and actors_under(second)), PATIENCE_S
        )
        assert run.poll() is None, Path("log").read_text()
        listening = {
            socket.laddr.ip
            for process in psutil.Process().children(recursive=True)
            for socket in sockets_of(process)
            if socket.status == psutil.CONN_LISTEN
        }
        doomed = actors_under(second)
        for actor in doomed:
            actor.kill()
        cluster.remove_node(second, allow_graceful=False)
        assert doomed
        assert run.wait(PATIENCE_S) == 0, Path("log").read_text()
    assert_same_rows(pd.read_parquet("ray.parquet"), local_rows)
    assert listening <= {"127.0.0.1", "::ffff:127.0.0.1"}


def sockets_of(process):
    try:
        return process.net_connections()
    except psutil.NoSuchProcess:
        return []


@pytest.mark.parametrize("on_ray", [True, False])
def test_the_driver_is_killed_and_either_kind_of_run_goes_on(cluster, photos, local_rows, on_ray):
    finished("photos/000.png", "--out", "ray.parquet", *OPTIONS)  # Ray also takes over from one machine
    job, ray = ("--out", "ray.parquet", *OPTIONS), ("--ray", cluster.address)
    with running(photos, *job, *ray) as run:
        eventually(lambda: run.poll() is not None or len(written()) >= 100, PATIENCE_S)
        assert run.poll() is None, Path("log").read_text()
    done = len(written())
    assert done < 500
    summary = finished(Path(photos).absolute(), *job, *ray * on_ray)  # the same files, spelled otherwise
    assert f"513 images, {done} of them from an earlier run" in summary
    rows = pd.read_parquet("ray.parquet")
    rows["name"] = rows["name"].str.removeprefix(f"{Path.cwd()}/")
    # An error quotes the name.
    assert_same_rows(*(found.assign(error=found["error"].notna()) for found in (rows, local_rows)))


def test_the_ray_jobs_command_and_one_machine_agree_in_s3(s3, cluster):
    names = [f"photos/{'a b#%41é/' * (index % 2)}{index}.png" for index in range(10)]
    others = dict.fromkeys(["photos/bad.png", "photos/._0.png", "photos/notes.txt"], b"?")
    for key, content in (dict(zip(names, SAMPLES, strict=True)) | others).items():
        s3.put_object(Bucket="archive", Key=key, Body=content)
    local = ("s3://archive/photos", "s3://archive/gone.png", "--out", "s3://archive/local.csv")
    assert "has 12 images" in finished(*local)
    assert "10 of them from an earlier run" in finished(*local)
    text = pd.read_csv(io.BytesIO(s3.get_object(Bucket="archive", Key="local.csv")["Body"].read()))
    assert sorted(text["name"]) == sorted(
        f"s3://archive/{key}" for key in (*names, "photos/bad.png", "gone.png")
    )

    program, command, *arguments = shlex.split(RAY_JOB["spec"]["entrypoint"])
    assert (program, command) == ("ap2", "predict")
    assert RAY_JOB["spec"]["rayClusterSpec"]["rayVersion"] == version("ray")
    finished(*arguments, "s3://archive/gone.png")
    rows = pd.read_parquet("s3://archive/scores.parquet")
    assert_same_rows(rows, pd.read_parquet("s3://archive/local.csv.parts"))
    wanted = [p.label for p in Predictor.load(threads=1).predict(SAMPLES).predictions]
    assert list(rows.set_index("name").loc[[f"s3://archive/{key}" for key in names], "label"]) == wanted
    assert sorted(rows["code"].dropna()) == ["invalid_image", "unsupported_format"]
