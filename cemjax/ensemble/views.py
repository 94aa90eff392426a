"""The sets of inputs that members choose among, each whitened."""

import enum
from typing import NamedTuple, Self

import numpy as np

from cemjax._backend.linalg import matmul
from cemjax._backend.trees import cast
from cemjax._backend.xp import Array
from cemjax.data.rows import Rows
from cemjax.ensemble.model import split_view
from cemjax.fitting.options import read_prior
from cemjax.fitting.sources import DeviceRows
from cemjax.model.architecture import Architecture
from cemjax.model.components import ResolvedPrior
from cemjax.model.whitening import Inputs
from cemjax.preparation.priors import Prior, resolve_prior
from cemjax.preparation.scaling import choose_preprocessing
from cemjax.preparation.starts import Starter


class Reads(enum.IntEnum):
    """What a member reads: x, warped x, what the trend says, or that and warped x."""

    PLAIN = 0
    WARPED = 1
    TREND = 2
    BOTH = 3


def through(projection: Array, rows: Rows, gate_limit: Array | None = None) -> Rows:
    """Expanded `rows` as a member sees them."""
    base, inputs = split_view(matmul(projection, rows.x), len(rows.y), gate_limit)
    return rows.replace(x=inputs, y=rows.y - base)


class View(NamedTuple):
    """A whitened choice of inputs.

    Attributes:
        projection: from expanded rows, as in an `Ensemble`. Inputs that it lacks are zero.
        unit: the variance of what members are left to explain, as y's is 1.
        sample, variances, starter: what priors are resolved from.
    """

    projection: np.ndarray
    unit: float
    sample: Rows
    variances: Inputs
    starter: Starter

    @classmethod
    def of(cls, reads: Reads, architecture: Architecture, rows: Rows, n_inputs: int) -> Self:
        """For expanded `rows` of standard y."""
        dtype, is_guided = rows.y.dtype, reads >= Reads.TREND
        cuts = np.cumsum([1, n_inputs, n_inputs, len(rows.y)])
        _, plain, warped, base, said = np.split(np.eye(len(rows.x), dtype=dtype), cuts)
        own = plain if reads == Reads.PLAIN else warped * (reads != Reads.TREND)
        chosen = np.concatenate([said * is_guided, own])
        base = base if is_guided else np.zeros((len(rows.y), len(rows.x)), dtype)
        rows = rows.replace(x=chosen @ rows.x, y=rows.y - base @ rows.x)
        summary, origin = DeviceRows(rows).summarize(), np.zeros(len(rows.columns), dtype)
        found, sample = cast(choose_preprocessing(architecture, summary, origin), dtype)
        maps = found.whitening.decorrelation / found.whitening.x.scale
        shift = -maps @ found.whitening.x.offset[:, None]
        projection = np.block([[base], [shift, maps @ chosen[:, 1:]]])
        sample = sample.replace(x=Inputs(maps @ sample.x + shift))
        starter = Starter.of(architecture, sample, found.variances, np.ones(1, bool))
        unit = np.square(found.whitening.y.scale).mean().clip(1e-8, 1) if is_guided else 1.0
        return cls(projection, unit, sample, found.variances, starter)

    def resolve(self, prior: Prior, architecture: Architecture, size: int) -> ResolvedPrior:
        """For `size` components, padded to those of `architecture`."""
        asked, (_, bulk, _, line, _) = read_prior(prior, self.sample.y.dtype), self.starter
        active = np.arange(architecture.n_components) < size
        experts, gates = resolve_prior(
            architecture, asked, bulk, line, self.variances, active, self.sample
        )
        slopes = {
            name: getattr(experts, name) / self.unit for name in ("mean_slope", "slope_spread")
        }
        return ResolvedPrior(experts._replace(**slopes), gates)
