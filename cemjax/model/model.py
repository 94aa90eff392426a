"""The conditioned mixture of Eq. 7.15, as a pytree."""

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import Any, Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from cemjax._backend import xp
from cemjax._backend.linalg import bordered
from cemjax._backend.trees import cast, in_float64, is_traced, readable
from cemjax.model.architecture import Architecture
from cemjax.model.components import Components, Part
from cemjax.model.experts import CovarianceKind, Experts, TailKind
from cemjax.model.gates import GateKind, Gates
from cemjax.model.parameters import Joint, Parameters, condition, externalize, internalize
from cemjax.model.support import Link, Support
from cemjax.model.whitening import Whitening
from cemjax.tables.arrays import read_rows_of, require_names
from cemjax.tables.columns import Flat, InputColumns, Names, labels
from cemjax.tables.encoding import read_inputs, require_encoded, require_levels
from cemjax.tables.frames import as_table
from cemjax.tables.schema import Schema, input_names


class Predictor(Protocol):
    """What the queries need of a `Model` or an `Ensemble`."""

    @property
    def whitening(self) -> Whitening: ...

    @property
    def flat(self) -> Flat: ...

    @property
    def names(self) -> Names: ...

    @property
    def schema(self) -> Schema | None: ...

    @property
    def link(self) -> Link | None: ...

    @property
    def architecture(self) -> Architecture:
        """That of one mixture with all the components."""

    @property
    def floats_per_row(self) -> int:
        """What a simple query holds for each row of a block."""

    @property
    def trend_floats_per_row(self) -> int:
        """Likewise for `with_trend`; 0 if there is no trend."""

    @property
    def factor(self) -> Array:
        """(M, Dy, Dy) lower-triangular U with U'U = Omega^-1, for standard y."""

    def encode(self, x: Any) -> np.ndarray: ...

    def with_trend(self, x: Array) -> Array:
        """(Dx, B) centred inputs, followed by what any trend says of them."""

    def mixture_at(self, x: Array) -> tuple[Array, Array]:
        """Inputs `with_trend` to (M, B) log weights and (Dy, M, B) means of standard y."""


class Labelled:
    """What a `Model` and an `Ensemble` alike know of the user's x and y."""

    whitening: Whitening
    columns: InputColumns
    flat: Flat
    names: Names
    schema: Schema | None
    link: Link | None

    @property
    def n_inputs(self) -> int:
        """Those that the model reads, which for a table are those that `encode` gives."""
        return self.whitening.x.scale.shape[-1]

    @property
    def n_outputs(self) -> int:
        return self.whitening.y.scale.shape[-1]

    @property
    def support(self) -> Support | None:
        return None if self.link is None else self.link.support

    @property
    def input_names(self) -> list[str]:
        """A label for each input, such as "region=west"."""
        return labels("x", self.n_inputs, input_names(self))

    def encode(self, x: Any) -> np.ndarray:
        """A table as (N, Dx) numbers, which queries take too, and which can pass under `jit`."""
        if as_table("x", x):
            require_levels("model", self)
        read = partial(read_rows_of, width=self.n_inputs, flat=self.flat.x)
        columns = read_inputs("x", x, self.schema, read)
        require_names("x", columns.names, self.names.x)
        if not is_traced(columns.values):
            require_encoded(columns._replace(names=input_names(self)), self.columns.indicators)
        return columns.values

    def labelled(self, like: Any) -> Self:
        """With the columns and the link of some data, or of another model."""
        known = {name: getattr(like, name) for name in ("flat", "names", "schema", "link")}
        return dataclasses.replace(self, **known)  # type: ignore[type-var]


