"""The figures in docs/performance.md. Run it on an idle Linux machine, with qrql[test]."""

import os

os.environ.update({f"{pool}_NUM_THREADS": "1" for pool in ("OPENBLAS", "MKL", "OMP", "NUMBA")})

import argparse
import itertools
import json
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path
from subprocess import DEVNULL, PIPE

import numpy as np

lazy from circuit import Circuit  # or child processes would report this one's peak memory

ROOT = Path(__file__).resolve().parent.parent
COMMANDS = [  # the command, and the number of timings, of which the median is reported
    ("train_grid.py", 3),
    ("train_chain.py", 3),
    ("train_chain.py --backend fock --length 4 --quantiles 2 --runs 1", 1),
    ("train_grid.py --help", 7),
    ("train_grid.py --episodes 0", 7),
]
TRAINING = [  # the environment, the settings and the number of seeds
    ("GridWorld()", "", 5),
    ("GridWorld()", "gamma=0.999", 5),
    ("GridWorld()", "shots=1e4", 5),
    ("GridWorld()", "shots=1e6", 5),
    ("GridWorld()", "episodes=1000", 1),
    ("GridWorld()", "quantiles=20", 1),
    ("GridWorld()", "quantiles=60", 1),
    ("GridWorld()", "quantiles=200", 1),
    ("GridWorld('4x4')", "", 1),
    ("GridWorld('4x4', slippery=True)", "episodes=300", 1),
]
TRAINING_SCRIPT = """
import time, circuit, scipy.optimize
from envs import GridWorld
from qrql import Config, train
env, start = {0}, time.perf_counter()
for seed in range({2}):
    train(env, Config({1}), seed)
print((time.perf_counter() - start) / {2})
"""


def measure_seconds(function: Callable, repeat: int) -> float:
    return float(np.median(timeit.repeat(function, number=1, repeat=repeat)))


def measure_piquasso(python: str, circuit: Circuit, angles: np.ndarray) -> tuple[float, float]:
    """Its seconds for the batch, and the largest difference between its probabilities and ours."""
    gates = [(type(gate.op).__name__, [mode.ind for mode in gate.reg]) for gate in circuit.gates]
    job = {"modes": circuit.modes, "alpha": 0.1, "gates": gates, "angles": angles.tolist()}
    command = [python, str(ROOT / "benchmarks/time_piquasso.py")]
    output = subprocess.check_output(command, input=json.dumps(job).encode())
    reply = json.loads(output)
    return reply["seconds"], abs(np.sort(circuit.probabilities(angles)) - reply["sorted"]).max()


def benchmark_kernel(piquasso: str | None) -> None:
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])  # one core, for the peer too
    shapes = [(4, 4, 2), (5, 2, 2), (11, 4, 2), (4, 4, None), (5, 2, None)]
    for (mode_count, action_count, cap), block_count in itertools.product(shapes, [1, 6]):
        batch_size = block_count * (mode_count * action_count + 5)  # one SPSA step
        circuit = Circuit(mode_count, max_photons=cap, alpha=0.1)
        angles = np.random.default_rng(0).normal(0, 0.1, (batch_size, circuit.size))
        seconds = measure_seconds(partial(circuit.probabilities, angles), 50) / batch_size
        line = f"{mode_count} modes, cap {cap}, batch {batch_size}: {seconds * 1e6:.1f} us"
        if not cap:
            stock = Circuit(mode_count, backend="fock", alpha=0.1)
            peer_seconds = measure_seconds(partial(stock.probabilities, angles[:4]), 5) / 4
            line += f", stock {peer_seconds * 1e6:.0f} us, {peer_seconds / seconds:.0f}x"
        elif piquasso:
            peer_seconds, difference = measure_piquasso(piquasso, circuit, angles)
            peer_seconds /= batch_size
            line += f", Piquasso {peer_seconds * 1e6:.1f} us, {peer_seconds / seconds:.2f}x"
            line += f", difference {difference:.0e}"
        print(line, flush=True)


def measure_process(arguments: list[str], checkout: Path) -> tuple[float, str, str]:
    """The wall time, the standard output, and the peak memory and exit status as text."""
    start = time.perf_counter()
    with subprocess.Popen(arguments, cwd=checkout, stdout=PIPE, stderr=DEVNULL) as process:
        output = process.stdout.read().decode() if process.stdout else ""
        _, status, usage = os.wait4(process.pid, 0)
    summary = f"{usage.ru_maxrss / 1e3:.0f} MB, exit {os.waitstatus_to_exitcode(status)}"
    return time.perf_counter() - start, output, summary


def benchmark_commands(checkouts: dict[Path, str]) -> None:
    for (command, repeat), (checkout, python) in itertools.product(COMMANDS, checkouts.items()):
        results = []
        for _ in range(repeat):
            with tempfile.TemporaryDirectory() as output_directory:
                arguments = [python, *command.split(), "--out", output_directory]
                results.append(measure_process(arguments, checkout))
        seconds, _, summary = sorted(results)[repeat // 2]
        print(f"{command} in {checkout.name}: {seconds:.2f} s, {summary}", flush=True)


def benchmark_training(checkouts: dict[Path, str]) -> None:
    for case, (checkout, python) in itertools.product(TRAINING, checkouts.items()):
        arguments = [python, "-c", TRAINING_SCRIPT.format(*case)]
        _, output, summary = measure_process(arguments, checkout)
        name = f"{case[0]} {case[1]} in {checkout.name}"
        print(f"{name}: {float(output):.2f} s, {summary}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=["commands", "training", "kernel"])
    parser.add_argument("--piquasso", help="the python of a venv that has piquasso and jax")
    parser.add_argument("--baseline", type=Path, help="another checkout, with its own .venv")
    args = parser.parse_args()
    checkouts = {ROOT: sys.executable}
    if args.baseline:
        checkouts[args.baseline] = str(args.baseline.absolute() / ".venv/bin/python")
    if not args.parts or "commands" in args.parts:
        benchmark_commands(checkouts)
    if not args.parts or "training" in args.parts:
        benchmark_training(checkouts)
    if not args.parts or "kernel" in args.parts:
        benchmark_kernel(args.piquasso)


if __name__ == "__main__":
    main()
