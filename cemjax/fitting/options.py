"""Checking a fit's options, and splitting them into what is compiled and what is traced."""

import dataclasses
import numbers
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypedDict

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, Mesh
from jax.typing import ArrayLike

from cemjax._backend import hardware
from cemjax._backend.hardware import Hardware
from cemjax._backend.keys import Key, read_key
from cemjax._backend.placement import split_of
from cemjax._backend.trees import cast, is_traced
from cemjax.data.checks import Data, require_alike
from cemjax.data.targets import require_independent
from cemjax.methods import choose_method
from cemjax.methods.base import Method
from cemjax.model.architecture import Architecture
from cemjax.model.components import Part
from cemjax.model.experts import COVARIANCES, CovarianceKind, TailKind
from cemjax.model.gates import GATES, GateKind
from cemjax.model.model import Model
from cemjax.model.support import Link, Support
from cemjax.preparation.priors import DEFAULT, Prior
from cemjax.tables.columns import Flat, InputColumns, find_columns

MAX_ITER = 1000
TOL = 1e-5


class Options(TypedDict, total=False):
    """The options that every way to fit shares. `fit` describes them."""

    gate: GateKind | None
    covariance: CovarianceKind | None
    tails: TailKind | None
    support: Support | None
    gate_inputs: Any
    expert_inputs: Any
    method: Any
    prior: Prior | None
    n_init: int | None
    max_iter: int
    tol: ArrayLike
    init: Model | None
    freeze: Part | None
    anneal: ArrayLike | None
    mesh: Mesh | None


