"""Rounding the sizes of a small model up, so that many models share one compiled program.

An added input is zero in every row, and an added component is absent, so neither changes a result.
"""

import dataclasses
import functools
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from cemjax._backend import xp
from cemjax._backend.trees import readable
from cemjax.model.architecture import Architecture
from cemjax.model.components import Components, ResolvedPrior
from cemjax.model.curvature import MOST_DENSE, cheapest
from cemjax.model.model import Model
from cemjax.model.whitening import Scaling, Whitening
from cemjax.tables.columns import InputColumns

T = TypeVar("T")

WIDTHS = 0, 2, 4, 8, 16, MOST_DENSE - 1
SIZES = 1, 4, 8, 16

MOST_ROWS, MOST_WORK = 2048, 5e7
"""Up to here, all the passes of a padded fit take a small part of the time that compiling does."""


class Padding(NamedTuple):
    """Between a model's `own` sizes and the `padded` ones. It works on the host.

    Attributes:
        inputs, terms: the places of the model's own whitened inputs, and of its gates' terms.
    """

    own: Architecture
    padded: Architecture
    inputs: Any = None
    terms: Any = None

    @classmethod
    def of(cls, own: Architecture, n_rows: int, components: bool = True) -> "Padding":
        """Of the inputs, and perhaps the `components`, if `n_rows` make it cheap."""
        padding = _rounded_up(own, components)  # type: ignore[arg-type]
        is_cheap = n_rows <= MOST_ROWS and n_rows * padding.padded.work_per_row <= MOST_WORK
        return padding if is_cheap else cls(own, own)

    def widen(self, tree: T) -> T:
        """With each `Model`, `Components`, `ResolvedPrior` and `Whitening` in it padded."""
        ways: dict[type, Any] = {
            Model: self._model,
            Components: self._components,
            ResolvedPrior: self._prior,
            Whitening: self._whitening,
        }
        return self._map(ways, tree)

    def narrow(self, tree: T) -> T:
        """With the padding of each `Components` in it removed."""
        return self._map({Components: self._own_components}, tree)

    def _map(self, ways: dict[type, Any], tree: T) -> T:
        if self.own == self.padded:
            return tree

        def visit(node: Any) -> Any:
            return ways[type(node)](node) if type(node) in ways else node

        return jax.tree.map(visit, tree, is_leaf=lambda node: type(node) in ways)

    def _among_inputs(self, values: Any, fill: float = 0, first: int = 0) -> Any:
        """Along the last axis, after the `first` entries."""
        places = np.append(np.arange(first), first + self.inputs)
        return _spread(values, places, first + self.padded.n_inputs, fill)

    def _components(self, components: Components) -> Components:
        padded = self.padded
        experts, gates = components.resized(padded.n_components)
        slopes = self._among_inputs(experts.coefficients, first=1)
        logits = _spread(gates.coefficients, self.terms, padded.n_gate_terms)
        return Components(
            dataclasses.replace(experts, coefficients=slopes),
            padded.gates(logits, padded.n_inputs, padded.n_gate_indicators),
        )

    def _own_components(self, components: Components) -> Components:
        own = self.own
        experts, gates = components.resized(own.n_components)
        slopes = experts.coefficients[..., np.append(0, 1 + self.inputs)]
        return Components(
            dataclasses.replace(experts, coefficients=slopes),
            own.gates(gates.coefficients[..., self.terms], own.n_inputs, own.n_gate_indicators),
        )

    def _prior(self, prior: ResolvedPrior) -> ResolvedPrior:
        active = xp.pad(prior.active, (0, self.padded.n_components - len(prior.active)))
        spread_weights = self._among_inputs(prior.experts.spread_weights, fill=1)
        weights = _spread(prior.gates.weights, self.terms, self.padded.n_gate_terms, fill=1)
        return ResolvedPrior(
            prior.experts._replace(active=active, spread_weights=spread_weights),
            prior.gates._replace(active=active, weights=weights),
        )

    def _whitening(self, whitening: Whitening) -> Whitening:
        """From the model's own inputs to the padded ones."""
        maps = whitening.decorrelation, whitening.gate_map
        decorrelation, gate_map = jax.tree.map(lambda each: self._among_inputs(each.T).T, maps)
        return whitening._replace(decorrelation=decorrelation, gate_map=gate_map)

    def _model(self, model: Model) -> Model:
        """For queries, whose rows have zeros after the model's own inputs."""
        model, more = readable(model), (0, self.padded.n_inputs - model.n_inputs)
        units = self._whitening(model.whitening)
        x = Scaling(*(xp.pad(field, more, value=fill) for field, fill in zip(units.x, (0, 0, 1))))
        maps = units.decorrelation, units.gate_map
        decorrelation, gate_map = jax.tree.map(lambda each: xp.pad(each, more), maps)
        whitening = units._replace(x=x, decorrelation=decorrelation, gate_map=gate_map)
        closed = self._among_inputs(model.closed)
        aliases = _spread(model.aliases.T, self.terms, self.padded.n_gate_terms).T
        components = self._components(model.components)
        return Model(*components, whitening, closed, aliases, self.padded.columns, model.flat)


def _spread(values: Any, places: np.ndarray, size: int, fill: float = 0) -> Any:
    spread = np.full((*values.shape[:-1], size), fill, values.dtype)
    spread[..., places] = values
    return spread


@functools.lru_cache(256)
def _rounded_up(own: Architecture, components: bool) -> Padding:
    """Numbers and indicators are rounded up apart, since gates treat them differently."""

    def at_least(size: int, sizes: tuple[int, ...]) -> int:
        return next((each for each in sizes if each >= size), size)

    counts = own.n_inputs - len(own.columns.indicators), len(own.columns.indicators)
    first, second = (at_least(count, WIDTHS) for count in counts)
    padded = own._replace(
        n_components=at_least(own.n_components, SIZES if components else ()),
        n_inputs=first + second,
        columns=InputColumns(indicators=tuple(range(first, first + second))),
    )

    def curvatures(of: Architecture) -> Any:
        n_features = 1 + of.n_inputs if of.gates.kind == "full" else of.n_gate_terms
        return cheapest(1 + of.n_inputs), cheapest(n_features)

    # Another kind of curvature would take other steps.
    if own.columns[:2] != (None, None) or curvatures(own) != curvatures(padded):
        return Padding(own, own)
    inputs = np.append(np.arange(counts[0]), first + np.arange(counts[1]))
    is_own = np.isin(padded.gate_terms, np.append(0, 1 + inputs)).all(0)
    return Padding(own, padded, inputs, np.flatnonzero(is_own))
