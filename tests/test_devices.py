"""Meshes, several processes, and what a GPU or TPU would be given."""

import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec
from samples import wave

import cemjax
from cemjax._backend import hardware

X, Y = wave(10_001)
CPUS = jax.devices("cpu")


def assert_same_path(found, expected):
    np.testing.assert_allclose(found[..., :6], expected[..., :6], atol=1e-4)
    np.testing.assert_allclose(found[..., -1], expected[..., -1], atol=2e-3)


def test_rows_split_over_a_mesh_give_the_same_fit():
    mesh = jax.make_mesh((2, 2), ("a", "b"), devices=CPUS)
    found, expected = cemjax.fit(0, X, Y, 4, mesh=mesh), cemjax.fit(0, X, Y, 4)
    assert_same_path(found.history.objective, expected.history.objective)
    assert cemjax.log_prob(found.model, X, Y).mean() == pytest.approx(
        float(found.log_likelihood), abs=1e-5
    )


def test_only_statistics_cross_between_devices():
    mesh = jax.make_mesh((4,), ("data",), devices=CPUS)
    x, y = jax.device_put((X[:10_000], Y[:10_000]), NamedSharding(mesh, PartitionSpec("data")))
    program = jax.jit(lambda x, y: cemjax.fit(0, x, y, 4, mesh=mesh)).lower(x, y).compile()
    text = program.as_text()
    assert not re.search(r"(all-gather|all-to-all|collective-permute)[\w-]*\(", text)
    shapes = [
        shape
        for line in re.findall(r"= (.*) all-reduce[\w-]*\(", text)
        for shape in re.findall(r"\[([\d,]+)\]", line)
    ]
    assert 0 < max(np.prod(json.loads(f"[{shape}]")) for shape in shapes) < 250
    expected = cemjax.fit(0, X[:10_000], Y[:10_000], 4)
    assert_same_path(np.asarray(program(x, y).history.objective), expected.history.objective)


def test_sets_split_over_a_mesh_give_the_same_fits():
    xs, ys = X[:3500].reshape(7, 500, 2), Y[:3500].reshape(7, 500)
    found = cemjax.fit_many(0, xs, ys, 4, mesh=jax.make_mesh((4,), ("sets",), devices=CPUS))
    for i in (0, 6):
        expected = cemjax.fit(jax.random.fold_in(jax.random.key(0), i), xs[i], ys[i], 4)
        assert_same_path(found[i].history.objective, expected.history.objective)


def test_sets_that_are_already_sharded_stay_on_their_devices():
    mesh = jax.make_mesh((4,), ("sets",), devices=CPUS)
    xs, ys = X[:4000].reshape(8, 500, 2), Y[:4000].reshape(8, 500)
    sharded = jax.device_put((xs, ys), NamedSharding(mesh, PartitionSpec("sets")))
    found = cemjax.fit_many(0, *sharded, 4, mesh=mesh)
    expected = cemjax.fit(jax.random.fold_in(jax.random.key(0), 5), xs[5], ys[5], 4)
    assert found.status.sharding.shard_shape((8,)) == (2,)
    assert_same_path(found[5].history.objective, expected.history.objective)


def test_two_processes_fit_their_rows_together():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    script = Path(__file__).with_name("two_hosts.py")
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    processes = [
        subprocess.Popen(
            [sys.executable, script, str(port), str(index)], stdout=subprocess.PIPE, env=environment
        )
        for index in range(2)
    ]
    try:
        outputs = [process.communicate(timeout=200)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    first, second = (np.array(json.loads(output.splitlines()[-1])) for output in outputs)
    x, y = map(np.concatenate, zip(wave(1000, seed=0), wave(1000, seed=1)))
    np.testing.assert_array_equal(first, second)
    assert_same_path(first, cemjax.fit(0, x, y, 4).history.objective)


@pytest.mark.parametrize("method", ["accelerated", "cem", "thesis", "em"])
def test_a_fit_lowers_for_accelerators_at_full_precision(method):
    def fit_and_predict(x, y):
        return cemjax.predict(cemjax.fit(0, x, y, 3, method=method).model, x).mean()

    rows = jax.ShapeDtypeStruct((4_000_000, 2), np.float32)
    with hardware.forced(hardware.ACCELERATOR):
        exported = jax.export.export(jax.jit(fit_and_predict), platforms=["cuda", "tpu"])(
            rows, rows
        )
    text = exported.mlir_module()
    products = re.findall(r"stablehlo\.dot_general.*", text)
    assert len(products) > 10
    assert any("x2097152x" in product or "x1048576x" in product for product in products)
    assert all("precision = [HIGHEST, HIGHEST]" in product for product in products)
    assert not re.search(r"custom_call|stablehlo\.(send|recv|infeed|outfeed)|xf64", text)


ENTRY_POINTS = {
    # Early on, before rounding has chosen between optima.
    "fit": lambda: cemjax.fit(0, *wave(150_000), 4, n_init=1).history.objective[:10],
    "fit_stream": lambda: cemjax.fit_stream(0, lambda: [(X, Y)], 4, n_init=1).objective,
    "cross_validate": lambda: cemjax.cross_validate(0, X[:500], Y[:500], 2, folds=2).scores,
    "fit_ensemble": lambda: cemjax.log_prob(
        cemjax.fit_ensemble(0, X[:300], X[:300, 0] + Y[:300] / 10, effort=0.15).model,
        X,
        X[:, 0] + Y / 10,
    ).mean(),
}


@pytest.mark.parametrize("name", ENTRY_POINTS)
def test_the_schedule_of_an_accelerator_gives_the_same_answers(name):
    with hardware.forced(hardware.ACCELERATOR):
        found = ENTRY_POINTS[name]()
    # An ensemble's many choices amplify rounding.
    np.testing.assert_allclose(
        found, ENTRY_POINTS[name](), atol=0.1 if "ensemble" in name else 2e-3
    )
