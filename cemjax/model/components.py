"""Gates and experts together: Eq. 7.15 on a block of rows, and the sums that a step needs."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Self

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cemjax._backend import xp
from cemjax._backend.linalg import matmul
from cemjax.model.curvature import Dense
from cemjax.model.experts import ExpertPrior, Experts, ExpertSums
from cemjax.model.gates import ABSENT, FullGates, GatePrior, Gates
from cemjax.model.noise import Noise, Observed
from cemjax.model.whitening import Inputs

Part = Literal["gates", "experts"]

CLOSED = 1e3
"""What a closed gate loses of its logit."""

RETIRED = 40.0
"""How far the logit of an emptied component lies below that of the one that it copies."""


class ResolvedPrior(NamedTuple):
    """A `Prior` made definite for one data set and one model."""

    experts: ExpertPrior
    gates: GatePrior

    @property
    def active(self) -> Array:
        """(M,) false for components that are only padding."""
        return self.gates.active


class Terms(NamedTuple):
    """Eq. 7.15 on a block of B whitened rows. `g` and `h` include the rows' weights."""

    x: Inputs
    y: Array  # (Dy, B)
    weights: Array  # (B,)
    observed: Observed | None
    features: Array  # (K, B), of the gates
    logits: Array  # (M, B): log(alpha Nhat(x)), less any term that all share
    noise: Noise
    log_normalizer: Array  # (B,): -log r, less that term
    log_likelihood: Array  # (B,): log p(y | x)
    g: Array  # (M, B): p(m | x)
    h: Array  # (M, B): p(m | x, y)

    @property
    def far_counts(self) -> Array:
        """(M, Dx): of the rows that lie far out in each input, how many each component explains."""
        return matmul(self.h, self.x.far.T)


class Statistics(NamedTuple):
    """Weighted sums over rows. Blocks, threads, devices, hosts and streams combine by adding."""

    weight: Array  # (1 or 3,): of the training rows, then twice of any held out
    log_likelihood: Array  # (1 or 3,): likewise, the last with each row's loss bounded
    experts: ExpertSums
    gates: Array
    expert_moments: Any = None  # these two give the curvatures, on passes that ask for them
    gate_moments: Any = None
    extra: Any = None  # what a method asked for


