"""Turning recipes into fitted members, with as few compiled programs as will serve."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence

import jax
import numpy as np

from cemjax._backend import hardware
from cemjax._backend.keys import Key
from cemjax._backend.progress import Tick
from cemjax._backend.trees import cast, stack, take
from cemjax.ensemble.members import MemberFit, MemberSpec, SharedRows, fit_members
from cemjax.ensemble.recipes import CHOSEN, USUAL_SIZE, Recipe
from cemjax.ensemble.views import Reads, View, through
from cemjax.fitting import loop
from cemjax.fitting.batching import Group, choose_width, run_groups
from cemjax.fitting.options import StaticOptions
from cemjax.methods.accelerated import Accelerated
from cemjax.model.architecture import Architecture
from cemjax.model.components import ResolvedPrior
from cemjax.preparation.starts import Starter

N_FOLDS = 5

N_PASSES, N_PASSES_ALONE = 80, 200
"""Members that must follow the mean themselves, with no trend, go on gaining for longer."""

MANY_ROWS = 20_000
"""From so many rows members cost more and differ less, so they are fewer, and none goes on."""

ROWS_PER_COMPONENT = 1024
"""More rows than this for each component would not change which recipes are best."""


@dataclasses.dataclass(frozen=True)
class MemberFitter:
    """Turns recipes into fitted members, for one data set.

    Attributes:
        views: in the order of `Reads`.
        architecture: that of the largest member.
        n_rows: how many of the shared rows are not padding.
        n_scored: how many leading rows hold all the folds.
    """

    shared: SharedRows
    views: Sequence[View]
    architecture: Architecture
    n_rows: int
    n_scored: int
    n_passes: int
    rng: np.random.Generator
    tick: Tick

    @property
    def largest(self) -> int:
        return self.architecture.n_components

    @functools.cached_property
    def max_log_diagonal(self) -> np.ndarray:
        """The floor on the variances, which ties in y itself reveal."""
        prior = self.views[Reads.PLAIN].resolve(CHOSEN, self.architecture, 1)
        return prior.experts.max_log_diagonal

    def prior(self, recipe: Recipe, size: int) -> ResolvedPrior:
        """Padded to `size` components."""
        architecture = self.architecture._replace(n_components=size)
        experts, gates = self.views[recipe.reads].resolve(recipe.prior, architecture, recipe.size)
        return ResolvedPrior(experts._replace(max_log_diagonal=self.max_log_diagonal), gates)

    def fit(self, recipes: Sequence[Recipe], folds: np.ndarray | None = None) -> MemberFit:
        """Each of R recipes without each of F `folds`, on axes (R, F); by default on all rows.

        Members are padded to one of at most two sizes, so that few programs compile.
        """
        n_rows = self.n_rows
        if folds is not None:
            n_rows = min(n_rows, max(self.n_scored, ROWS_PER_COMPONENT * self.largest))
        jobs = list(itertools.product(recipes, [-1] if folds is None else folds.tolist()))
        keys = self.rng.integers(2**32, size=(len(jobs), 2), dtype=np.uint32)
        sizes, usual = np.array([recipe.size for recipe, _ in jobs]), min(USUAL_SIZE, self.largest)
        size_of, dtype = np.where(sizes > usual, self.largest, usual), self.shared.rows.y.dtype
        starter_of, prior_of = functools.cache(self._starter), functools.cache(self.prior)
        capacity = len(self.shared.fold_of)

        @functools.cache
        def rows_without(fold: int) -> tuple[np.ndarray, np.int32]:
            used = np.flatnonzero(self.shared.fold_of[:n_rows] != fold).astype(np.int32)
            return np.pad(used, (0, capacity - len(used))), np.int32(len(used))

        def group_of(size: int) -> Group:
            architecture = self.architecture._replace(n_components=size)
            profile = hardware.current()
            if not profile.is_accelerator:  # a few blocks at least, so that padding can be skipped
                quarter = capacity // 4 * architecture.floats_per_row
                profile = profile._replace(block_floats=min(profile.block_floats, quarter))
            static = StaticOptions(architecture, Accelerated(), self.n_passes, profile)
            width = min(16, choose_width(static, 16, capacity)) if profile.is_accelerator else 1

            @np.errstate(all="ignore")
            def spec_of(number: int) -> MemberSpec:
                recipe, fold = jobs[number]
                prior, starter = prior_of(recipe, size), starter_of(recipe.reads, fold)
                starter = starter._replace(architecture=architecture, active=prior.active)
                # Each output counts as much as all of x, or clusters would straddle its modes.
                emphasis = architecture.n_outputs / self.views[recipe.reads].unit
                start = starter.clustered(Key(keys[number]), np.int32(0), emphasis)
                state = loop.start(static, cast(start, dtype), prior, 1)
                return MemberSpec(
                    state, prior, np.int32(recipe.reads), np.int32(fold), *rows_without(fold)
                )

            def run(numbers: np.ndarray, _: int) -> MemberFit:
                specs = cast(stack(map(spec_of, numbers)), dtype)
                return resized(fit_members(static, self.n_scored, self.shared, specs), self.largest)

            return Group(np.flatnonzero(size_of == size), width, run)

        fits = run_groups(map(group_of, np.unique(size_of)[::-1].tolist()), self.tick)
        return jax.tree.map(lambda a: a.reshape(len(recipes), -1, *a.shape[1:]), fits)

    def _starter(self, reads: Reads, fold: int) -> Starter:
        """On the host, which spares a third of the compiling."""
        view, leading = self.views[reads], np.s_[: min(self.n_rows, self.n_scored)]
        rows = self.shared.rows.map(lambda leaf: np.asarray(leaf)[:, leading])
        rows = through(view.projection, rows, self.shared.gate_limit)
        rows = rows.only(self.shared.fold_of[leading] != fold)
        return Starter.of(self.architecture, rows.training(), view.variances, np.ones(1, bool))


def resized(fits: MemberFit, size: int) -> MemberFit:
    """Stacked fits with their components cut, or padded with absent ones, to `size`."""
    held, member = fits.counts.shape[1], fits.member
    closed, counts = take((member.closed, fits.counts), np.s_[:, np.minimum(range(size), held - 1)])
    counts[:, held:] = 0
    member = member._replace(components=member.components.resized(size), closed=closed)
    return fits._replace(member=member, counts=counts)
