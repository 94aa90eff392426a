"""What XLA makes of cemjax's programs for an H100, on a machine that need have no GPU.

Run as a script, it prints JSON. It needs a process of its own, in which JAX has not yet started.
"""

import json
import os
import re
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental.topologies import get_topology_desc

import cemjax
from benchmarks.synthetic import SMALL, Shape
from cemjax._backend import hardware
from cemjax.data.packing import choose_origin, pack
from cemjax.fitting import loop
from cemjax.fitting.options import read_options
from cemjax.fitting.setup import prepare
from cemjax.fitting.single import read_rows
from cemjax.fitting.sources import DeviceRows

LARGE = Shape(10**7, 8, 1, 16)

FACTS = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "device_memory_size": 84_942_979_072,
    "memory_bandwidth": 3_352_320_000_000,
    "l2_cache_size": 50 * 2**20,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_core": 228 * 2**10,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "cuda_compute_capability": "{ major: 9 feature_extension: ACCELERATED_FEATURES }",
}
"""Of the 80 GB card, under XLA's names."""

KERNELS = "fusion", "custom-call", "copy", "sort"
INSTRUCTION = re.compile(r"\s*(?:ROOT )?%(\S+) = (.*?) ([a-z][a-z-]*)\((.*)")


class Cost(NamedTuple):
    """A loop of unknown length counts as one trip, and a branch as its costliest way."""

    waits: int = 0
    kernels: int = 0
    bytes: int = 0


WAIT = Cost(waits=1)


def size_of(shape: str) -> int:
    """In bytes, of a shape or a tuple of them as XLA writes it."""
    found = re.findall(r"(?:pred|[a-z]+(\d+))\[([\d,]*)\]", shape)
    return sum(int(bits or 8) // 8 * int(np.prod(json.loads(f"[{axes}]"))) for bits, axes in found)


def cost_of(text: str) -> Cost:
    """Of a compiled module. A kernel moves its result, and as much of each operand as it reads."""
    computations: dict[str, list[Any]] = {}
    for line in text.splitlines():
        if header := re.match(r"(ENTRY )?%(\S+) .*\{$", line):
            lines = computations["ENTRY" if header[1] else header[2]] = []
        elif instruction := INSTRUCTION.match(line):
            lines.append(instruction.groups())
    sizes = {name: size_of(shape) for each in computations.values() for name, shape, *_ in each}

    def operands(rest: str) -> list[str]:
        return re.findall(r"%([\w.-]+)", rest.partition(")")[0])

    def read_by(fused: list[Any]) -> int:
        """An operand that is only sliced is read only that far."""
        total = 0
        for parameter in (name for name, _, kind, _ in fused if kind == "parameter"):
            uses = [(name, kind) for name, _, kind, rest in fused if parameter in operands(rest)]
            parts = (sizes[name if kind.endswith("slice") else parameter] for name, kind in uses)
            total += min(sizes[parameter], sum(parts))
        return total

    def costs(computation: str) -> Iterator[Any]:
        for name, shape, kind, rest in computations[computation]:
            called = re.findall(r"%([\w.-]+)", rest.partition(")")[2].partition("metadata=")[0])
            if kind == "fusion":
                yield 0, 1, sizes[name] + read_by(computations[called[0]])
            elif kind in KERNELS:  # A library call's last result is its workspace.
                written = size_of(re.sub(r"s8\[\d+\]", "", shape))
                yield 0, 1, written + sum(sizes[each] for each in operands(rest))
            elif kind == "while":
                trips = re.search(r'"known_trip_count":\{"n":"(\d+)"', rest)
                yield int(trips[1]) * total(called[1]) if trips else total(called[1]) + WAIT
            elif kind == "conditional":
                yield np.max([total(each) for each in called], 0) + WAIT

    def total(computation: str) -> np.ndarray:
        return np.sum([Cost(), *costs(computation)], 0)

    return Cost(*total("ENTRY").tolist())


def programs() -> Iterator[tuple[str, Callable[..., Any], tuple[Any, ...]]]:
    """Each with its arguments, of which only the shapes matter."""
    (x, y), n_rows = LARGE._replace(n_rows=5000).draw(), hardware.bucket(LARGE.n_rows)
    [data] = read_rows(x, y, None, None, {})
    static, traced = read_options(0, data, LARGE.n_components, {"n_init": 1}, choose_origin(data))
    setup = prepare(static, traced, DeviceRows(pack([data], traced.origin, len(x))))
    rows = setup.sample.map(lambda leaf: np.broadcast_to(leaf[:, :1], (len(leaf), n_rows)))
    state, problem = setup.start(np.int32(0)), setup.problem

    def a_pass(renews: bool, state: loop.State, rows: Any) -> Any:
        state = state._replace(memory=state.memory._replace(is_stale=np.bool_(renews)))
        return loop.measure(static, state, rows, None)

    yield "A pass", partial(a_pass, False), (state, rows)
    yield "A pass that renews the curvatures", partial(a_pass, True), (state, rows)
    statistics = jax.eval_shape(lambda: loop.measure(static, state, setup.sample, None))
    given = state, statistics, problem.prior, problem.tol
    yield "The update after it", lambda *given: loop.update(static, *given), given

    model = cemjax.initialize(0, x, y, LARGE.n_components, n_init=1)
    many = [np.broadcast_to(each[:1], (LARGE.n_rows, each.shape[1])) for each in (x, y)]
    queries: dict[str, Callable[..., Any]] = {
        "mean": lambda p, _: p.mean(),
        "log_prob": lambda p, y: p.log_prob(y),
        "crps": lambda p, y: p.crps(y),
        "sample": lambda p, _: p.sample(0),
        "quantile": lambda p, _: p.quantile(0.9),
        "mode": lambda p, _: p.mode(),
    }
    for name, ask in queries.items():
        yield name, lambda model, x, y, ask=ask: ask(cemjax.predict(model, x), y), (model, *many)  # type: ignore[misc]
    sets = [np.broadcast_to(each, (8192, *each.shape)) for each in SMALL.draw()]
    fit_many = lambda xs, ys: cemjax.fit_many(0, xs, ys, SMALL.n_components)  # noqa: E731
    yield f"fit_many, 8,192 sets, {SMALL}", fit_many, tuple(sets)


def main() -> None:
    [toolkit] = find_spec("nvidia.cuda_nvcc").submodule_search_locations  # type: ignore[union-attr,misc]
    os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"
    os.environ["XLA_FLAGS"] = f"--xla_gpu_cuda_data_dir={toolkit}"
    jax.config.update("jax_platforms", "cpu")
    facts = " ".join(f"{name}: {value}" for name, value in FACTS.items())
    target = f'gpu_device_info {{ {facts} }} platform_name: "CUDA" dnn_version_info {{ major: 9 }}'
    [device] = get_topology_desc("", "cuda", target_config=target, topology="1x1x1").devices
    on_device, report = jax.sharding.SingleDeviceSharding(device), {}
    with hardware.forced(hardware.ACCELERATOR):
        for label, function, arguments in programs():
            shapes = jax.tree.map(
                lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=on_device), arguments
            )
            compiled = jax.jit(function).lower(*shapes).compile()
            scratch = compiled.memory_analysis().temp_size_in_bytes  # type: ignore[union-attr]
            report[label] = [*cost_of(compiled.as_text()), scratch]  # type: ignore[arg-type]
    print(json.dumps(report))


if __name__ == "__main__":
    main()
