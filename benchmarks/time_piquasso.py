"""Time Piquasso on a circuit that speed.py sends as JSON. It runs in a venv of its own.

This is the fastest set-up we know: JAX, compiled over inputs and angles, and each mesh fused.
"""

import json
import sys
import timeit
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import piquasso as pq

jax.config.update("jax_enable_x64", True)
job = json.load(sys.stdin)
modes, gates = job["modes"], job["gates"]
while gates[-1][0] in ("Rgate", "Kgate"):  # the last phases change no probability
    gates.pop()
simulator = pq.PureFockSimulator(modes, pq.Config(cutoff=3, validate=False), pq.JaxConnector())


def build_instructions(angles: Any) -> list:
    identity = list(np.eye(modes, dtype=complex))
    program, mesh, mixed = [], identity.copy(), False  # the mesh is a list of its rows
    for (kind, (top, *_)), angle in zip(gates, angles):
        if kind == "Rgate":
            mesh[top] = mesh[top] * jnp.exp(1j * angle)
        elif kind == "BSgate":
            cos, sin, a, b = jnp.cos(angle), jnp.sin(angle), mesh[top], mesh[top + 1]
            mesh[top], mesh[top + 1], mixed = cos * a - sin * b, sin * a + cos * b, True
        else:  # a layer's last rotations commute with its Kerr gates, and join the next mesh
            if mixed:
                program.append(pq.Interferometer(jnp.stack(mesh)).on_modes(*range(modes)))
                mesh, mixed = identity.copy(), False
            gate = {"Sgate": pq.Squeezing, "Dgate": pq.Displacement, "Kgate": pq.Kerr}[kind]
            program.append(gate(angle).on_modes(top))
    return program


def encode_input(mode: int) -> Any:
    steps = [pq.Vacuum(), pq.Displacement(job["alpha"]).on_modes(mode)]
    return simulator.execute(pq.Program(instructions=steps)).state


def compute_probabilities(angles: Any, amplitudes: Any) -> Any:
    state = input_states[0].copy()
    state.state_vector = amplitudes
    result = simulator.execute(
        pq.Program(instructions=build_instructions(angles)), initial_state=state
    )
    return jnp.abs(result.state.state_vector) ** 2


input_states = [encode_input(mode) for mode in range(modes)]
inputs = jnp.stack([state.state_vector for state in input_states])
tables = jax.jit(jax.vmap(jax.vmap(compute_probabilities, (None, 0)), (0, None)))
batch = np.array(job["angles"])
first = np.asarray(tables(batch, inputs))  # compiles
seconds = np.median(timeit.repeat(lambda: np.asarray(tables(batch, inputs)), number=1, repeat=50))
print(json.dumps({"seconds": seconds, "sorted": np.sort(first).tolist()}))