class StaticOptions(NamedTuple):
    """What fixes a compiled program."""

    architecture: Architecture
    method: Method
    max_iter: int
    hardware: Hardware
    n_init: int = 1
    searches: bool = False  # among starts of several kinds, if the problem is small enough
    anneals: bool = False
    stops_early: bool = False
    mesh: Mesh | AbstractMesh | None = None
    frozen: Part | None = None

    @property
    def n_devices(self) -> int:
        return 1 if self.mesh is None else self.mesh.size

    @property
    def spans_processes(self) -> bool:
        return isinstance(self.mesh, Mesh) and self.mesh.is_multi_process

    @property
    def block_rows(self) -> int:
        return self.hardware.block_rows(self.architecture.floats_per_row)

    def passes_per_call(self, n_rows: int) -> np.int32:
        """A moment's work. Unlike a time, it is the same for all the processes of a mesh."""
        work = 10**6 + n_rows * self.architecture.work_per_row
        return np.int32(1 + self.hardware.work_per_call // work)


class TracedOptions(NamedTuple):
    """What can change without compiling anything."""

    key: Key
    prior: Prior
    tol: Any
    anneal: Any  # the first inverse temperature
    n_active: Any  # components in use; the architecture's others are padding
    origin: Any  # (Dx + Dy,): what the data are centred on
    init: Model | None

    @property
    def valid(self) -> Any:
        """Whether the numbers keep their rules, which could not be checked if they were traced."""
        valid = _RULES["tol"].holds(self.tol) & _RULES["anneal"].holds(self.anneal)
        for field in self.prior:
            valid &= _RULES["prior"].holds(field) | (field == DEFAULT)
        return valid


class _Rule(NamedTuple):
    text: str
    holds: Callable[[Any], Any]


_RULES = {
    "tol": _Rule("a number of at least 0", lambda value: value >= 0),
    "anneal": _Rule("in (0, 1]", lambda value: (value > 0) & (value <= 1)),
    "prior": _Rule("finite and not negative", lambda value: (value >= 0) & (value < np.inf)),
}


def read_options(
    key: Any,
    data: Data,
    n_components: int,
    options: Mapping[str, Any],
    origin: Any,
    stops_early: bool = False,
    batched: bool = False,
) -> tuple[StaticOptions, TracedOptions]:
    """Check `options` against the columns of `data`, and fill in their defaults."""
    if unknown := [name for name in options if name not in Options.__annotations__]:
        raise TypeError(f"This function has no option {unknown[0]!r}.")
    init, anneal, mesh = options.get("init"), options.get("anneal"), options.get("mesh")
    n_components = count("n_components", n_components)
    n_init = options.get("n_init")
    searches = n_init is None and init is None and anneal is None
    n_init = 1 if n_init is None else count("n_init", n_init)
    start = None if init is None else _read_init(init, data, n_components)
    architecture = _read_architecture(data, n_components, options, init)
    if mesh is not None and not isinstance(mesh, Mesh):
        raise ValueError(f"mesh must be a jax.sharding.Mesh; got {type(mesh).__name__}.")
    static = StaticOptions(
        architecture,
        choose_method(
            options.get("method", "accelerated"), architecture, data.observed is not None
        ),
        count("max_iter", options.get("max_iter", MAX_ITER), least=0),
        hardware.current(),
        n_init=n_init if init is None else 1,
        searches=searches,
        anneals=anneal is not None,
        stops_early=stops_early,
        mesh=mesh or getattr(split_of(data.x) or split_of(data.y), "mesh", None),
        frozen=options.get("freeze"),
    )
    if static.frozen is not None:
        _require_freezable(static, init)
    traced = TracedOptions(
        read_key(key),
        read_prior(options.get("prior"), data.dtype),
        _read_number("tol", options.get("tol", TOL), data.dtype),
        _read_number("anneal", 1.0 if anneal is None else anneal, data.dtype),
        np.int32(n_components),
        origin,
        start,
    )
    if traced.tol.ndim or traced.anneal.ndim:
        raise ValueError("tol and anneal must be single numbers.")
    if not batched and (
        any(jnp.ndim(field) for field in jax.tree.leaves(traced.prior))
        or (init and init.batch_shape)
    ):
        raise ValueError("prior and init must describe one fit. For a batch, use fit_many.")
    return static, traced


def count(name: str, value: Any, least: int = 1) -> int:
    """`value` as a Python int."""
    if isinstance(value, jax.Array | np.ndarray) and not is_traced(value) and value.ndim == 0:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        static = " Under jax.jit it must be static." if is_traced(value) else ""
        raise ValueError(f"{name} must be an integer of at least {least}; got {value!r}.{static}")
    return int(value)


def read_prior(prior: Any, dtype: np.dtype) -> Prior:
    """`prior`, checked, with an array in every field."""
    prior = Prior() if prior is None else prior
    if not isinstance(prior, Prior):
        raise ValueError(f"prior must be a cemjax.Prior; got {type(prior).__name__}.")
    return Prior._make(
        np.array(DEFAULT, dtype) if value is None else _read_number(f"prior.{name}", value, dtype)
        for name, value in prior._asdict().items()
    )


def _read_number(name: str, value: Any, dtype: np.dtype) -> Any:
    if is_traced(value):
        return jnp.asarray(value, dtype)
    array, rule = np.asarray(value), _RULES[name.partition(".")[0]]
    if array.dtype.kind not in "iuf" or not np.all(rule.holds(array)):
        raise ValueError(f"{name} must be {rule.text}; got {value!r}.")
    return array.astype(dtype)


def _read_init(init: Any, data: Data, n_components: int) -> Model:
    if not isinstance(init, Model):
        raise ValueError(f"init must be a Model, such as result.model; got {type(init).__name__}.")
    if init.n_components != n_components:
        raise ValueError(
            f"init has {init.n_components} components, but n_components is {n_components}."
        )
    require_alike("data to go with init", data, init)
    if not is_traced(init.link, data.link) and _logarithms(init.link) != _logarithms(data.link):
        raise ValueError(
            f"init has support {init.support}, under which its experts describe y on another "
            "scale than this fit's would. Leave out support, or init."
        )
    init = dataclasses.replace(init, flat=Flat(), link=None)  # which would only force a compile
    return cast(init if is_traced(init) else jax.device_get(init), data.dtype)


def _require_freezable(static: StaticOptions, init: Model | None) -> None:
    if static.frozen not in ("gates", "experts"):
        raise ValueError(f'freeze must be "gates", "experts" or None; got {static.frozen!r}.')
    if init is None:
        raise ValueError(f"freeze keeps the {static.frozen} of init, so it needs one.")
    if static.anneals or not static.method.has_free_gates:
        raise ValueError('freeze cannot go with anneal, or with method "em" or "thesis".')

    def kind(of: Architecture) -> Any:
        if static.frozen == "gates":
            return of.gates, of.columns.gates
        return of.experts, of.columns.experts, of.heavy_tails

    if kind(static.architecture) != kind(init.architecture):
        raise ValueError(
            f"The {static.frozen} are frozen, so their kind and inputs must be init's."
        )


def _logarithms(link: Link | None) -> set[tuple[int, int, float]]:
    """The side, output and bound of each."""
    if link is None:
        return set()
    width = link.lower.curved.shape[-1]
    curved = np.reshape([link.lower.curved, link.upper.curved], (2, -1, width)).any(1)
    return {(side, k, link.support.arrays(width)[side][k]) for side, k in np.argwhere(curved)}


def _read_architecture(
    data: Data, n_components: int, options: Mapping[str, Any], init: Model | None
) -> Architecture:
    """What `options` leave open is as in `init`, if there is one."""

    def asked(name: str, default: Any) -> Any:
        return getattr(init, name, default) if options.get(name) is None else options[name]

    def kind(name: str, kinds: Mapping[str, Any], default: str = "full") -> Any:
        if (chosen := asked(name, default)) not in list(kinds):
            raise ValueError(f"{name} must be one of {list(kinds)}; got {chosen!r}.")
        return kinds[chosen]

    def columns(name: str, default: tuple[int, ...] | None) -> tuple[int, ...] | None:
        if (chosen := options.get(name)) is None:
            return default
        width = len(data.schema.codings) if data.schema else data.n_inputs
        found = find_columns(name, chosen, width, data.names.x)
        found = data.schema.inputs_of(found) if data.schema else found
        return None if len(found) == data.n_inputs else tuple(sorted(found))

    needs_diagonal = data.needs_diagonal
    known = InputColumns() if init is None else init.columns
    read = columns("expert_inputs", known.experts), columns("gate_inputs", known.gates)
    architecture = Architecture(
        n_components,
        data.n_inputs,
        data.n_outputs,
        kind("gate", GATES),
        kind("covariance", COVARIANCES, "diagonal" if needs_diagonal else "full"),
        InputColumns(*read, (data.schema or known).indicators),
        kind("tails", {"gaussian": False, "heavy": True}, "gaussian"),
    )
    require_independent(data, architecture)
    architecture.check_limits()
    return architecture
