"""Studies on several devices, on several processes, and killed half way."""

import os
import socket
import subprocess
import sys
import time

import numpy as np
import pytest
from numpy.testing import assert_allclose

STUDY = """
import sys

import jax
import numpy as np

output, count, checkpoint, *cluster = sys.argv[1:]
if cluster:
    address, rank = cluster
    jax.distributed.initialize(address, 2, int(rank), coordinator_bind_address=address)

import jaxrob
from jaxrob import studies

def mean(y):
    return jaxrob.fit_loss(
        lambda p, y: jax.numpy.cosh(y - p["mu"]), y, init={"mu": 0.0}, information="empirical",
        sample=lambda key, p, y: p["mu"] + jax.random.normal(key),
    )

y = np.linspace(-1, 1, 20)
scenarios = {"clean": studies.Scenario(y), "t": studies.Scenario(y, None, studies.heavy_tails(9))}
methods = {"Wald": studies.Interval(mean, pivot="wald")}
study = studies.run(scenarios, methods, int(count), intervals=None, checkpoint=checkpoint or None)
np.save(output, study.replicates[["estimate", "pvalue"]])
"""


def start(output, count, checkpoint="", cluster=(), devices=1):
    command = [sys.executable, "-c", STUDY, output, count, checkpoint, *cluster]
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices), "JAX_PLATFORMS": "cpu"}
    return subprocess.Popen(list(map(str, command)), env=environment)


def result(process, output):
    try:
        assert process.wait(200) == 0
    finally:
        process.kill()
    return np.load(output).reshape(2, -1, 2)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    output = tmp_path_factory.mktemp("plain") / "plain.npy"
    return result(start(output, 30_000), output)


def test_two_processes_with_several_devices_give_the_same(plain, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    outputs = [tmp_path / f"{rank}.npy" for rank in (0, 1)]
    processes = [start(outputs[r], 1001, tmp_path / "kept", (address, r), 3) for r in (0, 1)]
    for found in list(map(result, processes, outputs, strict=True)):
        assert_allclose(found, plain[:, :1001], rtol=1e-9)


@pytest.mark.slow
def test_a_killed_study_resumes(plain, tmp_path):
    output, checkpoint = tmp_path / "resumed.npy", tmp_path / "study.npz"
    process = start(output, 30_000, checkpoint)
    while not checkpoint.exists() and process.poll() is None:
        time.sleep(0.005)
    process.kill()
    process.wait()
    with np.load(checkpoint) as stored:
        assert len(stored.get("1.0", [])) < 30_000 and not output.exists()
    assert (result(start(output, 30_000, checkpoint), output) == plain).all()
