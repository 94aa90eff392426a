"""Turning recipes into fitted members, with as few compiled programs as will serve."""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np

from cemjax._backend import hardware
from cemjax._backend.keys import Key
from cemjax._backend.progress import Tick
from cemjax._backend.trees import cast, take
from cemjax.ensemble.members import MemberFit, MemberSpec, SharedRows, fit_members
from cemjax.ensemble.model import Member
from cemjax.ensemble.recipes import Recipe
from cemjax.fitting.batching import Group, choose_width, run_groups
from cemjax.fitting.options import StaticOptions
from cemjax.methods.accelerated import Accelerated
from cemjax.model.architecture import Architecture
from cemjax.model.components import ResolvedPrior
from cemjax.model.gates import ABSENT
from cemjax.preparation.priors import Prior

N_FOLDS = 5
N_PASSES = 80
WORTH_A_PROGRAM = {1: 0, 2: 1e7, 8: 5e7}
"""The operations in a pass from which members this many times smaller repay their own program."""


class Round(NamedTuple):
    """R recipes, each fitted with each of F folds left out. Fits have axes (R, F)."""

    recipes: Recipe
    fits: MemberFit


@dataclasses.dataclass(frozen=True)
class MemberFitter:
    """Turns recipes into fitted members, for one data set.

    Attributes:
        bases: (2, Dx, 1 + 2 Dx), the maps to whitened plain and to whitened warped inputs.
        architecture: that of the largest member.
        prior: the default for one component, whose floor and noise scale all members share.
        n_scored: how many leading rows hold all the folds.
    """

    shared: SharedRows
    bases: np.ndarray
    architecture: Architecture
    prior: ResolvedPrior
    n_scored: int
    rng: np.random.Generator
    tick: Tick

    @property
    def largest(self) -> int:
        return self.architecture.n_components

    def fit(self, recipes: Recipe, folds: np.ndarray, information: np.ndarray | None) -> Round:
        """Fit each recipe without each of F `folds`, given any (F, 2, Dx, Dx) `information`."""
        n_recipes, n_folds = len(recipes.size), len(folds)
        each = take(recipes, np.repeat(np.arange(n_recipes), n_folds))
        which = np.tile(np.arange(n_folds), n_recipes)
        warped = each.warped.astype(int)
        projection = self.bases[warped]
        if information is not None:
            projection = _stretch(information[which, warped], each.focus) @ projection
        specs = MemberSpec(
            key=Key(self.rng.integers(2**32, size=(len(which), 2), dtype=np.uint32)),
            fold=folds[which].astype(np.int32),
            prior=self._priors(each),
            projection=projection,
        )
        fits = self._run(cast(specs, self.shared.rows.y.dtype), each.size)
        return Round(recipes, jax.tree.map(lambda a: a.reshape(-1, n_folds, *a.shape[1:]), fits))

    def _priors(self, recipes: Recipe) -> ResolvedPrior:
        asked: Any = Prior(*10**recipes.strengths.T)
        experts, gates = take(take(self.prior, None), np.zeros(len(recipes.size), int))
        active = np.arange(self.largest) < recipes.size[:, None]
        variance = experts.noise_variance * (asked.noise_variance * recipes.size**2)[:, None]
        # Heavy tails spare the large effect of a rare input, unless all slopes are to be zero.
        ignores_x = asked.slope > 1e3
        mean_slope = np.where(ignores_x, 0, asked.slope * recipes.size)[:, None]
        experts = experts._replace(
            active=active,
            mean_slope=np.broadcast_to(mean_slope, variance.shape),
            slope=np.where(ignores_x, asked.slope, 0),
            slope_spread=asked.slope_spread + asked.slope,
            noise_count=asked.noise_count,
            noise_variance=np.minimum(variance, 1),
        )
        strengths = gates.strengths[:, 0], asked.gate_linear, asked.gate_quadratic
        return ResolvedPrior(
            experts, gates._replace(active=active, strengths=np.stack(strengths, 1))
        )

    def _run(self, specs: MemberSpec, sizes: np.ndarray) -> MemberFit:
        """Fit the members, padded to one of at most three sizes so that few programs compile."""
        work = int(self.shared.n_rows) * self.architecture.work_per_row
        divisors = [divisor for divisor, least in WORTH_A_PROGRAM.items() if work >= least]
        caps = np.unique(np.maximum(self.largest // np.array(divisors), 2))
        cap_of = caps[np.searchsorted(caps, sizes)]

        def group_of(cap: int) -> Group:
            architecture = self.architecture._replace(n_components=cap)
            static = StaticOptions(architecture, Accelerated(), N_PASSES, hardware.current())
            capacity, vectorized = len(self.shared.fold_of), static.hardware.vectorized
            width = choose_width(static, 16, capacity) if vectorized else 1

            def run(numbers: np.ndarray, _: int) -> MemberFit:
                some = take(specs, numbers)
                prior = (part._replace(active=part.active[:, :cap]) for part in some.prior)
                some = some._replace(prior=ResolvedPrior._make(prior))
                fit = jax.device_get(fit_members(static, self.n_scored, width, self.shared, some))
                return fit._replace(member=resized(fit.member, self.largest))

            return Group(np.flatnonzero(cap_of == cap), width, run)

        return run_groups(map(group_of, np.unique(cap_of)[::-1].tolist()), self.tick)


def resized(members: Member, size: int) -> Member:
    """Stacked members with their components cut, or padded with absent ones, to `size`."""
    held = members.components.gates.coefficients.shape[1]
    kept = np.s_[:, np.minimum(np.arange(size), held - 1)]
    components = take(members.components, kept)
    components.gates.coefficients[:, held:, 0] = ABSENT
    return members._replace(components=components, closed=members.closed[kept])


def _stretch(information: np.ndarray, power: np.ndarray) -> np.ndarray:
    """Powers of (K, Dx, Dx) matrices with unit mean eigenvalue, keeping the total variance."""
    values, vectors = np.linalg.eigh(information)
    values = (np.maximum(values, 0) + 0.003) ** power[:, None]
    values /= np.sqrt(np.square(values).mean(-1, keepdims=True))
    return (vectors * values[:, None]) @ vectors.mT
