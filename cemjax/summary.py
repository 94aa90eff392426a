"""A fit as text: shares, experts in the user's units, and gates as log-odds."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cemjax.conversion import Parameters
from cemjax.status import Status


class Summary(str):
    """Text that shows as itself in a shell or notebook."""

    def __repr__(self) -> str:
        return str(self)


def _table(header: Sequence[str], labels: Sequence[str], values: np.ndarray) -> str:
    cells = [["", *header]]
    cells += [[label, *(f"{v + 0.0:.5g}" for v in row)] for label, row in zip(labels, values)]
    first, *widths = (max(map(len, column)) for column in zip(*cells))
    return "\n".join(
        "  " + row[0].ljust(first) + "".join(c.rjust(w + 3) for c, w in zip(row[1:], widths))
        for row in cells
    )


def _labels(names: Sequence[str] | None, letter: str, count: int) -> list[str]:
    if names:
        return [name if name.isprintable() else repr(name) for name in names]
    return [letter] if count == 1 else [f"{letter}{i}" for i in range(count)]


def _gate_terms(theta: Parameters, inputs: list[str]) -> tuple[list[str], np.ndarray]:
    """log(alpha Nhat) as a polynomial in x: its terms' names, and (terms, M) coefficients."""
    Sigma, mu = np.asarray(theta.Sigma), np.asarray(theta.mu)
    precision = np.linalg.inv(Sigma)
    linear = (precision @ mu[..., None])[..., 0]
    i, j = np.triu_indices(len(inputs))
    quadratic = -precision[:, i, j] * np.where(i == j, 0.5, 1)
    constant = np.asarray(theta.log_alpha) - (linear * mu).sum(-1) / 2
    products = [f"{inputs[a]}^2" if a == b else f"{inputs[a]} * {inputs[b]}" for a, b in zip(i, j)]
    return ["intercept", *inputs, *products], np.column_stack([constant, linear, quadratic]).T


def summarize_fit(result: Any) -> Summary:
    """The report of one `FitResult`."""
    model, theta = result.model, result.model.parameters()
    inputs = _labels(model.names.x, "x", model.n_inputs)
    header = [f"component {m}" for m in range(model.n_components)]
    shares = np.asarray(result.shares)
    estimate = "the MAP estimate" if result.is_map else "maximum likelihood"
    parts = [
        f"{model.n_components} components, {model.gate} gates, {model.n_parameters} free "
        f"parameters, {float(result.n_rows):.8g} rows\n"
        f"{Status(int(result.status)).name} after {int(result.n_iter)} iterations\n"
        f"log-likelihood {float(result.log_likelihood):.5g} per row\n"
        f"BIC {float(result.bic):.6g}, AIC {float(result.aic):.6g}, evaluated at {estimate}",
        "Shares\n" + _table(header, ["share"], shares[None]),
    ]
    for k, output in enumerate(_labels(model.names.y, "y", model.n_outputs)):
        rows = np.column_stack([theta.nu[:, k], theta.Gamma[:, k], np.sqrt(theta.Omega[:, k, k])])
        labels = ["intercept", *inputs, "noise sd"]
        parts.append(f"Experts for {output}\n" + _table(header, labels, rows.T))
    if model.n_components > 1:
        base, kept = int(shares.argmax()), model.gates.coefficients.shape[-1]
        terms, values = _gate_terms(theta, inputs)
        odds = np.delete(values - values[:, [base]], base, 1)[:kept]
        others = header[:base] + header[base + 1 :]
        parts.append(f"Gates, as log-odds against {header[base]}\n" + _table(others, terms, odds))
    return Summary("\n\n".join(parts))
