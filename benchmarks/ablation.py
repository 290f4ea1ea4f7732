"""Remove each rule of the learner, by editing its source in memory, and measure what changes.

Run `python benchmarks/ablation.py [FIRST_SEED]`, with qrql installed.
"""

import inspect
import sys
import time
import types
import warnings
from functools import cache

import numpy as np
from textbook import TASKS, make_deterministic_task, score_runs

import qrql
from envs import Chain, GridWorld
from train_grid import create_worker_pool

TIME_LIMIT = make_deterministic_task([[(1, 1), (-1, 2)], [(-1, 0), (-1, 0)]], max_steps=1)
CASES = TASKS | {
    "grid": (GridWorld(), {}),
    "slippery grid": (GridWorld(slippery=True), {"episodes": 300}),
    "short slippery grid": (GridWorld(slippery=True), {"episodes": 30}),
    "1e4 shots": (GridWorld(max_steps=10), {"shots": 10**4}),
    "time limit": (TIME_LIMIT, {}),
    "chain without optimism": (Chain(), {"initial_value": 0}),
    "long noisy arms": (TASKS["noisy arms"][0], {"episodes": 1500, "epsilon": 1}),
    "kappa 0": (GridWorld(slippery=True), {"kappa": 0}),
}
RUN_COUNTS = {"table": 100, "circuit": 10}
ABLATIONS = [  # rule, task, network, source text, replacement
    ("loss", "grid", "circuit", "return rho.mean", "return 0 * rho.mean"),
    ("small kappa", "slippery grid", "table", "tau, config.kappa)", "tau, 1.0)"),
    ("error floor", "kappa 0", "table", "MIN_TD_ERROR = 0.001", "MIN_TD_ERROR = 1e-12"),
    ("epsilon decay", "chain without optimism", "table", "config.epsilon_decay]", "0]"),
    ("optimism", "toll road", "table", "define_field(2.0,", "define_field(0.0,"),
    ("propagation", "toll road", "table", "bonus = propagate_bonus", "_ = propagate_bonus"),
    ("count bonus", "slippery grid", "table", "FRACTION = 0.5", "FRACTION = 0"),
    ("bonus ends", "slippery grid", "table", "FRACTION = 0.5", "FRACTION = 1"),
    ("bonus if stochastic", "grid", "table", " and replay.is_stochastic()", ""),
    ("pessimism", "time limit", "table", "returns[batch.visit_counts == 0] =", "_ ="),
    ("offline phase", "endless costs", "table", "round(20 /", "round(0 /"),
    ("offline limit", "endless costs", "table", "round(20 /", "round(2 /"),
    ("range fit", "offset gamble", "table", "if config.reward_scale:", "if True:"),
    ("proximal term", "online gamble", "table", "np.sqrt(batch.evicted_counts[..., None])", "0"),
    ("proximal if stochastic", "online grid", "table", "self.row_counts > 1", "True"),
    ("reward bins", "long noisy arms", "table", "REWARD_BINS = 32", "REWARD_BINS = 10**9"),
    ("converged fit", "online grid", "circuit", '"maxiter": 50', '"maxiter": 1'),
    ("perturbation count", "dense table", "circuit", "min(output_count + 5, 100)", "17"),
    ("tolerance", "grid", "circuit", "TOLERANCE = 1e-6", "TOLERANCE = 0"),
    ("coarse tolerance", "short slippery grid", "circuit", "TOLERANCE = 0.2", "TOLERANCE = 1e-6"),
    ("trust region", "grid", "circuit", "define_field(0.6,", "define_field(1e9,"),
    ("units", "grid", "circuit", '"units": units', '"units": 1.0'),
    ("clip", "1e4 shots", "circuit", "agent.theta.clip(0, 1)", "agent.theta"),
    ("averaging", "1e4 shots", "circuit", "self.averaging_rate * ", ""),
    ("perturbation size", "1e4 shots", "circuit", "config.shots**-0.25", "1e-6"),
    ("damping", "1e4 shots", "circuit", '"damping": 1}', '"damping": 0.001}'),
    ("step decay", "1e4 shots", "circuit", "decay * config.step_size", "config.step_size"),
]


@cache
def measure(task: str, network: str, first_seed: int, text: str = "", replacement: str = "") -> str:
    source = inspect.getsource(qrql)
    assert not text or source.count(text) == 1, f"{text!r} is not in qrql.py exactly once"
    module = sys.modules["ablated"] = types.ModuleType("ablated")
    exec(source.replace(text, replacement), vars(module))
    env, settings = CASES[task]
    config = module.Config(network=network, **settings)
    with warnings.catch_warnings(action="ignore"):
        module.train(GridWorld(), module.Config(network=network, episodes=1))  # imports
        start = time.process_time()
        runs = [
            module.train(env, config, first_seed + index) for index in range(RUN_COUNTS[network])
        ]
    seconds = (time.process_time() - start) / len(runs)
    error, value = score_runs(env, runs)
    reward = np.mean([run.rewards.mean() for run in runs])
    invalid_count = sum(bool(run.problem) for run in runs)
    scores = f"error {error:.2g}, value {value:.2%}, reward {reward:.3f}"
    return f"{scores}, {invalid_count} invalid, {seconds:.2f} s"


def run_ablation(ablation: tuple, first_seed: int) -> str:
    rule, task, network, text, replacement = ablation
    baseline = measure(task, network, first_seed)
    ablated = measure(task, network, first_seed, text, replacement)
    return f"{rule} ({task}, {network})\n  with:    {baseline}\n  without: {ablated}"


def main() -> None:
    first_seed = int(sys.argv[1]) if sys.argv[1:] else 0
    with create_worker_pool(2) as pool:
        for text in pool.map(run_ablation, ABLATIONS, [first_seed] * len(ABLATIONS)):
            print(text, flush=True)


if __name__ == "__main__":
    main()