@partial(
    jax.tree_util.register_dataclass,
    data_fields=["experts", "gates", "whitening", "closed", "aliases", "link"],
    meta_fields=["columns", "flat"],
    # In the tree's structure, names would force a compile for each table.
    drop_fields=["names", "schema"],
)
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Model(Labelled):
    """p(y | x) as a mixture of linear experts under Gaussian gates (Eq. 7.15).

    The layout of the leaves is private: read a model through `parameters`. Column names and
    levels do not pass through JAX transformations.
    """

    experts: Experts
    gates: Gates
    whitening: Whitening
    closed: Array  # (M, Dx), as `close_gates` gives them
    aliases: Array  # as `find_aliases` gives them
    columns: InputColumns = InputColumns()
    flat: Flat = Flat()
    names: Names = Names()
    schema: Schema | None = None
    link: Link | None = None

    @classmethod
    def all_open(
        cls, components: Components, whitening: Whitening, columns: InputColumns = InputColumns()
    ) -> Self:
        """A model with no gate closed far out."""
        closed = xp.zeros_like(components.experts.coefficients[:, 0, 1:])
        aliases = xp.zeros_like(closed, shape=(components.gates.coefficients.shape[-1], 3))
        return cls(*components, whitening.completed(), closed, aliases, columns)

    @classmethod
    def from_parameters(cls, theta: Parameters, *, like: Predictor | None = None) -> Self:
        """The model with these parameters, and full gates. Differentiable.

        Args:
            like: a model from which to take the support, any heavy tails, the columns' names and
                levels, and whether x and y are flat. Parameters hold none of those.

        Example:
            >>> import cemjax
            >>> model = cemjax.fit(0, [0, 1, 2, 3], [0, 2, 1, 3], 1).model
            >>> copy = Model.from_parameters(model.parameters(), like=model)
            >>> cemjax.predict(copy, [1, 2]).mean().shape
            (2,)
        """
        theta = Parameters(*map(_as_array, theta))
        sizes = check_shapes(theta._asdict(), ["m", "mx", "mxx", "my", "myx", "myy"])
        widths = sizes["x"], sizes["y"]
        if like is not None and widths != (like.architecture.n_inputs, like.architecture.n_outputs):
            raise ValueError(
                f"like must have {widths[0]} input and {widths[1]} output columns, as theta has; "
                f"got {like}."
            )
        dtype = _working_dtype(theta)
        components, whitening = cast(in_float64(internalize, theta), dtype)
        leaves = jax.tree.leaves((components, whitening))
        if not is_traced(leaves) and not all(np.isfinite(leaf).all() for leaf in leaves):
            raise ValueError("theta must be finite, with Sigma and Omega positive definite.")
        if isinstance(like, Model) and (tails := like.experts.tails) is not None:
            if tails.shape[:-1] != (sizes["m"],):
                raise ValueError(
                    "like has heavy tails, so it must have as many components as theta."
                )
            experts = dataclasses.replace(components.experts, tails=tails.astype(dtype))
            components = components._replace(experts=experts)
        model = jax.device_put(cls.all_open(components, whitening))
        return model if like is None else model.labelled(like)

    @classmethod
    def from_joint(
        cls, weights: ArrayLike, means: ArrayLike, covariances: ArrayLike, inputs: Sequence[int]
    ) -> Self:
        """Condition a joint mixture (Eq. 7.13) on some of its columns.

        Args:
            weights: (M,) positive mixing proportions.
            means: (M, C).
            covariances: (M, C, C).
            inputs: the columns that are x, in order. The others are y.
        """
        joint = Joint(*map(_as_array, (weights, means, covariances)))
        check_shapes(joint._asdict(), ["m", "mc", "mcc"])
        columns = tuple(np.atleast_1d(inputs).tolist())
        width = joint.means.shape[-1]
        if not set() < set(columns) < set(range(width)) or len(set(columns)) < len(columns):
            raise ValueError(
                f"inputs must list some, but not all, of columns 0 to {width - 1}, each once; "
                f"got {list(columns)}."
            )
        theta = in_float64(partial(condition, inputs=columns), joint)
        try:
            model = cls.from_parameters(theta)
        except ValueError as error:
            raise ValueError(
                "weights must be positive, means finite and covariances positive definite."
            ) from error
        return cast(model, _working_dtype(joint))

    def parameters(self) -> Parameters:
        """The symbols of Eq. 7.15 in the user's units; NumPy float64 unless traced.

        Gates that are not bells are all narrowed by one factor, which changes no density. A batch
        of models gives a batch of parameters. If training inputs lay far out, these describe the
        model only within the bulk.
        """
        return in_float64(externalize, self.components, self.whitening)

    @property
    def components(self) -> Components:
        return Components(self.experts, self.gates)

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The leading axes of a batch of models; () for one."""
        return self.gates.coefficients.shape[:-2]

    @property
    def n_components(self) -> int:
        return self.gates.coefficients.shape[-2]

    @property
    def gate(self) -> GateKind:
        return self.gates.kind

    @property
    def covariance(self) -> CovarianceKind:
        return self.experts.kind

    @property
    def tails(self) -> TailKind:
        return "gaussian" if self.experts.tails is None else "heavy"

    @property
    def tail_weights(self) -> np.ndarray | None:
        """(M, 5): with heavy tails, the share of noise at 1, 2, 4.5, 12 and 40 times its scale."""
        logits = self.experts.tails
        return None if logits is None else in_float64(xp.softmax, logits)

    @property
    def gate_inputs(self) -> tuple[int, ...]:
        """The positions of the columns of x that the gates read."""
        return self._sources(self.columns.among(self.n_inputs)[1])

    @property
    def expert_inputs(self) -> tuple[int, ...]:
        return self._sources(self.columns.among(self.n_inputs)[0])

    def _sources(self, inputs: np.ndarray) -> tuple[int, ...]:
        return tuple(
            np.unique(np.array(self.schema.sources)[inputs] if self.schema else inputs).tolist()
        )

    @property
    def n_parameters(self) -> Any:
        """The count of free parameters; an array if it is traced, or differs within a batch.

        One gate is redundant, since only ratios matter. So are inputs that are ignored, and terms
        that only repeat others.
        """
        return self.count_parameters()

    def count_parameters(self, frozen: Part | None = None) -> Any:
        """`n_parameters`, less those of a `frozen` part."""
        maps = self.whitening.decorrelation, self.whitening.for_gates
        for_experts, for_gates = ((bordered(readable(each), 1) != 0).any(-1) for each in maps)
        i, j = self.gates.own_terms
        n_terms = (for_gates[..., i] & for_gates[..., j]).sum(-1)
        n_terms -= (readable(self.aliases)[..., 0] > 0).sum(-1)
        n_coefficients = self.n_components * self.n_outputs * for_experts.sum(-1)
        count = int(frozen != "gates") * (self.n_components - 1) * n_terms
        count += int(frozen != "experts") * (n_coefficients + self.experts.n_noise_parameters)
        return count if is_traced(count) or np.ptp(count) else int(count.max())

    @property
    def architecture(self) -> Architecture:
        sizes = self.n_components, self.n_inputs, self.n_outputs
        kinds = type(self.gates), type(self.experts)
        return Architecture(*sizes, *kinds, self.columns, self.tails == "heavy")

    @property
    def floats_per_row(self) -> int:
        return self.architecture.floats_per_row

    @property
    def trend_floats_per_row(self) -> int:
        return 0

    @property
    def factor(self) -> Array:
        return self.experts.factor_of_gaussians

    def with_trend(self, x: Array) -> Array:
        return x

    def mixture_at(self, x: Array) -> tuple[Array, Array]:
        return self.experts.as_gaussians(
            *self.components.mixture_at(self.whitening.inputs(x), self.closed)
        )

    def __repr__(self) -> str:
        if not hasattr(self.gates.coefficients, "shape"):  # as in a tree of axes or shardings
            return f"Model({self.experts}, {self.gates}, {self.whitening})"
        unusual = {
            "covariance": None if self.covariance == "full" else self.covariance,
            "tails": None if self.tails == "gaussian" else self.tails,
            "gate_inputs": self.columns.gates and self.gate_inputs,
            "expert_inputs": self.columns.experts and self.expert_inputs,
            "support": self.support,
            "batch_shape": self.batch_shape or None,
        }
        rest = "".join(
            f", {name}={value!r}" for name, value in unusual.items() if value is not None
        )
        return (
            f"Model(n_components={self.n_components}, n_inputs={self.n_inputs}, "
            f"n_outputs={self.n_outputs}, gate={self.gate!r}{rest})"
        )


def _as_array(value: Any) -> Any:
    return jnp.asarray(value) if is_traced(value) else np.asarray(value)


def _working_dtype(arrays: Sequence[Array]) -> np.dtype:
    widest = np.result_type(np.float32, *(array.dtype for array in arrays))
    return np.dtype(jax.dtypes.canonicalize_dtype(widest))


def check_shapes(arrays: dict[str, Array], signature: Sequence[str]) -> dict[str, int]:
    """Check `arrays` against `signature`: a letter for each axis. Returns the axes' sizes."""
    symbols = {"m": "M", "x": "Dx", "y": "Dy", "c": "Dx + Dy"}
    sizes: dict[str, int] = {}
    for (name, array), axes in zip(arrays.items(), signature):
        expected = tuple(sizes.setdefault(axis, size) for axis, size in zip(axes, array.shape))
        if array.ndim != len(axes) or array.shape != expected:
            wanted = ", ".join(symbols.get(axis, axis) for axis in axes)
            raise ValueError(f"{name} must have shape ({wanted}); got {array.shape}.")
    return sizes
