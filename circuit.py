"""The photonic network: gate angles in, photon counts out.

A mode is one beam of light. A detector on each mode counts its photons, and the counts
together are a pattern, such as (0, 2, 0, 1). The quantum state is one complex amplitude for
each pattern, whose squared magnitude is its probability. The simulation keeps only the counts
below a cutoff. The probability that this truncation loses is called the leak.
"""

import re
import sys
import threading
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from importlib.resources import files
from itertools import count, pairwise, product
from math import sqrt
from types import SimpleNamespace

import numpy as np
from numpy.typing import ArrayLike
from scipy import integrate

from envs import check_range

# Skip this block. Strawberry Fields 0.23 imports names that Python, SciPy and setuptools
# have removed, so substitutes are installed for the duration of the import.
shims = {"sre_parse": vars(re)["_parser"], "sre_constants": vars(re)["_constants"]}
shims["pkg_resources"] = SimpleNamespace(resource_filename=lambda p, f: str(files(p) / f))
shims = {name: shim for name, shim in shims.items() if name not in sys.modules}
sys.modules.update(shims)
vars(integrate)["simps"] = integrate.simpson
try:
    with warnings.catch_warnings(action="ignore"):
        import strawberryfields as sf
        from strawberryfields import ops
finally:
    del vars(integrate)["simps"]
    for name in shims:
        del sys.modules[name]


def encode_state(modes: Sequence, state: int, alpha: float) -> None:
    """One-hot encoding. `Gate(x) | mode` applies a gate with the parameter x to a mode."""
    ops.Dgate(alpha) | modes[state]  # a displacement: a laser pulse of alpha**2 photons on average


def layer(modes: Sequence, angle: Iterator[float]) -> None:
    """Figure 5, right. Like a classical layer, it has weights, a bias and a nonlinearity.

    Each mode's wave has a height and a phase: one complex number. The weights multiply the vector
    of these by a matrix, and the bias adds a constant.
    Each gate takes the next trainable parameter, which we call an angle.
    """
    interferometer(modes, angle)  # the weights: interferometer, squeezers, interferometer
    for mode in modes:
        ops.Sgate(next(angle)) | mode  # a squeezer adds photons in pairs
    interferometer(modes, angle)
    for mode in modes:
        ops.Dgate(next(angle)) | mode  # the bias
        ops.Rgate(next(angle)) | mode  # a delay, which changes how beams add at a beamsplitter
        ops.Kgate(next(angle)) | mode  # the nonlinearity: a delay that grows with the photon count


def interferometer(modes: Sequence, angle: Iterator[float]) -> None:
    """Mix all modes, in a rectangular mesh of beamsplitters (partial mirrors)."""
    for column in range(len(modes)):
        for top in range(column % 2, len(modes) - 1, 2):
            ops.Rgate(next(angle)) | modes[top]  # a rotation delays the wave: its phase
            ops.BSgate(next(angle)) | (modes[top], modes[top + 1])
    for mode in modes:
        ops.Rgate(next(angle)) | mode


# A first reading can stop here. Below, `Circuit` builds the program and simulates it.

MAX_MODES = 32
MAX_LAYERS = 20
MAX_CUTOFF = 14
MAX_PATTERNS = 200_000
MAX_SLOW_PATTERNS = 20_000  # on the stock engine, and in training, which repeats the simulation
PROGRAM_LOCK = threading.Lock()  # Strawberry Fields allows one open program in a process


def check_size(
    modes: int,
    layers: int,
    cutoff: int,
    max_photons: int | None,
    backend: str,
    is_training: bool = False,
) -> None:
    """Refuse a circuit that is too large, or that its backend cannot simulate."""
    check_range("modes", modes, 1, MAX_MODES)
    check_range("layers", layers, 1, MAX_LAYERS)
    check_range("cutoff", cutoff, 2, MAX_CUTOFF)
    if backend not in ["batched", "fock"]:
        raise ValueError(f"backend must be 'batched' or 'fock', not {backend!r}")
    # In (1 + x + ... + x**(cutoff - 1))**modes, x**n counts the patterns with n photons in all.
    pattern_counts = np.polynomial.polynomial.polypow(np.ones(cutoff), modes)
    if max_photons is not None:
        check_range("max_photons", max_photons, 2, np.inf)
        if backend == "fock":
            raise ValueError("max_photons needs the batched backend")
        pattern_counts = pattern_counts[: max_photons + 1]
    limit = MAX_SLOW_PATTERNS if is_training or backend == "fock" else MAX_PATTERNS
    if pattern_counts.sum() > limit:
        raise ValueError(
            f"{modes} modes at cutoff {cutoff} exceed the limit of {limit:,} photon "
            "patterns: lower cutoff, or lower max_photons on the batched backend"
        )