class Components(NamedTuple):
    """All M experts and gates: the parameters that a fit moves."""

    experts: Experts
    gates: Gates

    def mixture_at(self, x: Inputs, closed: Array) -> tuple[Array, Array]:
        """(M, B) log weights and (Dy, M, B) means. `closed` is as `close_gates` gives it."""
        logits = self.gates.logits(x.for_gates)
        logits = lax.cond(
            closed.any(), lambda: logits - CLOSED * matmul(closed, x.far), lambda: logits
        )
        return jax.nn.log_softmax(logits, axis=0), self.experts.means(x.experts)

    def evaluate(self, rows: Any, beta: Any = 1.0) -> Terms:
        """Eq. 7.15 on whitened `Rows`, with h tempered to the inverse temperature `beta`."""
        x, y, weights, observed = rows.x, rows.y, rows.counts, rows.observed
        features = self.gates.features(x.for_gates)
        noise = self.experts.explain(x.experts, y, observed)
        logits = matmul(self.gates.coefficients, features)
        chex.assert_shape([logits, noise.log_density], (len(self.gates.coefficients), len(weights)))

        # Far out the largest logit is huge, and would absorb the experts' terms.
        top_logit = lax.stop_gradient(logits.max(0))
        log_g = logits - top_logit[None]
        log_h = log_g + noise.log_density
        top_h = lax.stop_gradient(log_h.max(0))
        g, h = jnp.exp(log_g), jnp.exp(beta * (log_h - top_h[None]))
        g_sum, h_sum = g.sum(0), h.sum(0)
        log_likelihood = top_h + jnp.log(h_sum) / beta - jnp.log(g_sum)
        if observed:
            log_likelihood += observed.log_jacobian[0]
        return Terms(
            x,
            y,
            weights,
            observed,
            features,
            logits,
            noise,
            log_normalizer=top_logit + jnp.log(g_sum),
            log_likelihood=log_likelihood,
            g=g * (weights / g_sum)[None],
            h=h * (weights / h_sum)[None],
        )

    def sums(self, terms: Terms) -> tuple[ExpertSums, Array]:
        gates = self.gates.sums(terms.features, terms.g, terms.h)
        chex.assert_shape(gates, self.gates.coefficients.shape[::-1])
        return self.experts.sums(terms.x.experts, terms.y, terms.noise, terms.h), gates

    def moments(self, terms: Terms, gate_sums: Array, exact: bool) -> tuple[Array, Array]:
        """The experts', under h, and the gates', under g."""
        is_whole = isinstance(self.gates, FullGates) and self.experts.curvature_kind(exact) is Dense
        is_plain = self.experts.tails is None and not self.gates.n_indicators
        if is_whole and is_plain and terms.x.gates is None:  # they differ by the gates' own sums
            under_h = self.gates.moments(terms.features, terms.h)
            return under_h, under_h - gate_sums
        experts = self.experts.moments(terms.x.experts, terms.noise, terms.h, exact)
        return experts, self.gates.moments(terms.features, terms.g)

    def score(self, statistics: Statistics, prior: ResolvedPrior) -> tuple[Array, Self]:
        """The log prior, up to a constant, and the gradient of it plus the log-likelihood."""

        def touching(components: Components) -> tuple[Array, Array]:
            experts, gates = components
            log_prior = experts.log_prior(prior.experts) + gates.log_prior(prior.gates)
            tangent = experts.tangent(statistics.experts) + gates.tangent(statistics.gates)
            chex.assert_rank([log_prior, tangent], 0)
            return tangent + log_prior, log_prior

        gradient, log_prior = jax.grad(touching, has_aux=True)(self)
        return log_prior, gradient

    def curvatures(self, statistics: Statistics, prior: ResolvedPrior) -> tuple[Any, Any]:
        """The experts' and the gates', from a pass that took moments which need not be exact."""
        sums, moments = statistics.experts, statistics.expert_moments
        experts = self.experts.curvature(moments, prior.experts, exact=False, sums=sums)
        return experts, self.gates.curvature(statistics.gates, statistics.gate_moments, prior.gates)

    def stepper(
        self, gradient: Self, curvatures: Any, statistics: Statistics, prior: ResolvedPrior
    ) -> Callable[[Self], Self]:
        """The CEM step as a linear map, which takes `gradient` to a change in both parts."""
        step = self.experts.stepper(
            gradient.experts, curvatures[0], statistics.experts, prior.experts
        )
        return lambda slope: type(self)(
            step(slope.experts), self.gates.step(slope.gates, curvatures[1])
        )

    def with_part(self, part: Part | None, source: Any) -> Self:
        """With the gates or the experts of `source`."""
        return self if part is None else self._replace(**{part: getattr(source, part)})

    def masked(self, frozen: Part | None = None, pinned: Array | None = None) -> Self:
        """A gradient or a step, with zeros in the `frozen` part and the `pinned` log deviations."""
        experts = self.experts
        if pinned is not None:
            experts = experts.with_log_diagonal(jnp.where(pinned, 0, experts.log_diagonal))
        zeros = frozen and jax.tree.map(jnp.zeros_like, self)
        return self._replace(experts=experts).with_part(frozen, zeros)

    def resized(self, size: int) -> Self:
        """Cut to `size` components, or padded with absent ones; on the host, and even stacked."""
        *stack, held, _ = self.gates.coefficients.shape
        axis, chosen = len(stack), np.minimum(np.arange(size), held - 1)
        # A leaf of another length is one that all components share.
        resized = jax.tree.map(
            lambda leaf: np.take(leaf, chosen, axis) if leaf.shape[axis] == held else leaf, self
        )
        resized.gates.coefficients[..., held:, 0] = ABSENT
        return resized

    def floored(self, prior: ResolvedPrior) -> Self:
        return self._replace(experts=self.experts.floored(prior.experts))

    def retired(self, emptied: Any, counts: Any) -> Self:
        """With each (M,) `emptied` component a negligible copy of the one with the most rows.

        No row holds its expert or its gate in place, so it could take over in a gap between rows.
        """
        source = xp.where(emptied, counts.argmax(), np.arange(len(counts)))
        experts, gates = jax.tree.map(
            lambda leaf: xp.take(leaf, source, 0) if len(leaf) == len(source) else leaf, self
        )
        is_constant = np.arange(gates.coefficients.shape[-1]) == 0
        lowered = xp.where(
            emptied[:, None] & is_constant[None], gates.coefficients - RETIRED, gates.coefficients
        )
        return type(self)(experts, gates.replace(lowered))


def close_gates(far_counts: Array) -> Array:
    """(M, Dx) ones where rows lay far out in an input, and a component explained none of them.

    A gate that is open by a thousandth costs the likelihood nothing there, but would add a
    thousandth of a line, extrapolated over thousands of deviations, to the mean.
    """
    total = far_counts.sum(0, keepdims=True)
    return (far_counts < 0.01 * jnp.minimum(total, 1)).astype(far_counts.dtype)
