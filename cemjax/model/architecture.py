"""The sizes and kinds of a model, what it costs, and the largest that is accepted."""

from typing import NamedTuple

import numpy as np

from cemjax._backend.xp import Array
from cemjax.model.experts import Experts
from cemjax.model.gates import FullGates, Gates
from cemjax.model.noise import LADDER
from cemjax.tables.columns import MAX_INPUTS, InputColumns

MAX_INPUTS_OF_FULL_GATES = 256
MAX_OUTPUTS = 256
MAX_COMPONENTS = 1024
MAX_MOMENTS = 2**25
"""The limit on M (1 + Dx + Dy)^2, the size of the matrices that an exact step factorises."""


class Architecture(NamedTuple):
    """All that is static about a model."""

    n_components: int
    n_inputs: int
    n_outputs: int
    gates: type[Gates]
    experts: type[Experts] = Experts
    columns: InputColumns = InputColumns()
    heavy_tails: bool = False

    @property
    def n_gate_inputs(self) -> int:
        return self.n_inputs if self.columns.gates is None else len(self.columns.gates)

    @property
    def n_gate_indicators(self) -> int:
        read, indicators = self.columns.gates, self.columns.indicators
        return len(indicators if read is None else set(read) & set(indicators))

    @property
    def n_gaussians(self) -> int:
        """In the mixture that answers a query."""
        return self.n_components * (len(LADDER) if self.heavy_tails else 1)

    @property
    def shares_inputs(self) -> bool:
        """Whether gates and experts read the very same whitened inputs."""
        return self.gates.decorrelated and self.columns.gates == self.columns.experts

    @property
    def is_original(self) -> bool:
        """Whether this is a joint mixture of Eq. 7.13, conditioned."""
        is_plain = self.columns == InputColumns() and not self.heavy_tails
        return self.experts is Experts and self.shares_inputs and is_plain

    @property
    def gate_terms(self) -> tuple[np.ndarray, ...]:
        return self.gates.terms(self.n_gate_inputs, self.n_gate_indicators)

    @property
    def n_gate_terms(self) -> int:
        return len(self.gate_terms[0])

    def linear_gates(self, coefficients: Array) -> Gates:
        return self.gates.from_linear(coefficients, self.n_gate_indicators)

    def new_experts(self, coefficients: Array, factor: Array) -> Experts:
        """Those nearest to Gaussians with (M, Dy, Dy) U."""
        experts = self.experts.from_factor(coefficients, factor)
        return experts.with_tails() if self.heavy_tails else experts

    @property
    def floats_per_row(self) -> int:
        """What a pass or a query holds for each row of a block."""
        return self.n_inputs + self.n_gate_terms + self.n_gaussians * (4 + 2 * self.n_outputs)

    @property
    def floats_per_component(self) -> int:
        return self.n_gate_terms + self.n_outputs * (1 + self.n_inputs + self.n_outputs)

    @property
    def work_per_row(self) -> int:
        """Roughly the operations that one row costs in one pass."""
        return self.n_components * (5 * self.floats_per_component + 100)

    @property
    def max_components(self) -> int:
        return min(MAX_COMPONENTS, MAX_MOMENTS // (1 + self.n_inputs + self.n_outputs) ** 2)

    def check_limits(self) -> None:
        """Refuse, before anything is allocated, a model too large to fit."""
        n_multiplied = self.n_gate_inputs - self.n_gate_indicators
        if self.gates is FullGates and n_multiplied > MAX_INPUTS_OF_FULL_GATES:
            raise ValueError(
                f"The gates read {n_multiplied} columns, over the limit of "
                f'{MAX_INPUTS_OF_FULL_GATES} for full gates. Use gate="linear" (up to {MAX_INPUTS} '
                "columns), or name fewer in gate_inputs."
            )
        if self.n_inputs > MAX_INPUTS:
            raise ValueError(
                f"x has {self.n_inputs} columns, over the limit of {MAX_INPUTS}. Project x onto "
                "fewer columns."
            )
        if self.n_outputs > MAX_OUTPUTS:
            raise ValueError(
                f"y has {self.n_outputs} columns, over the limit of {MAX_OUTPUTS}. Model groups of "
                "outputs apart, or project y onto fewer columns."
            )
        if self.n_components > self.max_components:
            raise ValueError(
                f"n_components is {self.n_components}, over the limit of {self.max_components} for "
                f"{self.n_inputs} inputs and {self.n_outputs} outputs. Use fewer components, or "
                "fewer columns."
            )