class Circuit:
    """The encoding and the layers, on the stock engine ("fock") or our kernel ("batched").

    `patterns` [pattern, mode] lists the counts that are simulated: each below `cutoff`, and
    their sum at most `max_photons`. The inputs are the states below `state_count`.

    The default `alpha` is for looking at one circuit: the light is bright enough to show each
    gate's effect. It leaks too much for training, which passes the 0.1 of `Config.alpha`.
    """

    def __init__(
        self,
        modes: int = 4,
        layers: int = 2,
        cutoff: int = 3,
        max_photons: int | None = None,
        backend: str = "batched",
        alpha: float = 0.5,
        state_count: int | None = None,
    ) -> None:
        check_size(modes, layers, cutoff, max_photons, backend)
        check_range("alpha", alpha, 0.0, 10.0)
        cap = max_photons or np.inf
        self.modes, self.layers, self.cutoff, self.alpha = modes, layers, cutoff, alpha
        patterns: list[tuple[int, ...]] = [()]
        for _ in range(modes):  # in the stock engine's order
            patterns = [(*p, n) for p in patterns for n in range(cutoff) if sum(p) + n <= cap]
        self.patterns = np.array(patterns)

        counter = count(1)  # as angles, so that each gate shows its index
        self.gates = self._build_program(None, counter).circuit
        self.size = next(counter) - 1
        self.encodings = [self._build_program(s).circuit for s in range(state_count or modes)]
        self._kernel = Kernel(self) if backend == "batched" else None

    def _build_program(self, state: int | None, angle: Iterator | None = None) -> sf.Program:
        program = sf.Program(int(self.modes))
        with PROGRAM_LOCK, program.context as modes:
            if state is not None:
                encode_state(modes, state, self.alpha)
            if angle is not None:
                for _ in range(self.layers):
                    layer(modes, angle)
        return program

    def program(self, angles: ArrayLike, mode: int) -> sf.Program:
        """The program for angles [size] and one input, without a measurement.

        `mode` is the input's index, which is its mode under the one-hot encoding.
        """
        check_range("mode (the input index)", mode, 0, len(self.encodings) - 1)
        values = self._validate_angles([angles])[0].tolist()
        program = self._build_program(mode, iter(values))
        program.circuit = sf.compilers.Fock().decompose(program.circuit)
        for gate in program.circuit:
            if getattr(gate.op, "dagger", False):  # sf.save drops .H, so negate the angle
                gate.op = gate.op.H
                gate.op.p = [-gate.op.p[0], *gate.op.p[1:]]
            # The stock engine misplaces these gates if their second mode is 0, so swap them.
            if isinstance(gate.op, ops.BSgate | ops.S2gate) and gate.reg[1].ind == 0:
                gate.reg = gate.reg[::-1]
                if isinstance(gate.op, ops.BSgate):
                    gate.op = ops.BSgate(*(-p for p in gate.op.p))
        return program

    def probabilities(self, angles: ArrayLike) -> np.ndarray:
        """Run every input at each row of angles: [batch, size] -> [batch, input, pattern]."""
        angles = self._validate_angles(angles)
        if self._kernel:
            return self._kernel.compute_probabilities(angles)
        probabilities = np.zeros((len(angles), len(self.encodings), len(self.patterns)))
        for row, state in np.ndindex(probabilities.shape[:2]):
            engine = sf.Engine("fock", backend_options={"cutoff_dim": int(self.cutoff)})
            result = engine.run(self.program(angles[row], state))
            probabilities[row, state] = result.state.all_fock_probs().ravel()
        return probabilities

    def _validate_angles(self, angles: object) -> np.ndarray:
        array = np.asarray(angles, float)
        if array.shape[1:] != (self.size,) or not len(array):
            raise ValueError(f"expected rows of {self.size} angles, got the shape {array.shape}")
        if not np.isfinite(array).all():
            raise ValueError("the angles are not finite: in training, check the targets and loss")
        return array

    def describe_gates(self) -> tuple[list[str], list[str]]:
        """The layers and the encoding as text, which a saved run records."""
        encoding = []
        for gates in self.encodings:
            for gate in gates:
                name = re.sub(r"(?s)\(.*\)", "", str(gate.op))  # keeps .H
                parameters = [np.round(p, 12).tolist() for p in gate.op.p]
                encoding.append(f"{name} {parameters} | {[mode.ind for mode in gate.reg]}")
        return [str(gate) for gate in self.gates], encoding

    def get_parameter_mask(self, *gate_types: type) -> np.ndarray:
        """A mask [size] of the angles that gates of these types take."""
        indices = [gate.op.p[0] for gate in self.gates if type(gate.op) in gate_types]
        return np.isin(np.arange(1, self.size + 1), indices)


