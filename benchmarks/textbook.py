"""Train on small tasks of the kinds that courses use, and compare with their exact answers.

Run `python benchmarks/textbook.py [FIRST_SEED]`, with qrql installed.
"""

import sys
from collections.abc import Sequence
from itertools import batched, product
from typing import Any

import numpy as np
from scipy import stats

import envs
from envs import GridWorld, Task
from qrql import Config, Run, midpoints, train
from train_grid import get_model, map_in_workers

END = -1  # the terminal state, in the rows of make_task


def make_task(rows: list, starts: Sequence[int] = (0,), max_steps: int = 100) -> Task:
    """rows[state][action] = [(probability, next state or END, reward), ...]"""
    terminal = len(rows)
    P = [
        [
            [(p, terminal if s == END else s, r, s == END) for p, s, r in outcomes]
            for outcomes in row
        ]
        for row in rows
    ]
    return Task([*P, [[(1, terminal, 0, True)]] * len(rows[0])], starts, max_steps)


def make_deterministic_task(rows: list, **options: Any) -> Task:
    """rows[state][action] = (next state or END, reward)"""
    return make_task([[[(1, *outcome)] for outcome in row] for row in rows], **options)


def make_normal_arm(mean: float, std: float) -> list[tuple]:
    return [(1 / 200, END, reward) for reward in stats.norm.ppf(midpoints(200), mean, std)]


TOLL_ROAD = make_deterministic_task(  # 1 at the near end, or 20 after 5 steps that cost 1
    [[(s - 1, -1) if s else (END, 1), (s + 1, -1) if s < 5 else (END, 20)] for s in range(6)]
)
MACHINE = make_task(  # it earns 10 until it fails, and a repair costs 5
    [[[(0.7, 0, 10), (0.3, 1, 10)], [(1, 0, -5)]], [[(1, 1, 0)], [(1, 0, -5)]]], max_steps=10
)
GAMBLE = make_task([[[(1, END, 0.9)], [(0.25, END, 0), (0.75, END, 1)]]])
OFFSET_GAMBLE = make_task([[[(1, END, 1000.2)], [(0.5, END, 1000), (0.5, END, 1001)]]])
NOISY_ARMS = make_task([[make_normal_arm(*arm) for arm in [(50, 10), (30, 30), (-20, 5)]]])
NEAR_TIE = make_deterministic_task([[(1, 0), (END, 0.8999)], [(END, 1), (END, 0)]])
PENALTY = make_deterministic_task([[(0, -1), (END, -4), (END, -1e5)]], max_steps=10)
ENDLESS = make_deterministic_task([[(0, -3), (0, -2)]], max_steps=10)
DENSE_TABLE = make_deterministic_task(
    [[(END, reward) for reward in row] for row in np.random.default_rng(0).random((6, 6))],
    starts=range(6),
)
UNIFORM = {"episodes": 300, "epsilon": 1}  # enough samples of each action
TASKS: dict[str, tuple[Task, dict[str, Any]]] = {
    "gamble": (GAMBLE, UNIFORM),
    "offset gamble": (OFFSET_GAMBLE, UNIFORM),
    "noisy arms": (NOISY_ARMS, UNIFORM),
    "machine repair": (MACHINE, {}),
    "near tie": (NEAR_TIE, {}),
    "huge penalty": (PENALTY, {}),
    "endless costs": (ENDLESS, {"gamma": 0.99}),
    "toll road": (TOLL_ROAD, {}),
    "dense table": (DENSE_TABLE, {"gamma": 0, "episodes": 200}),
    "online gamble": (GAMBLE, UNIFORM | {"replay": 1}),
    "online grid": (GridWorld(), {"replay": 1}),
}


def score_runs(env: Task, runs: list[Run]) -> tuple[float, float]:
    """The mean error as a fraction of the largest exact quantile, and the mean value ratio."""
    model, config, live = get_model(env, runs), runs[0].config, runs[0].live
    exact = envs.return_quantiles(env.P, config.gamma, midpoints(config.quantiles))[live]
    learned = np.sort([run.distribution[live] for run in runs])
    values = [envs.compute_value_ratio(model, run.policy, config.gamma) for run in runs]
    return abs(learned - exact).mean() / abs(exact).max(), float(np.mean(values))


def main() -> None:
    first_seed = int(sys.argv[1]) if sys.argv[1:] else 0
    seeds = range(first_seed, first_seed + 10)
    cases = list(product(TASKS, ["circuit", "table"]))
    jobs = [
        (TASKS[name][0], Config(network=network, **TASKS[name][1]), seed)
        for (name, network), seed in product(cases, seeds)
    ]
    with map_in_workers(train, jobs, 2) as all_runs:
        for (name, network), runs in zip(cases, batched(all_runs, len(seeds), strict=True)):
            error, value = score_runs(TASKS[name][0], list(runs))
            invalid_count = sum(bool(run.problem) for run in runs)
            scores = f"error {error:.1e}  value {value:.2%}  invalid {invalid_count}"
            print(f"{name:16}{network:9}{scores}", flush=True)


if __name__ == "__main__":
    main()
