"""Remove each rule of the learner, by editing its source in memory, and measure what changes.

Run `python benchmarks/ablation.py [FIRST_SEED [RULE ...]]`, with qrql installed.
"""

import inspect
import sys
import time
import types
import warnings
from functools import cache
from unittest.mock import patch

import numpy as np
from textbook import END, TASKS, make_deterministic_task, make_task, score_runs

import qrql
from circuit import Circuit
from envs import Chain, GridWorld
from train_grid import map_in_workers

TIME_LIMIT = make_deterministic_task(  # the last state is reached only at the time limit
    [[(1, -1), (END, -5)], [(2, -1)] * 2, [(END, 0)] * 2], max_steps=2
)
COSTS = make_deterministic_task([[(1, -1)] + [(END, -5)] * 7, [(END, -10)] * 8])
LONG_PATH = make_deterministic_task(  # 1e-12 at once, or 1 after 200 steps
    [[(s + 1, 0), (END, 1e-12) if s == 0 else (s + 1, 0)] for s in range(199)] + [[(END, 1)] * 2],
    max_steps=200,
)
PENALTY = make_task([[[(1, END, 0.1)], [(0.5, END, 0), (0.5, END, 1)], [(1, END, -10)]]])
ANNUITY = make_task(  # a slightly random reward, before a value that keeps growing
    [[[(0.5, 1, 0), (0.5, 1, 0.01)], [(1, END, 0)]], [[(1, 1, 1)]] * 2], max_steps=2
)
CELLS = [(row, column) for row in range(4) for column in range(row + 1)]
DEEP_SEA = make_deterministic_task(  # after bsuite: each move right costs, and only four pay 1
    [
        [(END, 0), (END, (column == 3) - 0.001)]
        if row == 3
        else [
            (CELLS.index((row + 1, max(column - 1, 0))), 0),
            (CELLS.index((row + 1, column + 1)), -0.001),
        ]
        for row, column in CELLS
    ]
)
RETRY = make_task([[[(0.3, END, -1), (0.7, 0, -1)], [(1, END, -4)]]])
CASES: dict[str, tuple] = TASKS | {
    "grid": (GridWorld(), {}),
    "grid, Q-learning": (GridWorld(), {"agent": "q", "quantiles": 1}),
    "slippery grid": (GridWorld(slippery=True), {}),
    "1e4 shots": (GridWorld(max_steps=10), {"shots": 10**4}),
    "time limit": (TIME_LIMIT, {}),
    "untried costs": (COSTS, {"episodes": 12, "epsilon_decay": 0}),
    "long path": (LONG_PATH, {"agent": "q", "episodes": 2, "epsilon_decay": 0, "epsilon": 0}),
    "coin and penalty": (PENALTY, {"epsilon": 1}),
    "online annuity": (ANNUITY, {"replay": 1, "episodes": 100}),
    "deep sea": (DEEP_SEA, {}),
    "retry": (RETRY, {"agent": "q", "replay": 10}),
    "equal rewards": (make_deterministic_task([[(END, 1), (END, 1)]]), {"episodes": 10}),
    "chain without optimism": (Chain(), {"initial_value": 0}),
    "long noisy arms": (TASKS["noisy arms"][0], {"episodes": 600, "epsilon": 1}),
    "kappa 0": (GridWorld(slippery=True), {"kappa": 0}),
}
RUN_COUNTS = {"table": 100, "circuit": 10}
ABLATIONS = [  # rule, task, network, source text, replacement
    ("loss", "grid", "circuit", "return rho.mean", "return 0 * rho.mean"),
    ("small kappa", "slippery grid", "table", "tau, config.kappa)", "tau, 1.0)"),
    (
        "own spread",
        "coin and penalty",
        "table",
        "(highest - lowest)[pair]",
        "np.full(len(targets), np.ptp(targets))",
    ),
    ("error floor", "kappa 0", "table", "MIN_TD_ERROR = 0.001", "MIN_TD_ERROR = 1e-12"),
    ("error cap", "online annuity", "table", "MIN_TD_ERROR, 1)", "MIN_TD_ERROR, None)"),
    ("visited a*", "untried costs", "table", "== 0] = -np.inf  # a*", "== 0] = 0  # a*"),
    ("unvisited state", "time limit", "table", "== 0] = 0  # and", "== 0] = -5  # and"),
    ("width floor", "equal rewards", "table", "1e-9 * abs(low), ", ""),
    ("epsilon decay", "chain without optimism", "table", "config.epsilon_decay]", "0]"),
    ("optimism", "toll road", "table", "    2.0,\n", "    0.0,\n"),
    ("widest range", "deep sea", "table", "min(self.low, agent.low)", "min(0, agent.low)"),
    ("propagation", "toll road", "table", "out=self.bonus", "out=self.bonus.copy()"),
    ("count bonus", "slippery grid", "table", "FRACTION = 0.5", "FRACTION = 0"),
    ("bonus ends", "slippery grid", "table", "FRACTION = 0.5", "FRACTION = 1"),
    ("bonus if random", "grid", "table", " and replay.outcome_counts.max() > 1", ""),
    ("postponed updates", "slippery grid", "circuit", "if is_new or", "if True or"),
    ("update until fitted", "grid, Q-learning", "circuit", " or fit_error > MAX_OUTPUT_ERROR", ""),
    ("update until fitted", "1e4 shots", "circuit", " or fit_error > MAX_OUTPUT_ERROR", ""),
    ("offline phase", "endless costs", "table", "round(20 /", "round(0 /"),
    ("offline limit", "endless costs", "table", "round(20 /", "round(2 /"),
    ("offline minimum", "long path", "table", "len(set(replay.batch.state))", "0"),
    ("evicted weights", "online gamble", "table", "scale[:, :, None] *", "0 *"),
    ("times the capacity", "retry", "table", "config.replay * np.sqrt", "np.sqrt"),
    ("evicted if random", "online grid", "table", " * is_random", ""),
    ("reward bins", "long noisy arms", "table", "REWARD_BINS = 32", "REWARD_BINS = 10**9"),
    ("converged fit", "online grid", "circuit", '"maxiter": 50', '"maxiter": 1'),
    ("perturbation count", "dense table", "circuit", "prod(shape) + 5", "17"),
    ("tolerance", "grid", "circuit", "TOLERANCE = 1e-6", "TOLERANCE = 0"),
    ("slope reuse", "slippery grid", "circuit", "RATIO = 0.8", "RATIO = 0"),
    ("ratio 0.8", "grid", "circuit", "RATIO = 0.8", "RATIO = 0.5"),
    ("Broyden", "grid, Q-learning", "circuit", "slopes += weights", "slopes += 0 * weights"),
    ("trust region", "grid", "circuit", "define_field(0.6,", "define_field(1e9,"),
    ("units", "grid", "circuit", '"units": units', '"units": 1.0'),
    ("clip", "1e4 shots", "circuit", ".clip(agent.low, agent.high)", ""),
    ("averaging", "1e4 shots", "circuit", "min(shots**0.5 / 1000, 1)", "1"),
    ("perturbation size", "1e4 shots", "circuit", "config.shots**-0.25", "1e-6"),
    ("damping", "1e4 shots", "circuit", '"damping": 1}', '"damping": 0.001}'),
    ("step decay", "1e4 shots", "circuit", " * (1 - index / update_count) ** 3", ""),
]


