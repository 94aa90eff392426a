"""The ways to step, by the names that users give them."""

from typing import Any

from cemjax.methods.accelerated import Accelerated
from cemjax.methods.base import Method
from cemjax.methods.cem import Alternating
from cemjax.methods.em import JointEM
from cemjax.methods.thesis import Thesis
from cemjax.model.architecture import Architecture


def choose_method(method: Any, architecture: Architecture, is_latent: bool) -> Method:
    named = {
        "accelerated": Accelerated(),
        "cem": Alternating(),
        "thesis": Thesis(),
        "em": JointEM(architecture.gates.kind),
    }
    if isinstance(method, str) and method in named:
        if method in ("thesis", "em") and (is_latent or not architecture.is_original):
            raise ValueError(
                f'method="{method}" knows only the original model: full Gaussian covariances, '
                "gates that are not diagonal, all inputs for both, no categories or gaps, and no "
                'support or intervals. Use "accelerated" or "cem".'
            )
        return named[method]
    if hasattr(method, "init") and hasattr(method, "update"):
        from cemjax.methods.gradient import Gradient  # spares other users optax's import time

        return Gradient(method)
    raise ValueError(
        f"method must be one of {list(named)} or an optax.GradientTransformation; got {method!r}."
    )