# The kernel. Without max_photons, nothing below changes what is computed, only how fast.
#
# A gate is a matrix: element [new, old] is the amplitude for the counts `old` on its modes
# to become `new`. Each element follows from those with fewer photons (Miatto and Quesada
# 2020). They are exact, so truncating them loses just what the stock engine loses.


def build_displacement(r: np.ndarray, cutoff: int) -> dict:
    D = {(0, 0): np.exp(-(r**2) / 2)}
    for new in range(1, cutoff):
        D[new, 0] = r * D[new - 1, 0] / sqrt(new)
    for old, new in product(range(1, cutoff), range(cutoff)):
        diagonal = sqrt(new) * D.get((new - 1, old - 1), 0)
        D[new, old] = (diagonal - r * D[new, old - 1]) / sqrt(old)
    return D


def build_squeezer(r: np.ndarray, cutoff: int) -> dict:
    tanh = np.tanh(r)
    sech = 1 / np.cosh(r.clip(-700, 700))  # cosh overflows beyond
    S = {(0, 0): np.sqrt(sech)}
    for new in range(2, cutoff, 2):
        S[new, 0] = -sqrt((new - 1) / new) * tanh * S[new - 2, 0]
    for old in range(1, cutoff):
        for new in range(old % 2, cutoff, 2):
            diagonal = sqrt(new / old) * sech * S.get((new - 1, old - 1), 0)
            S[new, old] = diagonal + sqrt(1 - 1 / old) * tanh * S.get((new, old - 2), 0)
    return S


def build_beamsplitter(theta: np.ndarray, cutoff: int, cap: int) -> dict:
    cos = np.cos(theta)
    sin = np.sin(theta)
    B = {(1, 0, 1, 0): cos, (0, 1, 1, 0): sin, (1, 0, 0, 1): -sin, (0, 1, 0, 1): cos}
    for a, b, old_a, old_b in product(range(cutoff), repeat=4):
        if 2 <= a + b == old_a + old_b <= cap:  # one more photon, which exits by a or b
            last_photon = (1, 0) if old_a else (0, 1)
            remaining = (old_a - 1, old_b) if old_a else (0, old_b - 1)
            term_a = sqrt(a) * B.get((a - 1, b, *remaining), 0) * B[1, 0, *last_photon]
            term_b = sqrt(b) * B.get((a, b - 1, *remaining), 0) * B[0, 1, *last_photon]
            B[a, b, old_a, old_b] = (term_a + term_b) / sqrt(old_a or old_b)
    return B


PHASES = {ops.Rgate: 1, ops.Kgate: 2}  # these multiply by exp(i * angle * count**power)
type Step = tuple[type, tuple[int, ...]]  # a gate's type and its modes


def read_steps(gates: list, angles: Sequence[float]) -> list[Step]:
    """The gates as steps, if each is supported and takes only its own angle."""
    for gate, angle in zip(gates, angles):
        is_supported = type(gate.op) in (ops.Dgate, ops.Sgate, ops.BSgate, *PHASES)
        # Its parameters p must be the angle and then zeros. `dagger` marks an inverse gate.
        if not is_supported or gate.op.dagger or gate.op.p[0] != angle or any(gate.op.p[1:]):
            raise ValueError(f"the batched backend cannot run {gate.op}: use --backend fock")
        check_range(f"the parameter of {gate.op}", angle, -1e9, 1e9)  # not complex, and not NaN
    return [(type(gate.op), tuple(mode.ind for mode in gate.reg)) for gate in gates]


