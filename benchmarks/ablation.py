"""Remove each rule of the learner, by editing its source in memory, and measure what changes.

Run `python benchmarks/ablation.py [FIRST_SEED [RULE ...]]`, with qrql installed.
"""

import inspect
import sys
import time
import types
import warnings
from unittest.mock import patch

import numpy as np
from textbook import END, TASKS, make_deterministic_task, make_task, score_runs

import qrql
from circuit import Circuit
from envs import Chain, GridWorld, Lock, Task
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
CORRIDOR = make_deterministic_task(  # each step costs 1
    [[(max(s - 1, 0), -1), (s + 1 if s < 24 else END, -1)] for s in range(25)]
)
DELAYED_COIN = make_task(  # 0.1, or a coin for 0 or 1 after three steps
    [[[(1, END, 0.1)], [(1, 1, 0)]], [[(1, 2, 0)]] * 2, [[(1, 3, 0)]] * 2]
    + [[[(0.5, END, 0), (0.5, END, 1)]] * 2]
)
SKEWED_LOOP = make_task([[[(0.3, 0, 2), (0.7, 0, 0)]]], max_steps=50)
RANDOM_ANNUITY = make_task([[[(0.5, 0, 0), (0.5, 0, 2)]]], max_steps=50)
TWO_ACTION_ANNUITY = make_task(  # the maximum over two equal actions turns noise into bias
    [[[(0.5, 0, 0), (0.5, 0, 2)]] * 2], max_steps=50
)


def make_random_task(seed: int) -> Task:
    """4 states and 2 actions, each with 2 outcomes, of which a fifth terminate."""
    rng = np.random.default_rng(seed)

    def draw_outcomes() -> list[tuple]:
        return [(p, rng.integers(END, 4), rng.normal()) for p in rng.dirichlet([1, 1])]

    return make_task([[draw_outcomes(), draw_outcomes()] for _ in range(4)], range(4), max_steps=10)


CASES: dict[str, tuple] = TASKS | {  # a task or a function of the seed, and the settings
    "corridor": (CORRIDOR, {"agent": "q", "gamma": 0.8, "episodes": 20}),
    "lock": (Lock(30), {"agent": "q", "episodes": 60}),
    "short episodes": (Chain(8, max_steps=3), {"agent": "q"}),
    "delayed coin": (DELAYED_COIN, {"gamma": 0.99, "risk": -2 / 3, "epsilon": 1}),
    "skewed loop": (SKEWED_LOOP, {"gamma": 0.99, "episodes": 10}),
    "random annuity": (RANDOM_ANNUITY, {"agent": "q", "gamma": 0.99, "replay": 1, "episodes": 20}),
    "QR annuity": (RANDOM_ANNUITY, {"gamma": 0.99, "replay": 1, "episodes": 20}),
    "buffered annuity": (TWO_ACTION_ANNUITY, {"gamma": 0.99, "replay": 50}),
    "retry, gamma 0.999": (RETRY, {"agent": "q", "replay": 1, "gamma": 0.999}),
    "random tasks": (make_random_task, {"episodes": 10}),
    "grid": (GridWorld(), {}),
    "grid, Q-learning": (GridWorld(), {"agent": "q", "quantiles": 1}),
    "slippery grid": (GridWorld(slippery=True), {}),
    "1e3 shots": (GridWorld(max_steps=10), {"shots": 10**3}),
    "time limit": (TIME_LIMIT, {}),
    "untried costs": (COSTS, {"episodes": 12, "epsilon_decay": 0}),
    "long path": (LONG_PATH, {"agent": "q", "episodes": 2, "epsilon_decay": 0, "epsilon": 0}),
    "coin and penalty": (PENALTY, {"epsilon": 1}),
    "online annuity": (ANNUITY, {"replay": 1, "episodes": 100}),
    "deep sea": (DEEP_SEA, {}),
    "chain without optimism": (Chain(), {"initial_value": 0}),
    "long noisy arms": (TASKS["noisy arms"][0], {"episodes": 600, "epsilon": 1}),
    "kappa 0": (GridWorld(slippery=True), {"kappa": 0}),
}
RUN_COUNTS = {"table": 100, "circuit": 10}  # and 100 for a family of tasks
ABLATIONS = [  # rule, task, network, source text, replacement
    ("loss", "grid", "circuit", "return rho.mean", "return 0 * rho.mean"),
    ("small kappa", "slippery grid", "table", "config.kappa * spread", "spread"),
    ("kappa cap", "delayed coin", "table", "* spread, outcome_gap)", "* spread, np.inf)"),
    ("kappa from the spread", "skewed loop", "table", "kappa * spread", "kappa * outcome_gap"),
    (
        "own spread",
        "coin and penalty",
        "table",
        "highest.max(axis=-1) - lowest.min(axis=-1)",
        "np.full(self.shape, np.ptp(targets))",
    ),
    ("error floor", "kappa 0", "table", "MIN_TD_ERROR = 0.001", "MIN_TD_ERROR = 1e-12"),
    ("error cap", "online annuity", "table", "* spread, spread)", "* spread, None)"),
    ("unvisited action", "untried costs", "table", "== 0] = low", "== 0] = 0"),
    ("unvisited state", "time limit", "table", "None], theta, 0)", "None], theta, -5)"),
    ("epsilon decay", "chain without optimism", "table", "config.epsilon_decay]", "0]"),
    ("optimism", "toll road", "table", "    2.0,\n", "    0.0,\n"),
    ("widest range", "deep sea", "table", "min(self.low, agent.low)", "min(0, agent.low)"),
    ("propagation", "toll road", "table", "out=self.bonus", "out=self.bonus.copy()"),
    ("arrivals", "short episodes", "table", "ARRIVAL_DECAY = 0.9", "ARRIVAL_DECAY = 1"),
    ("count bonus", "slippery grid", "table", "FRACTION = 0.5", "FRACTION = 0"),
    ("factor 0.5", "slippery grid", "table", "uncertainty = 0.5 /", "uncertainty = 1 /"),
    ("bonus ends", "slippery grid", "table", "FRACTION = 0.5", "FRACTION = 1"),
    ("bonus if random", "grid", "table", " and replay.is_random.any()", ""),
    ("postponed updates", "slippery grid", "circuit", "if is_new or", "if True or"),
    ("update until converged", "lock", "table", " or agent.distance > tolerance", ""),
    ("tight tolerance", "corridor", "table", "else TOLERANCE", "else RANDOM_TOLERANCE"),
    ("offline phase", "endless costs", "table", "round(20 /", "round(0 /"),
    ("offline limit", "endless costs", "table", "round(20 /", "round(2 /"),
    ("offline minimum", "long path", "table", "len(set(replay.batch.state))", "0"),
    ("final fit", "random tasks", "circuit", "in range(10)", "in range(0)"),
    ("evicted weights", "online gamble", "table", "counts[:, :, None] *", "0 *"),
    ("times the capacity", "buffered annuity", "table", "counts = config.replay * ", "counts = "),
    ("times 1 - discount", "random annuity", "table", "* (1 - discount) ", ""),
    ("terminations", "retry, gamma 0.999", "table", "(1 - termination_rate)", "1"),
    ("harmonic mean", "QR annuity", "table", "1 / np.mean(1 / weights,", "np.mean(weights,"),
    ("factor 1.5", "buffered annuity", "table", "1.5 * harmonic_mean", "harmonic_mean"),
    ("factor 1.5", "random annuity", "table", "1.5 * harmonic_mean", "harmonic_mean"),  # its cost
    ("evicted if random", "online grid", "table", " * replay.is_random", ""),
    ("reward bins", "long noisy arms", "table", "REWARD_BINS = 32", "REWARD_BINS = 10**9"),
    ("converged fit", "online grid", "circuit", "maxiter=50", "maxiter=1"),
    ("perturbation count", "dense table", "circuit", "math.prod(shape) + 5", "17"),
    ("tolerance", "grid", "circuit", "TOLERANCE = 1e-6", "TOLERANCE = 0"),
    ("slope reuse", "slippery grid", "circuit", "RATIO = 0.8", "RATIO = 0"),
    ("ratio 0.8", "grid", "circuit", "RATIO = 0.8", "RATIO = 0.5"),
    ("Broyden", "grid, Q-learning", "circuit", "slopes += weights", "slopes += 0 * weights"),
    ("trust region", "grid", "circuit", "define_field(0.6,", "define_field(1e9,"),
    ("units", "grid", "circuit", "units=units", "units=1.0"),
    ("output shots", "1e3 shots", "circuit", " * NOISY_POINT_COUNT // len(points)", ""),
    ("clip", "1e3 shots", "circuit", ".clip(agent.low, agent.high)", ""),
    ("averaging", "1e3 shots", "circuit", "min(shots**0.5 / 200, 1)", "1"),
    ("perturbation size", "1e3 shots", "circuit", "config.shots**-0.25", "1e-6"),
    ("damping", "1e3 shots", "circuit", "damping=1)", "damping=0.001)"),
    ("step decay", "1e3 shots", "circuit", "index / update_count", "0"),
]


