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
from cemjax.preparation.outliers import far_when_whitened
from cemjax.preparation.priors import Prior, resolve_prior
from cemjax.preparation.sample import with_rare_rows
from cemjax.preparation.scaling import Preprocessing, choose_preprocessing
from cemjax.preparation.starts import Starter


class Reads(enum.IntEnum):
    """What a member reads: x, warped x, what the trend says, or that and warped x."""

    PLAIN = 0
    WARPED = 1
    TREND = 2
    BOTH = 3


def through(projection: Array, rows: Rows, gate_limit: Array | None) -> Rows:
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
    def plain(cls, architecture: Architecture, rows: Rows, found: Preprocessing) -> Self:
        """Of expanded `rows`, whose first inputs `found` has whitened.

        To whiten those again would take what decorrelation mixes into a rare level's column for
        the spread of its bulk, and put the level thousands of deviations out.
        """
        variances, n_outputs = found.variances.experts, len(rows.y)
        n_features = architecture.n_inputs - len(variances)
        own = np.eye(len(variances), len(rows.x), 1, rows.y.dtype)
        projection = np.pad(own, ((n_outputs + n_features, 0), (0, 0)))
        summary = DeviceRows(rows.replace(x=projection[n_outputs:] @ rows.x)).summarize()
        sample = with_rare_rows(summary, lambda rows: far_when_whitened(_as_inputs(rows)))
        variances = Inputs(np.pad(variances, (n_features, 0)))
        return cls._of_sample(architecture, projection, 1.0, sample, variances)

    @classmethod
    def of(cls, reads: Reads, architecture: Architecture, rows: Rows, n_inputs: int) -> Self:
        """Any other view, of expanded `rows` of standard y."""
        dtype, is_guided = rows.y.dtype, reads >= Reads.TREND
        cuts = np.cumsum([1 + n_inputs, n_inputs, len(rows.y)])
        _, warped, base, features = np.split(np.eye(len(rows.x), dtype=dtype), cuts)
        chosen = np.concatenate([features * is_guided, warped * (reads != Reads.TREND)])
        base = base if is_guided else np.zeros((len(rows.y), len(rows.x)), dtype)
        rows = rows.replace(x=chosen @ rows.x, y=rows.y - base @ rows.x)
        summary, origin = DeviceRows(rows).summarize(), np.zeros(len(rows.columns), dtype)
        found, sample = cast(choose_preprocessing(architecture, summary, origin), dtype)
        maps = found.whitening.decorrelation / found.whitening.x.scale
        shift = -maps @ found.whitening.x.offset[:, None]
        projection = np.block([[base], [shift, maps @ chosen[:, 1:]]])
        sample = sample.replace(x=maps @ sample.x + shift)
        unit = np.square(found.whitening.y.scale).mean().clip(1e-8, 1) if is_guided else 1.0
        return cls._of_sample(architecture, projection, unit, sample, found.variances)

    @classmethod
    def _of_sample(
        cls,
        architecture: Architecture,
        projection: np.ndarray,
        unit: float,
        sample: Rows,
        variances: Inputs,
    ) -> Self:
        sample = _as_inputs(sample)
        starter = Starter.of(architecture, sample, variances, np.ones(1, bool))
        return cls(projection, unit, sample, variances, starter)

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


def _as_inputs(rows: Rows) -> Rows:
    return rows.replace(x=Inputs(rows.x))