@cache
def measure(task: str, network: str, first_seed: int, text: str = "", replacement: str = "") -> str:
    source = inspect.getsource(qrql)
    assert not text or source.count(text) == 1, f"{text!r} is not in qrql.py exactly once"
    module = sys.modules["ablated"] = types.ModuleType("ablated")
    exec(source.replace(text, replacement), vars(module))
    env, settings = CASES[task]
    config = module.Config(network=network, **settings)
    simulate = patch.object(
        Circuit, "probabilities", autospec=True, side_effect=Circuit.probabilities
    )
    with warnings.catch_warnings(action="ignore"), simulate as mock:
        start = time.process_time()
        runs = [
            module.train(env, config, first_seed + index) for index in range(RUN_COUNTS[network])
        ]
    seconds = (time.process_time() - start) / len(runs)
    evaluations = sum(len(call.args[1]) for call in mock.call_args_list) // len(runs)
    error, value = score_runs(env, runs)
    reward = np.mean([run.rewards.mean() for run in runs])
    invalid_count = sum(bool(run.problem) for run in runs)
    scores = f"error {error:.2g}, value {value:.2%}, reward {reward:.3f}"
    return f"{scores}, {invalid_count} invalid, {evaluations} evaluations, {seconds:.2f} s"


def run_ablation(ablation: tuple, first_seed: int) -> str:
    rule, task, network, text, replacement = ablation
    baseline = measure(task, network, first_seed)
    ablated = measure(task, network, first_seed, text, replacement)
    return f"{rule} ({task}, {network})\n  with:    {baseline}\n  without: {ablated}"


def main() -> None:
    first_seed = int(sys.argv[1]) if sys.argv[1:] else 0
    names = sys.argv[2:]
    jobs = [(ablation, first_seed) for ablation in ABLATIONS if not names or ablation[0] in names]
    with map_in_workers(run_ablation, jobs, 2) as texts:
        for text in texts:
            print(text, flush=True)


if __name__ == "__main__":
    main()
