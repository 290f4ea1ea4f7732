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
from subprocess import PIPE

import numpy as np

lazy from circuit import Circuit  # or child processes would report this one's peak memory

ROOT = Path(__file__).resolve().parent.parent
COMMANDS = [  # the command, and the number of timings, of which the median is reported
    ("train_grid.py", 3),
    ("train_chain.py", 3),
    ("train_chain.py --backend fock --length 4 --quantiles 2 --runs 1", 1),
    ("train_grid.py --help", 3),
]
TRAINING = [  # the environment, the settings and the number of seeds
    ("GridWorld()", "", 40),
    ("GridWorld(slippery=True)", "episodes=300", 6),
    ("GridWorld('SFH/FFF/HFG', slippery=True)", "episodes=300", 1),
    ("GridWorld('4x4')", "", 2),
    ("GridWorld('4x4', slippery=True)", "episodes=300", 1),
    ("GridWorld()", "shots=1e4", 6),
    ("GridWorld()", "shots=1e6", 6),
    ("GridWorld()", "replay=1", 6),
    ("GridWorld()", "episodes=1000", 5),
    ("GridWorld()", "quantiles=200", 5),
    ("gymnasium.make('Taxi-v4')", "network='table', episodes=200", 1),
    ("GridWorld(draw_map(20), slippery=True)", "network='table'", 1),
]
FOCK_TRAINING = [("GridWorld()", "agent='q', backend='fock'", 1)]
FIRST_SEED = 20000
DRAW_MAP = """
import numpy as np
def draw_map(size):  # a tenth of the cells are holes
    cells = np.random.default_rng(9000).choice(["F", "H"], (size, size), p=[0.9, 0.1])
    cells[0, 0], cells[-1, -1] = "S", "G"
    return ["".join(row) for row in cells]
"""
TRAINING_SCRIPT = """
import time, gymnasium, scipy.optimize
from circuit import Circuit
from envs import GridWorld
from qrql import Config, train
simulate, batch_sizes = Circuit.probabilities, []
def record_batch(self, angles):
    batch_sizes.append(len(angles))
    return simulate(self, angles)
Circuit.probabilities = record_batch
env, seeds, start = {0}, range({3}, {3} + {2}), time.process_time()
runs = [train(env, Config({1}), seed) for seed in seeds]
seconds, count = (time.process_time() - start) / len(runs), sum(batch_sizes) // len(runs)
fit_error = max(getattr(run, "fit_error", float("nan")) for run in runs)
print(f"{{seconds:.3f}} s, {{count}} evaluations, fit_error {{fit_error:.0e}}", end="")
"""
REPORT_SCRIPT = """
import pathlib, tempfile, time, train_grid
from envs import GridWorld
from qrql import Config, train
env = GridWorld(draw_map(31), slippery=True)
runs = [train(env, Config(network="table", gamma=0.999, episodes=2), seed) for seed in range(5)]
with tempfile.TemporaryDirectory() as directory:
    start = time.perf_counter()
    train_grid.report(env, {"qr6": runs}, pathlib.Path(directory), lambda policy: [])
    print(f"{time.perf_counter() - start:.1f} s", end="")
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
    """The wall time, the last line of output, and the peak memory. A child's errors are shown."""
    start = time.perf_counter()
    with subprocess.Popen(arguments, cwd=checkout, stdout=PIPE) as process:
        output = process.stdout.read().decode() if process.stdout else ""
        _, status, usage = os.wait4(process.pid, 0)
    if exit_status := os.waitstatus_to_exitcode(status):
        sys.exit(f"a child process in {checkout} exited with {exit_status}:\n{output}")
    return time.perf_counter() - start, output.split("\n")[-1], f"{usage.ru_maxrss / 1e3:.0f} MB"


def benchmark_commands(checkouts: dict[Path, str]) -> None:
    for (command, repeat), (checkout, python) in itertools.product(COMMANDS, checkouts.items()):
        results = []
        for _ in range(repeat):
            with tempfile.TemporaryDirectory() as output_directory:
                arguments = [python, *command.split(), "--seed", str(FIRST_SEED)]
                arguments += ["--out", output_directory]
                results.append(measure_process(arguments, checkout))
        seconds, _, summary = sorted(results)[repeat // 2]
        print(f"{command} in {checkout.name}: {seconds:.2f} s, {summary}", flush=True)


def benchmark_training(checkouts: dict[Path, str], cases: list[tuple]) -> None:
    for case, (checkout, python) in itertools.product(cases, checkouts.items()):
        script = DRAW_MAP + TRAINING_SCRIPT.format(*case, FIRST_SEED)
        _, output, memory = measure_process([python, "-c", script], checkout)
        print(f"{case[0]} {case[1]} in {checkout.name}: {output}, {memory}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "parts", nargs="*", choices=["commands", "training", "fock", "report", "kernel"]
    )
    parser.add_argument("--piquasso", help="the python of a venv that has piquasso and jax")
    parser.add_argument("--baseline", type=Path, help="another checkout, with its own .venv")
    args = parser.parse_args()
    checkouts = {ROOT: sys.executable}
    if args.baseline:
        checkouts[args.baseline] = str(args.baseline.absolute() / ".venv/bin/python")
    if not args.parts or "commands" in args.parts:
        benchmark_commands(checkouts)
    if not args.parts or "training" in args.parts:
        benchmark_training(checkouts, TRAINING)
    if not args.parts or "fock" in args.parts:
        benchmark_training(checkouts, FOCK_TRAINING)
    if not args.parts or "report" in args.parts:
        _, output, memory = measure_process([sys.executable, "-c", DRAW_MAP + REPORT_SCRIPT], ROOT)
        print(f"report of a slippery 31x31 map at gamma 0.999: {output}, {memory}", flush=True)
    if not args.parts or "kernel" in args.parts:
        benchmark_kernel(args.piquasso)


if __name__ == "__main__":
    main()
