"""A fit as text: shares, experts in the user's units, and gates as log-odds."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cemjax.fitting.status import Status
from cemjax.model.columns import labels
from cemjax.model.model import Model
from cemjax.model.parameters import GaussianGates, Parameters


class Summary(str):
    """Text that shows as itself in a shell or notebook."""

    def __repr__(self) -> str:
        return str(self)


def _table(header: Sequence[str], titles: Sequence[str], values: np.ndarray) -> str:
    cells = [["", *header]]
    cells += [[title, *(f"{v + 0.0:.5g}" for v in row)] for title, row in zip(titles, values)]
    first, *widths = (max(map(len, column)) for column in zip(*cells))
    return "\n".join(
        "  " + row[0].ljust(first) + "".join(c.rjust(w + 3) for c, w in zip(row[1:], widths))
        for row in cells
    )


def _gate_terms(model: Model, theta: Parameters, inputs: list[str]) -> tuple[list[str], np.ndarray]:
    """log(alpha Nhat) as a polynomial in x: its free terms' names, and (terms, M) coefficients."""
    read = np.array([-1, *model.gate_inputs]) + 1
    gates = model.gates.from_quadratic(GaussianGates(*theta[:3]).quadratic[:, read][..., read])
    inputs = [inputs[column] for column in model.gate_inputs]

    def name(i: int, j: int) -> str:
        if i == 0:
            return inputs[j - 1] if j else "intercept"
        return f"{inputs[i - 1]}^2" if i == j else f"{inputs[i - 1]} * {inputs[j - 1]}"

    return list(map(name, *gates.terms(gates.n_inputs))), gates.coefficients.T


def summarize_fit(result: Any) -> Summary:
    """The report of one `FitResult`."""
    model, theta = result.model, result.model.parameters()
    inputs = labels("x", model.n_inputs, model.names.x)
    header = [f"component {m}" for m in range(model.n_components)]
    shares = np.asarray(result.shares)
    estimate = "the MAP estimate" if result.is_map else "maximum likelihood"
    covariance = f"{model.covariance} covariances, " * (model.covariance != "full")
    parts = [
        f"{model.n_components} components, {model.gate} gates, {covariance}"
        f"{model.n_parameters} free parameters, {float(result.n_rows):.8g} rows\n"
        f"{Status(int(result.status)).name} after {int(result.n_iter)} iterations\n"
        f"log-likelihood {float(result.log_likelihood):.5g} per row\n"
        f"BIC {float(result.bic):.6g}, AIC {float(result.aic):.6g}, evaluated at {estimate}",
        "Shares\n" + _table(header, ["share"], shares[None]),
    ]
    read = list(model.expert_inputs)
    for k, output in enumerate(labels("y", model.n_outputs, model.names.y)):
        rows = np.column_stack(
            [theta.nu[:, k], theta.Gamma[:, k, read], np.sqrt(theta.Omega[:, k, k])]
        )
        terms = ["intercept", *(inputs[column] for column in read), "noise sd"]
        parts.append(f"Experts for {output}\n" + _table(header, terms, rows.T))
    if model.n_components > 1:
        base = int(shares.argmax())
        terms, values = _gate_terms(model, theta, inputs)
        odds = np.delete(values - values[:, [base]], base, 1)
        others = header[:base] + header[base + 1 :]
        parts.append(f"Gates, as log-odds against {header[base]}\n" + _table(others, terms, odds))
    return Summary("\n\n".join(parts))
