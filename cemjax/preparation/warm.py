"""Starting from a model that the user gives."""

import dataclasses

import numpy as np

from cemjax._backend import xp
from cemjax._backend.linalg import (
    add_diagonal,
    diagonal,
    gram,
    invert_definite,
    jitter,
    matmul,
    sandwich,
)
from cemjax._backend.xp import Array
from cemjax.data.rows import Rows
from cemjax.model.architecture import Architecture
from cemjax.model.components import Components
from cemjax.model.model import Model
from cemjax.model.whitening import Whitening
from cemjax.preparation.regression import regress


def from_model(
    architecture: Architecture, model: Model, centred: Rows, sample: Rows, whitening: Whitening
) -> Components:
    """`model` in the units of a new `whitening`, given a whitened `sample` and the same `centred`.

    The old inputs are an affine function of the new ones, which regression recovers even where a
    decorrelation has no inverse.
    """
    old, new = model.whitening._replace(gate_limit=None), whitening
    old_x = old.inputs(centred.x + (new.x.origin - old.x.origin)[:, None])
    old_x = sample.replace(x=old_x).masked().x

    def lift(old_x: Array, new_x: Array, old_map: Array, new_map: Array) -> Array:
        """The map from the new xt to the old. The maps tell it where the sample does not vary."""
        products = gram(new_map.T)
        ridge = jitter(new_x.dtype) * (diagonal(products) + 1e-3)
        inverse = matmul(new_map.T, invert_definite(add_diagonal(products, ridge)))
        guess = matmul(old_map * (new.x.scale / old.x.scale)[None], inverse)
        affine = regress(sample, new_x, old_x - matmul(guess, new_x))
        affine += xp.pad(guess, (1, 0))
        return xp.concatenate([np.eye(1, 1 + len(new_x), dtype=new_x.dtype), affine])[None]

    for_experts = lift(old_x.experts, sample.x.experts, old.decorrelation, new.decorrelation)
    ratio = old.y.scale / new.y.scale
    shift = ((old.y.origin - new.y.origin) + (old.y.offset - new.y.offset)) / new.y.scale
    coefficients = matmul(model.experts.coefficients, for_experts) * ratio[None, :, None]
    coefficients += shift[None, :, None] * for_experts[:, :1]
    experts = architecture.new_experts(coefficients, model.experts.factor / ratio[None, None])
    if architecture.heavy_tails and model.experts.tails is not None:
        experts = dataclasses.replace(experts, tails=model.experts.tails)
    for_gates = for_experts
    if old.gate_map is not None or new.gate_map is not None:
        for_gates = lift(old_x.for_gates, sample.x.for_gates, old.for_gates, new.for_gates)
    quadratic = sandwich(for_gates.mT, model.gates.quadratic)
    return Components(
        experts, architecture.gates.from_quadratic(quadratic, architecture.n_gate_indicators)
    )
