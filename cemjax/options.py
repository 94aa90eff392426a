"""Checking a fit's options, and splitting them into what is compiled and what is traced."""

import numbers
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from cemjax.components import GateKind
from cemjax.data import Data, require_alike
from cemjax.keys import key_data
from cemjax.loop import Plan
from cemjax.methods import choose_method
from cemjax.model import Flat, Model
from cemjax.priors import Prior, encode
from cemjax.sizes import check_limits
from cemjax.stages import Request
from cemjax.table import ROWS
from cemjax.trees import cast, is_traced

MAX_ITER = 1000
TOL = 1e-5
GATES: tuple[GateKind, ...] = ("constant", "linear", "full")


def count(name: str, value: Any, least: int = 1) -> int:
    """`value` as a Python int."""
    if isinstance(value, jax.Array | np.ndarray) and not is_traced(value) and value.ndim == 0:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        static = " Under jax.jit it must be static." if is_traced(value) else ""
        raise ValueError(f"{name} must be an integer of at least {least}; got {value!r}.{static}")
    return int(value)


def _number(name: str, value: Any, dtype: np.dtype, rule: str, holds: Any) -> Any:
    if is_traced(value):
        return jnp.asarray(value, dtype)
    array = np.asarray(value)
    if array.dtype.kind not in "iuf" or not np.all(holds(array)):
        raise ValueError(f"{name} must be {rule}; got {value!r}.")
    return array.astype(dtype)


def _gate(gate: Any, init: Model | None) -> GateKind:
    if gate is None:
        return "full" if init is None else init.gate
    if gate not in GATES:
        raise ValueError(f"gate must be one of {list(GATES)}; got {gate!r}.")
    return gate


def _start(init: Any, data: Data, n_components: int) -> Model:
    if not isinstance(init, Model):
        raise ValueError(f"init must be a Model, such as result.model; got {type(init).__name__}.")
    if init.n_components != n_components:
        raise ValueError(
            f"init has {init.n_components} components, but n_components is {n_components}."
        )
    require_alike("data to go with init", data, init.n_inputs, init.n_outputs, init.names)
    init = Model(init.experts, init.gates, init.whitening, Flat())
    return cast(init if is_traced(init) else jax.device_get(init), data.dtype)


def read_prior(prior: Any, dtype: np.dtype) -> Any:
    """`prior`, checked and encoded."""
    if prior is None:
        prior = Prior()
    if not isinstance(prior, Prior):
        raise ValueError(f"prior must be a cemjax.Prior; got {type(prior).__name__}.")
    fields = {
        name: _number(f"prior.{name}", value, dtype, "finite and not negative", _is_strength)
        for name, value in prior._asdict().items()
        if value is not None
    }
    return encode(Prior(**fields)).astype(dtype)


def _is_strength(array: np.ndarray) -> np.ndarray:
    return np.isfinite(array) & (array >= 0)


class Options(NamedTuple):
    """The options that every way to fit shares, and their defaults. `fit` describes them."""

    gate: GateKind | None = None
    method: Any = "accelerated"
    prior: Prior | None = None
    n_init: int = 1
    max_iter: int = MAX_ITER
    tol: Any = TOL
    init: Model | None = None
    anneal: Any = None
    mesh: Mesh | None = None


def read_options(
    key: Any,
    data: Data,
    n_components: int,
    options: dict[str, Any],
    stops_early: bool = False,
    batched: bool = False,
) -> tuple[Plan, Request, int]:
    """The plan, the request (without its origin) and the number of starts."""
    if unknown := [name for name in options if name not in Options._fields]:
        raise TypeError(f"This function has no option {unknown[0]!r}.")
    gate, method, prior, n_init, max_iter, tol, init, anneal, mesh = Options(**options)
    n_components, n_init = count("n_components", n_components), count("n_init", n_init)
    init = None if init is None else _start(init, data, n_components)
    gate = _gate(gate, init)
    check_limits(n_components, data.n_inputs, data.n_outputs, gate)
    if mesh is not None and not isinstance(mesh, Mesh):
        raise ValueError(f"mesh must be a jax.sharding.Mesh; got {type(mesh).__name__}.")
    plan = Plan(
        n_components,
        gate,
        choose_method(method, gate),
        count("max_iter", max_iter, least=0),
        anneals=anneal is not None,
        stops_early=stops_early,
        mesh=None if mesh is None else Mesh(mesh.devices.ravel(), (ROWS,)),
    )
    beta = 1.0 if anneal is None else anneal
    request = Request(
        key=key_data(key),
        prior=read_prior(prior, data.dtype),
        tol=_number("tol", tol, data.dtype, "a number of at least 0", lambda a: a >= 0),
        beta=_number("anneal", beta, data.dtype, "in (0, 1]", lambda a: (a > 0) & (a <= 1)),
        n_active=np.int32(n_components),
        origin=None,
        init=init,
    )
    if request.tol.ndim or request.beta.ndim:
        raise ValueError("tol and anneal must be single numbers.")
    if not batched and (request.prior.ndim > 1 or (init is not None and init.batch_shape)):
        raise ValueError("prior and init must describe one fit. For a batch, use fit_many.")
    return plan, request, n_init if init is None else 1
