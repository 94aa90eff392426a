"""Turning recipes into fitted members, with as few compiled programs as will serve."""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np

from cemjax import lanes
from cemjax.components import ABSENT, GateKind
from cemjax.ensemble.average import Member
from cemjax.ensemble.members import Order, Report, SharedRows, fit_members
from cemjax.ensemble.recipes import Recipe, Strengths
from cemjax.loop import Plan
from cemjax.methods.accelerated import Accelerated
from cemjax.priors import Penalty
from cemjax.progress import Tick
from cemjax.sizes import work_per_row
from cemjax.trees import cast, take
from cemjax.workers import in_parallel

N_FOLDS = 5
N_PASSES = 80
WORTH_A_PROGRAM = {1: 0, 2: 1e7, 8: 5e7}
"""The operations in a pass from which members this many times smaller repay their own program."""


class Round(NamedTuple):
    """R recipes, each fitted with each of F folds left out. Reports have axes (R, F)."""

    recipes: Recipe
    reports: Report


@dataclasses.dataclass(frozen=True)
class Workshop:
    """Turns recipes into fitted members, for one data set.

    Attributes:
        bases: (2, Dx, 1 + 2 Dx), the maps to whitened plain and to whitened warped inputs.
        penalty: the default for one component, whose floor and noise scale all members share.
        n_scored: how many leading rows hold all the folds.
    """

    rows: SharedRows
    bases: np.ndarray
    penalty: Penalty
    largest: int
    gate: GateKind
    n_scored: int
    rng: np.random.Generator
    tick: Tick

    def fit(self, recipes: Recipe, folds: np.ndarray, information: np.ndarray) -> Round:
        """Fit every recipe without each of the F `folds`, given (F, 2, Dx, Dx) `information`."""
        n_recipes, n_folds = len(recipes.size), len(folds)
        each = take(recipes, np.repeat(np.arange(n_recipes), n_folds))
        which = np.tile(np.arange(n_folds), n_recipes)
        warped = each.warped.astype(int)
        orders = Order(
            key=self.rng.integers(2**32, size=(len(which), 2), dtype=np.uint32),
            fold=folds[which].astype(np.int32),
            penalty=self._penalties(each),
            projection=_stretch(information[which, warped], each.focus) @ self.bases[warped],
        )
        reports = self._run(cast(orders, self.rows.table.values.dtype), each.size)
        return Round(recipes, jax.tree.map(lambda a: a.reshape(-1, n_folds, *a.shape[1:]), reports))

    def _penalties(self, recipes: Recipe) -> Penalty:
        quadratic, linear, slope, spread, variance, count = Strengths(*10**recipes.strengths.T)
        shared = jax.tree.map(lambda a: np.repeat(a[None], len(slope), 0), self.penalty)
        return shared._replace(
            active=np.arange(self.largest) < recipes.size[:, None],
            gate=np.stack([np.minimum(linear, 0.01), linear, quadratic], -1),
            slope=slope,
            slope_spread=spread,
            noise_count=count,
            noise_variance=np.minimum(
                shared.noise_variance * (variance * recipes.size**2)[:, None], 1
            ),
        )

    def _run(self, orders: Order, sizes: np.ndarray) -> Report:
        """Fit the orders, padded to one of at most three sizes so that few programs compile."""
        table = self.rows.table
        n_inputs, n_outputs = self.bases.shape[1], len(table.values) - table.n_inputs
        plan = Plan(self.largest, self.gate, Accelerated(), N_PASSES)
        work = int(self.rows.n_rows) * work_per_row(plan.n_components, n_inputs, n_outputs)
        divisors = [divisor for divisor, least in WORTH_A_PROGRAM.items() if work >= least]
        caps = np.unique(np.maximum(self.largest // np.array(divisors), 2))
        cap_of = caps[np.searchsorted(caps, sizes)]
        width = 1
        if lanes.in_step():
            width = lanes.choose_width(plan, 16, len(table.counts), n_inputs, n_outputs)
        calls = [
            numbers[first : first + width]
            for numbers in (np.flatnonzero(cap_of == cap) for cap in caps[::-1])
            for first in range(0, len(numbers), width)
        ]

        def call(numbers: np.ndarray) -> Report:
            cap, some = int(cap_of[numbers[0]]), take(orders, np.resize(numbers, width))
            some = some._replace(penalty=some.penalty._replace(active=some.penalty.active[:, :cap]))
            sized = plan._replace(n_components=cap)
            report = fit_members(sized, self.n_scored, width, self.rows, some)
            report = jax.tree.map(lambda leaf: np.asarray(leaf)[: len(numbers)], report)
            self.tick(len(numbers))
            return report._replace(member=resized(report.member, self.largest))

        return take(lanes.join(in_parallel(call, calls)), np.argsort(np.concatenate(calls)))


def resized(members: Member, size: int) -> Member:
    """Stacked members with their components cut, or padded with absent ones, to `size`."""
    held = members.components.gates.coefficients.shape[1]
    components = take(members.components, np.s_[:, np.minimum(np.arange(size), held - 1)])
    components.gates.coefficients[:, held:, 0] = ABSENT
    return members._replace(components=components)


def _stretch(information: np.ndarray, power: np.ndarray) -> np.ndarray:
    """Powers of (K, Dx, Dx) matrices with unit mean eigenvalue, keeping the total variance."""
    values, vectors = np.linalg.eigh(information)
    values = (np.maximum(values, 0) + 0.003) ** power[:, None]
    values /= np.sqrt(np.square(values).mean(-1, keepdims=True))
    return (vectors * values[:, None]) @ vectors.mT