class Kernel:
    """Applies a circuit's gates to all inputs, at a batch of angles, at once."""

    def __init__(self, circuit: Circuit) -> None:
        self.patterns = circuit.patterns
        self.cutoff = circuit.patterns.max() + 1
        self.cap = self.patterns.sum(axis=1).max()
        self.get_indices = cache(self.build_indices)
        self.steps = read_steps(circuit.gates, range(1, len(circuit.gates) + 1))
        self.initial_state = np.hstack([self.encode_input(g) for g in circuit.encodings])

    def encode_input(self, gates: list) -> np.ndarray:
        """The amplitudes [pattern, 1, 1] that an encoding's gates make of the vacuum."""
        angles = [gate.op.p[0] if gate.op.p else 0 for gate in gates]
        vacuum = np.zeros((len(self.patterns), 1, 1), complex)
        vacuum[0] = 1  # pattern 0 has no photons
        state, phases = self.apply_gates(read_steps(gates, angles), np.array([angles]), vacuum)
        for mode, phase in phases.items():
            state *= phase[self.patterns[:, mode], None]
        return state

    def compute_probabilities(self, angles: np.ndarray) -> np.ndarray:
        chunk_size = 1 + 30_000 // self.initial_state.size  # to fit the CPU cache
        probabilities = []
        for start in range(0, len(angles), chunk_size):
            chunk = angles[start : start + chunk_size]
            state, _ = self.apply_gates(self.steps, chunk, self.initial_state)
            probabilities.append((state.real**2 + state.imag**2).T)  # phases do not matter
        return np.concatenate(probabilities)

    def apply_gates(self, steps: list[Step], angles: np.ndarray, state: np.ndarray) -> tuple:
        """The new state [pattern, input, batch], and the phases still pending."""
        matrices = {}  # by gate type: each gate's [element, batch], in program order
        for gate_type in {gate_type for gate_type, _ in steps}:
            indices = [index for index, step in enumerate(steps) if step[0] is gate_type]
            element_values = list(self.build_elements(gate_type, angles.T[indices]).values())
            matrices[gate_type] = iter(np.stack(element_values, axis=1, dtype=complex))

        state = state.repeat(len(angles), axis=2)
        phases: dict[int, np.ndarray] = {}  # cheaper to fold into their mode's next gate
        for gate_type, modes in steps:
            matrix = next(matrices[gate_type])
            if gate_type in PHASES:
                (mode,) = modes
                phases[mode] = phases[mode] * matrix if mode in phases else matrix
                continue
            changed, sources, elements, counts, rounds = self.get_indices(gate_type, modes)
            factors = matrix.take(elements, axis=0)  # [term, batch]
            for mode in modes:
                if mode in phases:
                    factors *= phases.pop(mode).take(counts[mode], axis=0)
            terms = state.take(sources, axis=0)  # [term, input, batch]
            terms *= factors[:, None]
            for start, stop in rounds:
                terms[: stop - start] += terms[start:stop]
            state[changed] = terms[: len(changed)]
        return state, phases

    def build_elements(self, gate_type: type, angles: np.ndarray) -> dict:
        """A gate type's nonzero elements, each an array in the shape of `angles`."""
        if gate_type in PHASES:
            phase = np.exp(1j * angles)
            return {n: phase ** (n ** PHASES[gate_type]) for n in range(self.cutoff)}
        if gate_type is ops.BSgate:
            return build_beamsplitter(angles, self.cutoff, self.cap)
        build = build_squeezer if gate_type is ops.Sgate else build_displacement
        return build(angles, self.cutoff)

    def build_indices(self, gate_type: type, modes: tuple[int, ...]) -> tuple:
        """Find the terms, element * amplitude[source], that sum to each new amplitude.

        Round k holds term k of each changed pattern that has one. Patterns with more terms
        come first, so each round adds onto the start of round 0.
        """
        input_terms = defaultdict(list)  # new counts: [(element, old counts), ...]
        for element, key in enumerate(self.build_elements(gate_type, np.zeros(1))):
            input_terms[key[: len(modes)]].append((element, key[len(modes) :]))
        indices = {tuple(pattern): n for n, pattern in enumerate(self.patterns.tolist())}
        sums = defaultdict(list)  # changed pattern: [(source, element), ...]
        for pattern, index in indices.items():
            source = list(pattern)
            for element, old_counts in input_terms[tuple(pattern[mode] for mode in modes)]:
                for mode, old_count in zip(modes, old_counts):
                    source[mode] = old_count
                if tuple(source) in indices:  # otherwise it exceeds max_photons
                    sums[index].append((indices[tuple(source)], element))

        changed = sorted(sums, key=lambda index: -len(sums[index]))
        terms = []
        ends = []
        for k in range(len(sums[changed[0]])):
            terms += [sums[index][k] for index in changed if k < len(sums[index])]
            ends.append(len(terms))
        sources, elements = np.array(terms).T.copy()
        counts = {mode: self.patterns[sources, mode] for mode in modes}
        return np.array(changed), sources, elements, counts, list(pairwise(ends))