def score_variant(case: tuple[str, str, str, str], first_seed: int) -> str:
    """Train and score a task with one text of qrql.py replaced, or with none if it is empty."""
    task, network, text, replacement = case
    module = sys.modules["ablated"] = types.ModuleType("ablated")
    exec(inspect.getsource(qrql).replace(text, replacement), vars(module))
    env, settings = CASES[task]
    seeds = range(first_seed, first_seed + (100 if callable(env) else RUN_COUNTS[network]))
    config = module.Config(network=network, **settings)
    simulate = patch.object(
        Circuit, "probabilities", autospec=True, side_effect=Circuit.probabilities
    )
    with warnings.catch_warnings(action="ignore"), simulate as mock:
        start = time.process_time()
        runs = [module.train(env(seed) if callable(env) else env, config, seed) for seed in seeds]
    if callable(env):
        return f"fit_error above 0.001 in {sum(run.fit_error > 0.001 for run in runs)} runs"
    seconds = (time.process_time() - start) / len(runs)
    evaluations = sum(len(call.args[1]) for call in mock.call_args_list) // len(runs)
    error, value = score_runs(env, runs)
    reward = np.mean([run.rewards.mean() for run in runs])
    invalid_count = sum(bool(run.problem) for run in runs)
    scores = f"error {error:.2g}, value {value:.2%}, reward {reward:.3f}"
    return f"{scores}, {invalid_count} invalid, {evaluations} evaluations, {seconds:.2f} s"


def main() -> None:
    first_seed = int(sys.argv[1]) if sys.argv[1:] else 0
    names = sys.argv[2:]
    cases = {}  # each variant, after the unchanged learner on its task
    for rule, task, network, text, replacement in ABLATIONS:
        assert inspect.getsource(qrql).count(text) == 1, f"{text!r} is not in qrql.py exactly once"
        if not names or rule in names:
            cases[task, network, "", ""] = "with all rules"
            cases[task, network, text, replacement] = f"without {rule}"
    with map_in_workers(score_variant, [(case, first_seed) for case in cases], 2) as scores:
        for (task, network, *_), label, score in zip(cases, cases.values(), scores):
            print(f"{task}, {network}, {label}: {score}", flush=True)


if __name__ == "__main__":
    main()
