"""Meshes, several processes, and the device that results lie on."""

import json
import os
import re
import socket
import subprocess
import sys
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from samples import wave

import cemjax

X, Y = wave(10_001)
CPUS = jax.devices("cpu")
CROSSINGS = r"(all-gather|all-to-all|collective-permute)[\w-]*\("


def assert_same_path(found, expected):
    np.testing.assert_allclose(found[..., :6], expected[..., :6], atol=1e-4)
    np.testing.assert_allclose(found[..., -1], expected[..., -1], atol=2e-3)


def test_rows_split_over_a_mesh_give_the_same_fit():
    mesh = jax.make_mesh((2, 2), ("a", "b"), devices=CPUS)
    found, expected = cemjax.fit(0, X, Y, 4, n_init=1, mesh=mesh), cemjax.fit(0, X, Y, 4, n_init=1)
    assert_same_path(found.history.objective, expected.history.objective)
    assert cemjax.log_prob(found.model, X, Y).mean() == pytest.approx(
        float(found.log_likelihood), abs=1e-5
    )


def test_only_statistics_cross_between_devices():
    mesh = jax.make_mesh((4,), ("data",), devices=CPUS)
    x, y = jax.device_put((X[:10_000], Y[:10_000]), NamedSharding(mesh, PartitionSpec("data")))
    program = jax.jit(lambda x, y: cemjax.fit(0, x, y, 4, n_init=1)).lower(x, y).compile()
    text = program.as_text()
    assert not re.search(CROSSINGS, text)
    shapes = [
        shape
        for line in re.findall(r"= (.*) all-reduce[\w-]*\(", text)
        for shape in re.findall(r"\[([\d,]+)\]", line)
    ]
    assert 0 < max(np.prod(json.loads(f"[{shape}]")) for shape in shapes) < 250
    expected = cemjax.fit(0, X[:10_000], Y[:10_000], 4, n_init=1)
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
    found = cemjax.fit_many(0, *sharded, 4)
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
    assert_same_path(first, cemjax.fit(0, x, y, 4, n_init=1).history.objective)


@pytest.fixture(scope="module")
def model():
    return cemjax.fit(0, X[:500], Y[:500], 4).model


def answers(model, x, y):
    p = cemjax.predict(model, x)
    return p.mean(), p.interval(0.9)[0], p.log_prob(y), p.sample(0, 3).T


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
def test_sharded_rows_give_sharded_answers(model, kind):
    mesh = jax.make_mesh((2, 2), ("data", "other"), (kind, kind), devices=CPUS)
    rows = NamedSharding(mesh, PartitionSpec("data"))
    x, y = jax.device_put((X[:600], Y[:600]), rows)
    program = jax.jit(answers).lower(model, x, y).compile()
    assert not re.search(CROSSINGS, program.as_text())
    with jax.set_mesh(mesh):
        eager, expected = answers(model, x, y), answers(model, X[:600], Y[:600])
    for found in (eager, program(model, x, y)):
        assert all(each.sharding.is_equivalent_to(rows, each.ndim) for each in found)
        jax.tree.map(partial(np.testing.assert_allclose, atol=1e-4), found, expected)


def test_a_bad_sharded_row_is_named(model):
    mesh = jax.make_mesh((4,), ("data",), devices=CPUS)
    x = np.where(np.arange(600)[:, None] == 431, np.float32([0, np.inf]), X[:600])
    x, y = jax.device_put((x, Y[:600]), NamedSharding(mesh, PartitionSpec("data")))
    for call in (partial(cemjax.fit, 0, x, y, 4), partial(cemjax.predict, model, x)):
        with pytest.raises(ValueError, match="row 431, column 1 is infinite"):
            call()


def test_a_fit_works_under_a_mesh_that_it_is_not_given(model):
    with jax.set_mesh(jax.make_mesh((4,), ("data",), devices=CPUS)):
        found = cemjax.fit(0, X[:500], Y[:500], 4).model
    jax.tree.map(np.testing.assert_array_equal, found, model)


def test_results_lie_on_the_device_of_their_inputs(model):
    x, y = jax.device_put((X[:500], Y[:500]), CPUS[1])
    result, many = cemjax.fit(0, x, y, 4), cemjax.fit_many(0, [x], [y], 4)
    means = cemjax.predict(model, x).mean(), cemjax.predict(result.model, X[:500]).mean()
    for leaf in jax.tree.leaves((result, many[0], means, cemjax.log_prob(model, X[:500], y))):
        assert (leaf.devices(), leaf.committed) == ({CPUS[1]}, True)
    np.testing.assert_allclose(means[0], cemjax.predict(model, X[:500]).mean(), atol=1e-5)
