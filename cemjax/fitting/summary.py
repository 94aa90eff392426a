"""A fit as text: shares, experts in the user's units, and gates as log-odds."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from cemjax._backend.linalg import bordered, sandwich
from cemjax._backend.trees import cast
from cemjax.fitting.status import Status
from cemjax.fitting.uncertainty import Uncertainty
from cemjax.model.model import Model
from cemjax.model.noise import LADDER
from cemjax.model.parameters import Parameters
from cemjax.tables.columns import labels


class Summary(str):
    """Text that shows as itself in a shell or notebook."""

    def __repr__(self) -> str:
        return str(self)


def _table(
    header: Sequence[str], titles: Sequence[str], values: np.ndarray, errors: Any = None
) -> str:
    text = np.vectorize(lambda value: f"{value + 0.0:.5g}", [object])(values)
    if errors is not None:
        text += np.vectorize(" ({:.3g})".format, [object])(errors)
    cells = [["", *header], *([title, *row] for title, row in zip(titles, text))]
    first, *widths = (max(map(len, column)) for column in zip(*cells))
    return "\n".join(
        "  " + row[0].ljust(first) + "".join(c.rjust(w + 3) for c, w in zip(row[1:], widths))
        for row in cells
    )


def _polynomials(
    model: Model, coefficients: np.ndarray, inputs: list[str]
) -> tuple[list[str], np.ndarray]:
    """(R, K) differences of gates as polynomials in x: the terms' names, and (terms, R) values."""
    read = np.append(-1, model.columns.among(model.n_inputs)[1]) + 1
    origin, offset, scale = (field[read - 1] for field in model.whitening.x)
    lift = bordered(model.whitening.for_gates[:, read[1:] - 1] / scale[1:], 1)
    lift[1:, 0] = -lift[1:, 1:] @ (origin + offset)[1:]
    own, shared = (
        model.gates.replace(each).quadratic for each in (coefficients, 0 * coefficients[:1])
    )
    gates = model.gates.from_quadratic(sandwich(lift.T, own - shared), model.gates.n_indicators)
    inputs = [inputs[column - 1] for column in read[1:]]

    def name(i: int, j: int) -> str:
        if i == 0:
            return inputs[j - 1] if j else "intercept"
        return f"{inputs[i - 1]}^2" if i == j else f"{inputs[i - 1]} * {inputs[j - 1]}"

    # A product that only repeats other terms is folded into them.
    i, j = gates.own_terms
    values, aliases = gates.coefficients.T.copy(), model.aliases
    for k in np.flatnonzero(aliases[:, 0]):
        a, b = (
            origin[c] + offset[c] + scale[c] * root for c, root in zip((i[k], j[k]), aliases[k, 1:])
        )
        np.add.at(values, [0, i[k], j[k]], np.outer([-a * b, b, a], values[k]))
    is_used = np.append(True, np.any(model.whitening.for_gates, 0)[read[1:] - 1])
    exists = (aliases[:, 0] == 0) & is_used[i] & is_used[j]
    return list(map(name, i[exists], j[exists])), values[exists]


def _latent_labels(model: Model) -> list[str]:
    """What the experts describe, for each output."""
    names = labels("y", model.n_outputs, model.names.y)
    if model.link is None:
        return names
    at = model.link.beside(np.zeros(model.n_outputs))

    def label(k: int, name: str) -> str:
        above = f"{name} - {at.low[k]:g}".replace("- -", "+ ") if at.low[k] else name
        below = f"{at.high[k]:g} - {name}"
        if at.lower.curved[k] and at.upper.curved[k]:
            return f"log({above}) - log({below})"
        if at.is_curved[k]:
            return f"log({above})" if at.lower.curved[k] else f"-log({below})"
        is_coarse = at.lower.heaped[k] or at.upper.heaped[k] or at.step[k]
        return f"{name}, before it is clipped or rounded" if is_coarse else name

    return [label(k, name) for k, name in enumerate(names)]


def _expert_rows(theta: Parameters, k: int, read: np.ndarray, deviations: np.ndarray) -> np.ndarray:
    return np.column_stack([theta.nu[:, k], theta.Gamma[:, k, read], deviations]).T


def _odds_table(model: Model, base: int, header: list[str], uncertainty: Uncertainty | None) -> str:
    def against_base(coefficients: np.ndarray) -> np.ndarray:
        return np.delete(coefficients - coefficients[..., [base], :], base, -2)

    inputs, model = model.input_names, cast(jax.device_get(model), np.float64)
    terms, odds = _polynomials(model, against_base(model.gates.coefficients), inputs)
    errors = None
    if uncertainty:
        changes = against_base(uncertainty.changes.gates.coefficients)
        _, linear = _polynomials(uncertainty.model, np.eye(changes.shape[-1]), inputs)
        errors = np.linalg.norm(changes @ linear.T, axis=0).T
    return _table(header[:base] + header[base + 1 :], terms, odds, errors)


def summarize_fit(result: Any, uncertainty: Uncertainty | None) -> Summary:
    """The report of one `FitResult`."""
    model, theta = result.model, result.model.parameters()
    inputs = model.input_names
    header = [f"component {m}" for m in range(model.n_components)]
    shares = np.asarray(result.shares)
    estimate = "the MAP estimate" if result.is_map else "maximum likelihood"
    kinds = f"{model.covariance} covariances, " * (model.covariance != "full")
    kinds += "heavy tails, " * (model.tails == "heavy")
    kinds += f"frozen {result._frozen}, " * bool(result._frozen)
    parts = [
        f"{model.n_components} component{'s' * (model.n_components > 1)}, "
        f"{model.gate} gates, {kinds}"
        f"{model.count_parameters(result._frozen)} free parameters, "
        f"{float(result.n_rows):.8g} rows\n"
        f"{Status(int(result.status)).name} after {int(result.n_iter)} iterations\n"
        f"log-likelihood {float(result.log_likelihood):.5g} per row\n"
        f"BIC {float(result.bic):.6g}, AIC {float(result.aic):.6g}, evaluated at {estimate}",
        "Shares\n" + _table(header, ["share"], shares[None]),
    ]
    if errors := uncertainty and uncertainty.of_parameters():
        parts[0] += "\nStandard errors are in brackets"
    read = np.flatnonzero(np.any(model.whitening.decorrelation, 0))
    for k, output in enumerate(_latent_labels(model)):
        rows = _expert_rows(theta, k, read, deviations := np.sqrt(theta.Omega[:, k, k]))
        own = errors and _expert_rows(errors, k, read, errors.Omega[:, k, k] / (2 * deviations))
        terms = ["intercept", *(inputs[column] for column in read), "noise sd"]
        parts.append(f"Experts for {output}\n" + _table(header, terms, rows, own))
    if model.experts.tails is not None:
        scales = [f"{scale:g} times the noise sd" for scale in LADDER]
        parts.append(
            "Tails, as shares of the noise\n" + _table(header, scales, model.tail_weights.T)
        )
    if model.n_components > 1:
        base = int(shares.argmax())
        odds = _odds_table(model, base, header, uncertainty)
        parts.append(f"Gates, as log-odds against {header[base]}\n{odds}")
    return Summary("\n\n".join(parts))
