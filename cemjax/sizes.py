"""Array sizes: the few that get compiled, and the largest that are accepted."""

from cemjax.components import GateKind, n_features
from cemjax.workers import on_cpu

MAX_INPUTS = {"full": 256, "linear": 1024, "constant": 1024}
MAX_OUTPUTS = 256
MAX_COMPONENTS = 1024
MAX_MOMENTS = 2**25
"""The limit on M (1 + Dx + Dy)^2, the size of the matrices that a step factorises."""


def bucket(n_rows: int) -> int:
    """`n_rows` rounded up to one of a few sizes, so that similar data share compiled code."""
    power = max(128, 1 << (n_rows - 1).bit_length())
    step = power if power <= 2**16 else power // 16
    return max(1, -(-n_rows // step)) * step


def block_size(n_rows: int, n_components: int, n_inputs: int, n_outputs: int) -> int:
    """Rows in one block of a pass: enough to fill a core's cache, or to fill an accelerator."""
    per_row = n_features(n_inputs) + n_components * (4 + 2 * n_outputs)
    budget, fewest = (3 * 2**16, 256) if on_cpu() else (2**26, 1024)
    fewest = min(fewest, max(32, 2**24 // per_row))
    most = 1 << (max(fewest, budget // per_row).bit_length() - 1)
    return min(most, n_rows)


def check_limits(n_components: int, n_inputs: int, n_outputs: int, gate: GateKind) -> None:
    """Refuse, before anything is allocated, a model too large to fit."""
    if n_inputs > MAX_INPUTS[gate]:
        linear = f'Use gate="linear" (up to {MAX_INPUTS["linear"]} columns), or p'
        raise ValueError(
            f"x has {n_inputs} columns, over the limit of {MAX_INPUTS[gate]} for {gate} gates. "
            f"{linear if gate == 'full' else 'P'}roject x onto fewer columns."
        )
    if n_outputs > MAX_OUTPUTS:
        raise ValueError(
            f"y has {n_outputs} columns, over the limit of {MAX_OUTPUTS}. Model groups of "
            "outputs apart, or project y onto fewer columns."
        )
    most = min(MAX_COMPONENTS, MAX_MOMENTS // (1 + n_inputs + n_outputs) ** 2)
    if n_components > most:
        raise ValueError(
            f"n_components is {n_components}, over the limit of {most} for {n_inputs} inputs and "
            f"{n_outputs} outputs. Use fewer components, or fewer columns."
        )


def work_per_row(n_components: int, n_inputs: int, n_outputs: int) -> int:
    """Roughly the operations that one row costs in one pass."""
    per_component = 6 * n_features(n_inputs) + 4 * n_outputs * (1 + n_inputs + n_outputs) + 100
    return n_components * per_component
