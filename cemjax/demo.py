"""EM against CEM on the four clusters of Jebara and Pentland (NIPS 1998, Figure 1).

Run it with `python -m cemjax.demo`.
"""

import numpy as np

from cemjax.fitting.single import fit


def four_clusters(n_rows: int = 4000, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Flat x and y in four equal clusters, placed to give the paper's log-likelihoods."""
    corners = np.array([[7.2, 2.55], [7.2, -2.55], [-7.2, 2.55], [-7.2, -2.55]])
    noise = np.random.default_rng(seed).normal(scale=0.73, size=(n_rows, 2))
    x, y = (corners[np.arange(n_rows) % 4] + noise).T
    return x, y


def main() -> None:
    x, y = four_clusters()
    print("Two Gaussians for four clusters. Mean log p(y | x), higher being better:\n")
    for name, method, paper, aim in [
        ("EM", "em", -2.4, "climbs p(x, y)"),
        ("CEM", "accelerated", -1.8, "climbs p(y | x)"),
    ]:
        result = fit(0, x, y, n_components=2, method=method, n_init=4)
        print(f"  {name:<4}{float(result.log_likelihood):6.2f}   (paper: {paper})   {aim}")


if __name__ == "__main__":
    main()
