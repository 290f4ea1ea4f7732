"""Every test. Expected values come from closed forms, other implementations or sums by hand."""

import csv
import itertools
import json
import multiprocessing
import os
import re
import signal
import subprocess
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import fields, replace
from math import factorial
from pathlib import Path
from subprocess import PIPE
from types import SimpleNamespace

# Numba would compile the stock engine again for each mode count. One test enables it.
os.environ["NUMBA_DISABLE_JIT"] = "1"

import numpy as np
import pytest
import scipy.integrate
import scipy.special
from scipy import stats
from scipy.optimize import OptimizeWarning, minimize

import circuit
import envs
import qrql
import train_chain
import train_grid
from benchmarks.textbook import END, make_deterministic_task, make_task
from circuit import Circuit, ops, sf
from envs import (
    Chain,
    GridWorld,
    Lock,
    Task,
    optimal_q,
    policy_value,
    return_distribution,
    return_quantiles,
)
from qrql import (
    Config,
    bellman_target,
    load,
    midpoints,
    quantile_huber_loss,
    spsa,
    train,
)

ROOT = Path(__file__).parent
parametrize = pytest.mark.parametrize
requires_posix = pytest.mark.skipif(os.name != "posix", reason="needs signals or resource limits")
# SFF/FHG by hand: an action's value is 0.9 to the number of steps left after it, or 0 in the hole.
GRID_Q = np.array(
    [
        [0.729, 0.6561, 0.81, 0.729],
        [0.729, 0, 0.9, 0.81],
        [0.81, 1, 0.9, 0.9],
        [0.6561, 0.6561, 0, 0.729],
        [0, 0, 0, 0],
        [0, 0, 0, 0],
    ]
)
GRID_POLICY = [2, 2, 1]  # right, right, down, in states 0, 1 and 2


@pytest.fixture(scope="module")
def grid_run():
    return train(GridWorld(), Config(), seed=0)


@pytest.fixture
def gym():
    return pytest.importorskip("gymnasium")


@pytest.fixture
def in_process_workers(monkeypatch):
    """For tests of a script that are not about its processes, which take seconds to start."""

    def map_in_process(function, jobs, worker_count):
        return nullcontext(itertools.starmap(function, jobs))

    monkeypatch.setattr(train_grid, "map_in_workers", map_in_process)


def make_bandit(*arms):
    """A multi-armed bandit, where each arm lists (probability, reward)."""
    row = [[(probability, 1, reward, True) for probability, reward in arm] for arm in arms]
    return Task([row, [[(1, 1, 0, True)]] * len(arms)], [0])


def get_exit_status(main, *arguments):
    with pytest.raises(SystemExit) as exit_info:
        main([*map(str, arguments)])
    return exit_info.value.code


# The tasks and their exact solutions


@parametrize("slippery", [False, True])
def test_grid_world_matches_gymnasium_frozen_lake(gym, slippery):
    expected = gym.make("FrozenLake-v1", is_slippery=slippery).unwrapped.P
    actual = GridWorld("4x4", slippery).P
    for state, action in np.ndindex(16, 4):
        assert np.array(actual[state][action]) == pytest.approx(np.array(expected[state][action]))


@parametrize("mirror, rewards", [(False, [0.001, 1]), (True, [1, 0.001])])
def test_chain_rewards_and_termination(mirror, rewards):
    env = Chain(mirror=mirror)
    for action in (0, 1):
        assert env.reset()[0] == 3
        steps = [env.step(action)[1:3] for _ in range(3)]
        assert steps == [(0, False), (0, False), (rewards[action], True)]


@parametrize("seed", [0, 1])
def test_reset_with_a_seed_repeats_the_episode(seed):
    env, episodes = make_bandit([(0.01, reward) for reward in range(100)]), []
    for _ in range(2):
        episodes.append([env.reset(seed=seed), env.step(0), env.reset(), env.step(0)])
    assert episodes[0] == episodes[1]


def test_max_steps_truncates_the_episode():
    env = GridWorld()
    assert [env.step(0)[2:4] for _ in range(100)] == [(False, False)] * 99 + [(False, True)]


@parametrize(
    "text",
    ["sff/fhg", " SFF / FHG ", "SFF,FHG", "SFF FHG", "SFF\r\nFHG\r\n", "\n\tSFF\n\n\tFHG/"]
    + ["S F F\nF H G", "S,F,F/F,H,G", "s f f, f h g", r"SFF\nFHG", '["SFF", "FHG"]']
    + [["SFF", " fhg\n"], [list("SFF"), list("FHG")], [b"SFF", b"FHG"], "\ufeffSFF;FHG"]
    + ["[['S','F','F'],['F','H','G']]", "('SFF', 'FHG')", "[“SFF”, ‘FHG’]"]
    + [np.array(["SFF", "FHG"], dtype="c"), str(np.array(["SFF", "FHG"], dtype="c"))]
    + ["(('S','F','F'),\n('F','H','G'),)", "S;F;F\nF;H;G", "S;F;F/F;H;G", ["S F F", "F H G"]]
    + ["S,F,F F,H,G", "S\tF\tF\r\nF\tH\tG", "|S|F|F|\n|F|H|G|", ["S", "F", "F", "/", "F", "H", "G"]]
    + [["S", "F", "F/F", "H", "G"], ["S", "F", "F,", "F", "H", "G"], ["S,F,F", "F,H,G"]],
)
def test_map_parsing_accepts_common_formats(text):
    assert GridWorld(text).rows == ["SFF", "FHG"]


@parametrize(
    "text, rows",
    [("[['S','F'],['F','G']]", ["SF", "FG"]), ("[['S','F','G']]", ["SFG"]), ("S/G", ["S", "G"])]
    + [('["SF", "FF",\n"FF", "FG"]', ["SF", "FF", "FF", "FG"]), ("[['S'], ['G']]", ["S", "G"])]
    + [("S/F\nF/G", ["S", "F", "F", "G"]), (["S", "F", "G"], ["S", "F", "G"])],
)
def test_map_parsing_preserves_the_shape(text, rows):
    assert GridWorld(text).rows == rows


def test_lock_rewards_exactly_one_action_sequence():
    env, rewards = Lock(4, seed=1), []
    for actions in itertools.product((0, 1), repeat=4):
        env.reset()
        steps = [env.step(action) for action in actions]
        rewards.append(sum(reward for _, reward, *_ in steps))
    assert sorted(rewards) == [0] * 15 + [1]
    assert optimal_q(env.P, 0.9)[0].max() == pytest.approx(0.9**3)


def test_task_accepts_lists_and_float32_probabilities():
    env = make_bandit([(np.float32(1 / 3), reward) for reward in (0, 3, 6)])
    assert env.step(0)[1] in (0, 3, 6)
    assert optimal_q(env.P, 0.9)[0, 0] == pytest.approx(3, abs=1e-12)
    assert str(env).startswith("Task(2 states, 1 actions")
    assert str(Task(env.P, [0], name="dice")) == "dice"


SELF_LOOP = [(1.0, 0, 0.0, False)]


@parametrize("use_table", [lambda P: Task(P, [0]), lambda P: return_distribution(P, 0.9)])
@parametrize(
    "P, cause",
    [
        ({0: [SELF_LOOP], 2: [SELF_LOOP]}, "missing"),
        ([[SELF_LOOP], []], "same actions"),
        ([[SELF_LOOP], [SELF_LOOP, SELF_LOOP]], "same actions"),
        ([{0: SELF_LOOP}, {1: SELF_LOOP}], "missing"),
        ([[SELF_LOOP], [[]]], "sum to 0,"),
        ([[SELF_LOOP], [[(0.9, 0, 0, False)]]], "sum to 0.9"),
        ([[SELF_LOOP], [[(1, 2, 0, False)]]], "next state 2"),
        ([[SELF_LOOP], [[(1, -1, 0, False)]]], "next state -1"),
        ([[SELF_LOOP], [[(1, 0, 0)]]], "terminated"),
        ([[SELF_LOOP], [[(1, 0, np.nan, False)]]], "reward"),
        ([[SELF_LOOP], [[(1, 0, True, 5.0)]]], "swapped"),
        ([[SELF_LOOP], [[(1, 0, False, 0.0)]]], "swapped"),
        ([[SELF_LOOP], [[(1, 0, 0, -1)]]], "terminated -1"),
        ([[SELF_LOOP], [None]], "action 0.*lacks this action"),
    ],
)
def test_invalid_table_error_names_state_and_cause(use_table, P, cause):
    with pytest.raises(ValueError, match=f"state 1 .*{cause}"):
        use_table(P)


def test_continuing_bernoulli_returns_match_closed_forms():
    P = [[[(0.5, 0, 0, False), (0.5, 0, 1, False)]]]
    tau = midpoints(20)  # at gamma 1/2 the flips are the binary digits of a uniform number
    assert return_quantiles(P, 0.5, tau)[0, 0] == pytest.approx(2 * tau, abs=0.002)
    normal_quantiles = stats.norm.ppf(tau, 50, 0.5 / np.sqrt(1 - 0.99**2))  # central limit theorem
    assert return_quantiles(P, 0.99, tau)[0, 0] == pytest.approx(normal_quantiles, abs=0.1)


def test_deterministic_returns_are_exact_and_ties_use_the_first_action():
    assert return_quantiles(GridWorld().P, 0.9, [0.01, 0.99]).T == pytest.approx(
        np.array([GRID_Q.T] * 2), abs=1e-12
    )
    sure, gamble = [(1, 0, 1, True)], [(0.5, 0, 0, True), (0.5, 0, 2, True)]
    P = [[[(1, 1, 0, False)]] * 2, [sure, gamble]]
    assert return_quantiles(P, 0.5, [0.25, 0.75])[0, 0].tolist() == [0.5, 0.5]


def test_quantile_at_a_jump_of_the_cdf_is_the_lower_return():
    die = make_bandit([(0.1, face) for face in range(1, 11)])
    assert return_quantiles(die.P, 0.9, np.arange(1, 11) / 10)[0, 0].tolist() == [*range(1, 11)]


@parametrize("sign, policy, expected", [(1, [0, 1, 0], 13 / 16), (-1, [1, 1, 0], -2 / 7)])
def test_value_ratio_averages_over_starts_for_either_sign(sign, policy, expected):
    rows = [[(END, sign * 1), (END, sign * 4)], [(END, sign * 3), (END, sign * 6)]]
    model = envs.read_model(make_deterministic_task(rows, starts=[0, 1, 1]))
    # In thirds, the optimum is 4 + 2 * 6 or -1 - 2 * 3, and the regret 3 or 9.
    assert envs.compute_value_ratio(model, policy, 0.9) == pytest.approx(expected)


@parametrize("seed", range(12))
def test_return_distribution_moments_match_a_linear_solution(seed):
    rng = np.random.default_rng(seed)
    size, gamma = rng.integers(2, 6), rng.uniform(0.5, 0.95)
    T = rng.dirichlet(np.ones(size), size)  # each array is [state, next state]
    R, continues = rng.normal(size=T.shape), rng.random(T.shape) > 0.1
    P = [[list(zip(T[s], range(size), R[s], ~continues[s]))] for s in range(size)]
    mean = np.linalg.solve(np.eye(size) - gamma * T * continues, (T * R).sum(axis=1))
    source = (T * (R**2 + 2 * gamma * R * continues * mean)).sum(axis=1)
    square = np.linalg.solve(np.eye(size) - gamma**2 * T * continues, source)
    returns, probabilities = return_distribution(P, gamma)
    assert probabilities[:, 0] @ returns == pytest.approx(mean, abs=1e-9)
    assert probabilities[:, 0] @ returns**2 == pytest.approx(square, rel=1e-4)


@parametrize("policy, expected", [([0, 0, 0], 1), ([1, 0, 0], 1), ([2, 0, 0], 1), ([3, 0, 0], 0)])
@parametrize("number_type", [float, np.float32])
def test_optimum_that_is_0_but_for_rounding_is_scored(policy, expected, number_type):
    fair_bet = [(number_type(0.4), END, 3), (number_type(0.6), END, -2)]
    first_row = [[(1, END, 0)], fair_bet, [(1, 1, -0.09)], [(1, END, -0.1)]]
    model = envs.read_model(make_task([first_row, [[(1, END, 0.1)]] * 4]))
    assert envs.compute_value_ratio(model, policy, 0.9) == expected


@parametrize("probabilities", [[1], [0.1, 0.2, 0.7], [0.7, 0.2, 0.1], [0.1] * 10])
def test_policy_value_refuses_an_endless_loop_at_gamma_1(probabilities):
    with pytest.raises(ValueError, match="does not terminate"):
        policy_value([[[(p, 0, 1, False) for p in probabilities]]], [0], gamma=1)
    assert policy_value([[[(0.5, 0, 1, False), (0.5, 0, 1, True)]]], [0], gamma=1) == [2]


@parametrize(
    "text, cause",
    [("SFF/FG", "same length"), ("SXF/FHG", "unknown.*X"), ("FFF/FHG", "no start")]
    + [("", "cell count"), ("SFF/FHF", "no goal"), ("SHF/HFG", "cannot be reached")]
    + [("S F F F H G", "ambiguous"), ("S;F;G", "ambiguous")],
)
def test_invalid_map_error_names_the_cause(text, cause):
    with pytest.raises(ValueError, match=cause):
        GridWorld(text)


@parametrize(
    "text",
    ["S/FF/G", "S\nFF\nG", ["S", "FF", "G"], "S,FF,G", "S FF G", "S/F F/G", "[[S], [F, F], [G]]"],
)
def test_ragged_map_is_refused(text):
    with pytest.raises(ValueError, match=r"same length, not \['S', 'FF', 'G'\]"):
        GridWorld(text)


@parametrize("level", [50, -1, np.nan])
def test_invalid_quantile_level_is_named(level):
    with pytest.raises(ValueError, match=f"level in tau .* from 0.0 to 1.0, not {level}"):
        return_quantiles(GridWorld().P, 0.9, [0.5, level])


@parametrize("time_limit, expected", [(1, [4]), (2, [3, 4, 5]), (np.inf, [1, 2, 3, 4, 5, 6, 7])])
def test_reachable_states_are_those_before_the_last_step(time_limit, expected):
    assert envs.find_reachable_states(envs.read_model(Chain(9)), time_limit).tolist() == expected


def test_optimal_q_matches_reference_values():
    assert optimal_q(GridWorld().P, 0.9) == pytest.approx(GRID_Q)
    # Gymnasium's registry gives 0.74 as the optimum of the slippery 4x4 lake within 100 steps.
    best = optimal_q(GridWorld("4x4", slippery=True).P, gamma=1, horizon=100)[0].max()
    assert best == pytest.approx(0.74, abs=0.005)


def test_exact_solutions_match_monte_carlo():
    env, policy = GridWorld(slippery=True, max_steps=1000), [3, 3, 2, 0, 0, 0]
    assert policy_value(env.P, policy, 0.9) == pytest.approx(optimal_q(env.P, 0.9).max(axis=1))
    samples = []
    for seed in range(3000):
        state, _ = env.reset(seed=seed)
        for t in itertools.count():
            state, reward, terminated, _, _ = env.step(policy[state])
            if terminated:
                samples.append(0.9**t * reward)
                break
    returns, probabilities = return_distribution(env.P, 0.9)
    assert policy_value(env.P, policy, 0.9)[0] == pytest.approx(np.mean(samples), abs=0.015)
    assert (
        stats.wasserstein_distance(samples, returns, v_weights=probabilities[0, policy[0]]) < 0.015
    )
    exact = return_quantiles(env.P, 0.9, midpoints(6))[0, policy[0]]
    assert (np.quantile(samples, midpoints(6) - 0.03) <= exact + 1e-9).all()
    assert (np.quantile(samples, midpoints(6) + 0.03) >= exact - 1e-9).all()


@parametrize("starts", [{0: 0.3, 1: 0.7}, [0.3, 0.7, 0], np.eye(3)[1], [0, 1, 0], [], [3], "0"])
def test_start_probabilities_are_not_read_as_states(starts):
    with pytest.raises(ValueError, match="starts must list states.*repeat"):
        Task([[SELF_LOOP]] * 3, starts)


@parametrize("starts, expected", [(2, [2]), (range(2), [0, 1]), (np.array([1, 1, 2]), [1, 1, 2])])
def test_start_states_in_any_container(starts, expected):
    assert Task([[SELF_LOOP]] * 3, starts).starts == expected


@parametrize("policy", [[4] * 6, [-1] * 6, [0.5] * 6, [0] * 5, [[0] * 6]])
def test_policy_value_refuses_an_invalid_policy(policy):
    with pytest.raises(ValueError, match="policy must list 6 actions from 0 to 3"):
        policy_value(GridWorld().P, policy, 0.9)


@parametrize("length, gamma", [(52, 0.5), (400, 0.9)])
def test_tiny_values_keep_relative_accuracy(length, gamma):
    env = Lock(length)
    expected = pytest.approx(gamma ** (length - 1), rel=1e-9, abs=0)
    assert optimal_q(env.P, gamma)[0].max() == expected
    assert policy_value(env.P, [*env.combination, 0], gamma)[0] == expected
    run = train(env, Config(agent="q", network="table", gamma=gamma, episodes=2))
    assert parse_table(train_grid.table(env, [run]))["q"]["optimal"] == "0/1"


@parametrize("probability", [1e-3, 1e-6])
def test_wasserstein_distance_matches_scipy_for_a_rare_large_loss(probability):
    gamble = [(probability, 3, -1e6, True), (1 - probability, 1, 0, False)]
    coins = [[[(0.5, s + 1, 0, s == 2), (0.5, s + 1, 1, s == 2)]] for s in (1, 2)]
    env = Task([[gamble], *coins, [[(1, 3, 0, True)]]], 0)
    run = train(env, Config(network="table", episodes=20))
    supports = [[-1e6, 0, 0.81, 0.9, 1.71], [0, 0.9, 1, 1.9], [0, 1]]
    weights = [[probability, *[(1 - probability) / 4] * 4], None, None]
    expected = [
        stats.wasserstein_distance(support, theta, weight)
        for support, theta, weight in zip(supports, run.distribution[:, 0], weights)
    ]
    actual = float(parse_table(train_grid.table(env, [run]))["qr6"]["W1"])
    assert actual == pytest.approx(np.mean(expected), rel=0.01)


# The circuit


def run_gates(monkeypatch, gates, angles, modes=1, backend="batched"):
    """The probabilities [count, ...] when light enters mode 0 of a layer of just these gates."""

    def layer(q, angle):
        for gate in gates:
            gate(next(angle)) | q[: gate.ns]

    monkeypatch.setattr(circuit, "layer", layer)
    return (
        Circuit(modes, 1, 14, backend=backend).probabilities([angles])[0, 0].reshape([14] * modes)
    )


def test_gates_match_closed_forms(monkeypatch):
    def approximate_poisson(amplitude):
        return pytest.approx(stats.poisson.pmf(np.arange(14), abs(amplitude) ** 2), abs=1e-8)

    D, R, K, S = ops.Dgate, ops.Rgate, ops.Kgate, ops.Sgate
    assert run_gates(monkeypatch, [R, D], [0.7, 0.3]) == approximate_poisson(
        0.5 * np.exp(0.7j) + 0.3
    )
    assert run_gates(monkeypatch, [K, D], [np.pi, 0.3]) == approximate_poisson(-0.5 + 0.3)  # (-1)^n
    split_probabilities = run_gates(monkeypatch, [ops.BSgate], [0.4], modes=2)
    assert split_probabilities.sum(axis=1) == approximate_poisson(0.5 * np.cos(0.4))
    assert split_probabilities.sum(axis=0) == approximate_poisson(0.5 * np.sin(0.4))
    squeezed = run_gates(monkeypatch, [D, S], [-0.5, 0.8])  # back to the vacuum first
    pairs = [factorial(2 * n) / factorial(n) ** 2 * (np.tanh(0.8) / 2) ** (2 * n) for n in range(7)]
    assert squeezed[::2] == pytest.approx(np.array(pairs) / np.cosh(0.8), abs=1e-8)


@parametrize("modes, layers, cutoff", [(1, 3, 14), (2, 2, 2), (2, 1, 9), (3, 3, 4), (4, 2, 3)])
def test_batched_backend_matches_fock_backend(modes, layers, cutoff):
    batched, fock = (Circuit(modes, layers, cutoff, backend=b) for b in ("batched", "fock"))
    scales = np.array([0, 0.05, 0.3, 0.3, 1, 1.5, 3, 30])[:, None]
    angles = scales * np.random.default_rng(modes + cutoff).normal(size=(len(scales), fock.size))
    angles[3, ::3] = 0
    probabilities = batched.probabilities(angles)
    assert np.abs(probabilities - fock.probabilities(angles)).max() < 1e-10
    assert fock.patterns.tolist() == [*map(list, np.ndindex(*[cutoff] * modes))]


@parametrize("seed", range(12))
def test_probabilities_are_bounded_and_independent_of_the_batch(seed):
    rng = np.random.default_rng(seed)
    cap = rng.integers(2, 5) if seed % 2 else None
    network = Circuit(rng.integers(1, 8 if cap else 5), rng.integers(1, 4), rng.integers(2, 5), cap)
    angles = rng.normal(size=(19, network.size)) * 10 ** rng.uniform(-2, 3, (19, 1))
    probabilities = network.probabilities(angles)
    assert probabilities.min() >= 0 and probabilities.sum(axis=-1).max() <= 1 + 1e-12
    assert probabilities[17:18] == pytest.approx(network.probabilities(angles[17:18]), abs=1e-14)


def test_batch_of_several_chunks_matches_single_rows():
    network = Circuit(4, 1, 6)  # 1296 patterns, so a chunk has 6 rows
    angles = np.random.default_rng(0).normal(0, 0.3, (14, network.size))
    expected = np.vstack([network.probabilities([row]) for row in angles])
    assert np.allclose(network.probabilities(angles), expected, rtol=0, atol=1e-14)


def test_pattern_limit_counts_the_patterns_at_max_photons():
    circuit.check_size(24, 1, 5, 4, "batched")  # 28 choose 4 is 20,475
    circuit.check_size(23, 1, 5, 4, "batched", is_training=True)  # 17,550
    with pytest.raises(ValueError, match="limit of 20,000"):
        circuit.check_size(24, 1, 5, 4, "batched", is_training=True)


def test_fock_backend_runs_with_numba_enabled():
    """As in a user's session. Interferometers conserve the probability of no photons."""
    code = (
        "from circuit import Circuit, ops;"
        "block = Circuit(2, layers=1, backend='fock', alpha=0.1);"
        "angles = 0.3 * block.get_parameter_mask(ops.Rgate, ops.BSgate);"  # the engine skips 0
        "print(block.probabilities([angles])[0, 0, 0])"
    )
    environment = os.environ | {"NUMBA_DISABLE_JIT": "0"}
    output = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, env=environment)
    assert float(output) == pytest.approx(np.exp(-0.01))


def test_threads_can_build_programs_at_once(monkeypatch):
    def layer(modes, angle):
        time.sleep(0.01)  # lets another thread run
        ops.Dgate(next(angle)) | modes[0]

    monkeypatch.setattr(circuit, "layer", layer)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda layers: Circuit(1, layers).size, [1, 2, 3])) == [1, 2, 3]


def test_threads_can_share_a_circuit():
    network = Circuit(5, max_photons=2)
    batches = np.random.default_rng(0).normal(size=(40, 16, network.size))
    expected = [network.probabilities(batch) for batch in batches]
    with ThreadPoolExecutor(4) as pool:
        assert np.array_equal(list(pool.map(network.probabilities, batches)), expected)


def test_raising_max_photons_converges_to_the_fock_backend():
    fock = Circuit(3, 2, 4, backend="fock")
    angles = np.random.default_rng(0).normal(0, 0.2, (1, fock.size))
    exact, errors = fock.probabilities(angles), []
    for cap in (2, 4, 6, 9):
        is_within_cap = fock.patterns.sum(axis=1) <= cap
        errors.append(
            np.abs(Circuit(3, 2, 4, cap).probabilities(angles) - exact[..., is_within_cap]).max()
        )
    assert errors == sorted(errors, reverse=True) and errors[0] > 1e-4 and errors[-1] < 1e-10
    assert len(Circuit(11, max_photons=2).patterns) == 1 + 11 + 11 * 12 // 2


@parametrize(
    "gate",
    [ops.Vgate, lambda a: ops.Dgate(a).H, lambda a: ops.Sgate(a, 1), lambda a: ops.Dgate(-a)],
)
def test_unsupported_gate_error_names_the_fock_backend(monkeypatch, gate):
    monkeypatch.setattr(circuit, "layer", lambda q, angle: gate(next(angle)) | q[0])
    with pytest.raises(ValueError, match="--backend fock"):
        Circuit(1, 1)
    assert Circuit(1, 1, backend="fock").probabilities([[0.1]]).sum() == pytest.approx(1, abs=0.02)


def test_importing_the_circuit_leaves_no_shims():
    assert not {"sre_parse", "sre_constants", "pkg_resources"} & set(sys.modules)
    assert not hasattr(scipy.integrate, "simps")


def encode_with_every_gate(modes, state, alpha):
    for bit, mode in enumerate(modes):
        if state >> bit & 1:  # state 0 is the vacuum
            ops.Dgate(-alpha) | mode
            ops.Sgate(0.2) | mode
            ops.BSgate(0.4) | (modes[2], modes[0])
            ops.Kgate(0.7) | mode
            ops.Rgate(state) | modes[0]


def test_both_backends_follow_a_replaced_encoding(monkeypatch):
    angles = np.random.default_rng(0).normal(0, 0.4, (2, Circuit(3).size))
    one_hot = Circuit(3).probabilities(angles)
    monkeypatch.setattr(circuit, "encode_state", encode_with_every_gate)
    expected = Circuit(3, backend="fock").probabilities(angles)
    assert abs(Circuit(3).probabilities(angles) - expected).max() < 1e-10
    assert abs(one_hot - expected).max() > 0.01


@parametrize("gate", [ops.Coherent(0.1), ops.Dgate(0.1, 1), ops.Dgate(0.1).H, ops.Vacuum()])
def test_unsupported_encoding_error_names_the_fock_backend(monkeypatch, gate):
    monkeypatch.setattr(circuit, "encode_state", lambda modes, state, alpha: gate | modes[state])
    with pytest.raises(ValueError, match="--backend fock"):
        Circuit(2)


@parametrize("gate", [ops.Dgate(0.1j), ops.Sgate(0.1j), ops.Rgate(1j), ops.Dgate(np.inf)])
def test_encoding_parameter_must_be_a_finite_real_number(monkeypatch, gate):
    monkeypatch.setattr(circuit, "encode_state", lambda modes, state, alpha: gate | modes[state])
    with pytest.raises(ValueError, match="the parameter of .gate.* must be a number"):
        Circuit(2)


def test_probabilities_that_exceed_1_invalidate_the_run(grid_run, monkeypatch):
    simulate = Circuit.probabilities
    monkeypatch.setattr(Circuit, "probabilities", lambda *arguments: 1.5 * simulate(*arguments))
    assert replace(grid_run).leak == pytest.approx(0.5, abs=1e-4)


def test_export_preserves_an_inverse_gate(monkeypatch, tmp_path):
    monkeypatch.setattr(circuit, "layer", lambda modes, angle: ops.Dgate(next(angle)).H | modes[0])
    sf.save(str(tmp_path / "inverse.xbb"), Circuit(1, 1, backend="fock").program([0.3], 0))
    engine = sf.Engine("fock", backend_options={"cutoff_dim": 10})
    photons, _ = engine.run(sf.load(str(tmp_path / "inverse.xbb"))).state.mean_photon(0)
    assert photons == pytest.approx((0.5 - 0.3) ** 2, abs=1e-5)


def test_program_takes_any_input_of_a_binary_encoding(monkeypatch):
    monkeypatch.setattr(circuit, "encode_state", encode_with_every_gate)
    block = Circuit(modes=3, state_count=5)
    assert str(block.program(np.zeros(block.size), 4).circuit[0]) == "Dgate(-0.5, 0) | (q[2])"
    with pytest.raises(ValueError, match="from 0 to 4"):
        block.program(np.zeros(block.size), 5)


# The parts of the algorithm


@parametrize("kappa", [0, 0.5, 2])
@parametrize("batch", [3, 5])
def test_quantile_huber_loss_matches_a_scalar_loop(kappa, batch):
    rng = np.random.default_rng(batch)
    predicted, target = rng.normal(0, 2, (batch, 3)), rng.normal(1, 2, (batch, 4))
    tau, expected = [0.1, 0.4, 0.8], np.zeros(batch)
    for b, i, j in np.ndindex(batch, 3, 4):
        u = target[b, j] - predicted[b, i]
        huber = u**2 / 2 if abs(u) <= kappa else kappa * (abs(u) - kappa / 2)
        expected[b] += (tau[i] if u >= 0 else 1 - tau[i]) * (huber if kappa else abs(u)) / 4
    assert quantile_huber_loss(predicted, target, tau, kappa) == pytest.approx(expected)


def test_spsa_minimises_a_scalar_function():
    points, iterates = [], []

    def compute_quadratic(x, centre):
        points.append(x)
        return (x - centre) ** 2 @ [1, 5, 9]

    result = minimize(
        compute_quadratic, [0, -30, 1], args=(2,), method=spsa, callback=iterates.append
    )
    assert result.success and result.x == pytest.approx([2, 2, 2], abs=0.001)
    assert result.nfev == len(points) and result.nit == len(iterates)
    assert result.fun == compute_quadratic(result.x, 2)
    assert minimize(lambda x: abs(x - 3), 0, method=spsa).x == pytest.approx(3, abs=0.01)
    with pytest.raises(ValueError, match="bounds"):
        minimize(compute_quadratic, [0, 0, 0], args=(2,), method=spsa, bounds=[(0, 1)] * 3)
    with pytest.raises(ValueError, match="constraints"):
        minimize(sum, [0], method=spsa, constraints={"type": "eq", "fun": sum})
    with pytest.warns(OptimizeWarning, match="maxfev"):
        minimize(sum, [0], method=spsa, options={"maxfev": 5, "maxiter": 1})


@parametrize("risk, value", [(0, 6), (-2 / 3, 1.5), (-1, 1), (0.5, 10), (1, 20)])
def test_risk_drops_a_fraction_of_the_quantiles(risk, value):
    assert qrql.action_values(np.array([20, 1, 4, 2, 6, 3]), risk) == value


@parametrize("risk, expected", [(0, [2, 3]), (1, [1, 3.5])])
def test_bellman_target_uses_the_greedy_action_and_termination(risk, expected):
    theta = np.array([[[9.0, 9], [9, 9]], [[0, 5], [2, 4]]])  # in state 1, means of 2.5 and 3
    rewards, states, terminated = np.array([1, 7]), np.array([1, 1]), np.array([False, True])
    assert bellman_target(theta, rewards, states, terminated, 0.5, risk).tolist() == [
        expected,
        [7, 7],
    ]


@parametrize("terminated, value", [(True, 1), (False, 2)])
@parametrize("agent", ["qr", "q"])
def test_truncation_does_not_stop_the_bootstrap(terminated, value, agent):
    env = Task({0: {0: [(1.0, 0, 1.0, terminated)]}}, [0], max_steps=1)  # 1 + 1/2 + 1/4 + ... = 2
    run = train(env, Config(agent=agent, gamma=0.5, network="table"))
    assert run.distribution.mean() == pytest.approx(value, abs=0.05)


def test_ties_are_broken_at_random():
    env = make_bandit(*[[(1, reward)] for reward in range(4)])
    config = Config(network="table", episodes=1, epsilon=0, epsilon_decay=0)
    assert {train(env, config, seed).rewards[0] for seed in range(30)} == {0, 1, 2, 3}


def test_random_action_rate_decays_from_1_to_epsilon():
    config = Config(agent="q", network="table", episodes=2000, epsilon=0.2, epsilon_decay=0.5)
    rewards = train(make_bandit([(1, 0)], [(1, 1)]), config).rewards
    random_rates = 2 * (1 - rewards.reshape(2, -1).mean(axis=1))  # half of them choose arm 0
    assert random_rates == pytest.approx([0.6, 0.2], abs=0.07)


def test_risk_applies_to_action_selection_and_to_the_target():
    sure, gamble = [(1, END, 0.3)], [(0.5, END, 0), (0.5, END, 1)]
    env = make_task([[[(1, 1, 0)]] * 2, [sure, gamble]])
    run = train(env, Config(network="table", risk=-2 / 3, episodes=400))
    assert run.distribution[0] == pytest.approx(np.full((2, 6), 0.9 * 0.3), abs=1e-4)
    assert (run.rewards[200:] == 0.3).mean() > 0.9


def test_spsa_follows_scipys_callback_protocol():
    values = []

    def callback(intermediate_result: ImportedOnlyForTypeChecking):  # noqa: F821
        values.append((intermediate_result.fun, sum(intermediate_result.x**2)))
        if len(values) == 3:
            raise StopIteration

    options = {"maxiter": 1e3, "units": [1, 0]}
    result = minimize(lambda x: sum(x**2), [5, 7], method=spsa, callback=callback, options=options)
    assert (result.nit, result.status, result.success, result.x[1]) == (3, 99, False, 7)
    assert "StopIteration" in result.message and all(a == b for a, b in values)


def test_spsa_minimises_residuals_only_on_request():
    def compute_residuals(x):
        return [x[0] * x[1] - 6, x[0] + x[1] - 5]

    with pytest.raises(ValueError, match="residuals"):
        minimize(compute_residuals, [1, 4], method=spsa)
    result = minimize(compute_residuals, [1, 4], method=spsa, tol=1e-9, options={"residuals": True})
    assert result.x == pytest.approx([2, 3], abs=1e-6) and result.nit < 100 and result.status == 0


def test_spsa_minimises_each_block_separately():
    def compute_losses(batch):
        return (batch[:, :, 0] - [1, -2, 3]) ** 2

    result = minimize(compute_losses, np.zeros(3), method=spsa, options={"blocks": 3})
    assert result.x == pytest.approx([1, -2, 3], abs=0.001)


@parametrize("first_nan, maxiter", [(0, 0), (0, 2), (3, 2), (16, 2)])  # 16 is the last evaluation
def test_spsa_reports_a_value_that_is_not_finite(first_nan, maxiter):
    indices = itertools.count()

    def compute_loss(x):
        return np.nan if next(indices) >= first_nan else x @ x

    result = minimize(compute_loss, [1, 2], method=spsa, options={"maxiter": maxiter})
    assert (result.status, result.success) == (3, False)


def test_spsa_without_iterations_returns_the_value_at_x0():
    result = minimize(lambda x: x @ x, [3, 4], method=spsa, options={"maxiter": 0})
    assert (result.fun, result.x.tolist(), result.nit, result.nfev) == (25, [3, 4], 0, 1)


@parametrize(
    "callback", [lambda x: x.fill(0), lambda intermediate_result: intermediate_result.x.fill(0)]
)
def test_spsa_allows_fun_and_callback_to_change_their_argument(callback):
    def compute_loss(x):
        x -= 2
        return x @ x

    x0 = np.array([0.0, 5.0])
    result = minimize(compute_loss, x0, method=spsa, callback=callback)
    assert result.x == pytest.approx([2, 2], abs=0.001) and x0.tolist() == [0, 5]


def test_spsa_allows_fun_to_reuse_its_output_array():
    output = np.zeros(2)
    options = {"residuals": True, "maxiter": 50}
    result = minimize(lambda x: np.subtract(x, 2, out=output), [0, 5], method=spsa, options=options)
    assert result.x == pytest.approx([2, 2], abs=1e-6)


@parametrize("network, subject", [("circuit", "angles"), ("table", "values")])
def test_target_that_is_not_finite_is_named(monkeypatch, network, subject):
    compute_target = qrql.compute_irls_target
    monkeypatch.setattr(qrql, "compute_irls_target", lambda *args: np.nan * compute_target(*args))
    with pytest.raises(ValueError, match=f"{subject} are not finite"):
        train(Chain(3), Config(agent="q", network=network))


def test_circuit_learns_only_through_minimize(monkeypatch):
    def skip_update(fun, x0, method, options):
        assert method is spsa
        return minimize(fun, x0, method=method, options=options | {"units": 0})

    monkeypatch.setattr(qrql, "minimize", skip_update)
    with pytest.warns(RuntimeWarning, match="could not fit"):
        short, long = (train(Chain(3), Config(agent="q", episodes=count)) for count in (2, 5))
    assert (short.parameters == long.parameters).all()


def test_slopes_are_reused_between_updates(monkeypatch):
    batch_sizes, simulate = [], Circuit.probabilities

    def record_batch(self, angles):
        batch_sizes.append(len(angles))
        return simulate(self, angles)

    monkeypatch.setattr(Circuit, "probabilities", record_batch)
    run = train(GridWorld(slippery=True), Config(agent="q", episodes=200))
    assert run.fit_error < 1e-5 and batch_sizes.count(1) > 0.8 * len(batch_sizes)


@parametrize("seed", range(8))
def test_stale_slopes_do_not_trap_the_fit_in_a_cycle(seed):
    run = train(GridWorld(), Config(agent="q", step_size=1), seed)
    assert run.distribution[:, :, 0] == pytest.approx(GRID_Q, abs=1e-5)


@parametrize("network", ["circuit", "table"])
def test_an_edit_of_the_target_reaches_the_final_distribution(monkeypatch, network):
    def compute_mean_targets(theta, replay, config):  # evaluates the uniform policy
        batch = replay.batch
        future = theta[batch.next_state].mean(axis=1) * ~batch.terminated[:, None]
        return batch.reward[:, None] + config.gamma * future

    monkeypatch.setattr(qrql, "compute_targets", compute_mean_targets)
    env = make_deterministic_task([[(1, 0), (END, 0)], [(END, 1), (END, 3)]])
    run = train(env, Config(network=network, quantiles=2))
    assert run.distribution[0, 0] == pytest.approx([0.9 * 2] * 2, abs=1e-4)


def test_an_edit_of_the_loss_is_in_units_of_reward(monkeypatch):
    monkeypatch.setattr(qrql, "compute_loss", lambda u, kappa, config: scipy.special.huber(1, u))
    run = train(make_cycling_bandit([0, 0, 100]), Config(agent="q", network="table", episodes=3))
    assert run.distribution[0, 0, 0] == pytest.approx(0.5, abs=1e-3)  # 2 * theta balances 1


def test_an_edit_of_the_readout_reaches_the_final_distribution(monkeypatch):
    def read_last_detectors(self, probabilities):
        return 500 * probabilities @ self.circuit.patterns[:, -2:] - 1  # 5 modes / 0.1**2

    monkeypatch.setattr(qrql.CircuitNetwork, "compute_outputs", read_last_detectors)
    run = train(Chain(), Config(agent="q"))
    assert run.distribution[3:6, 1, 0] == pytest.approx([0.81, 0.9, 1], abs=1e-5)
    assert run.distribution[1, 0, 0] == pytest.approx(0.001, abs=1e-6)
    block = Circuit(5, max_photons=2, alpha=0.1)
    photons = block.probabilities(run.parameters)[0, 4] @ block.patterns
    assert photons[-1] == pytest.approx(2 / 500, rel=1e-4)  # the highest return is the output 1


def test_continuous_rewards_keep_their_mean():
    env = make_cycling_bandit(np.random.default_rng(0).standard_cauchy(500))
    run = train(env, Config(agent="q", network="table", episodes=500))
    assert run.distribution[0, 0, 0] == pytest.approx(run.rewards.mean())


@parametrize("network", ["circuit", "table"])
@parametrize("penalty", [-10, -1e4])
def test_one_actions_penalty_does_not_blur_anothers_quantiles(network, penalty):
    env = make_bandit([(1, 0.1)], [(0.5, 0), (0.5, 1)], [(1, penalty)])
    run = train(env, Config(network=network, risk=-2 / 3, episodes=200, epsilon=1))
    assert run.distribution[0, 1, [0, -1]] == pytest.approx([0, 1], abs=0.03) and run.policy[0] == 0


@parametrize(
    "replay, gamma, min_optimal_count", [(1, 0.9, 10), (10, 0.9, 10), (100, 0.9, 10), (1, 0.999, 8)]
)
def test_limited_buffer_of_any_capacity_averages_outcomes(replay, gamma, min_optimal_count):
    env = make_task([[[(0.3, END, -1), (0.7, 0, -1)], [(1, END, -4)]]])  # -2.7 to -3.3, or -4
    config = Config(agent="q", network="table", replay=replay, gamma=gamma)
    assert sum(train(env, config, seed).policy[0] == 0 for seed in range(12)) >= min_optimal_count


@parametrize("network", ["circuit", "table"])
@parametrize("replay", [0, 1])
@parametrize("reward", [-1, 1])
def test_unvisited_action_is_not_chosen_and_raises_no_value(network, replay, reward):
    env = make_task([[[(1, 1, 0)]] * 2, [[(1, END, reward)]] * 2])
    run = train(env, Config(network=network, episodes=1, replay=replay, step_size=1))
    assert run.visit_counts.sum(axis=1).tolist() == [1, 1, 0]
    assert run.visit_counts[[0, 1], run.policy[:2]].tolist() == [1, 1]
    assert run.distribution[0, run.policy[0]].max() <= max(0.9 * reward, 0) + 0.001


@parametrize("network", ["circuit", "table"])
@parametrize("sign", [-1, 1])
def test_state_that_is_reached_only_at_the_time_limit_is_worth_0(network, sign):
    rows = [[(1, sign), (END, 5 * sign)], [(2, sign)] * 2, [(END, 0)] * 2]
    run = train(make_deterministic_task(rows, max_steps=2), Config(agent="q", network=network))
    assert run.distribution[0, :, 0] == pytest.approx([1.9 * sign, 5 * sign], abs=1e-4)


def test_reward_reaches_the_start_of_a_long_path():
    env = make_deterministic_task([[(s + 1, 0)] for s in range(299)] + [[(END, 1)]], max_steps=300)
    run = train(env, Config(agent="q", network="table", episodes=1))
    assert run.distribution[0, 0, 0] == pytest.approx(0.9**299, rel=1e-6, abs=0)


@parametrize("network", ["circuit", "table"])
def test_rewards_scaled_by_a_power_of_2_give_the_same_episodes(network):
    def train_scaled(scale):
        rows = [[[(0.5, 1, -scale), (0.5, 0, 0)], [(1, END, scale)]], [[(1, END, 5 * scale)]] * 2]
        return train(make_task(rows), Config(network=network, episodes=30, quantiles=2))

    small, large = train_scaled(2**-30), train_scaled(2**20)
    assert (small.rewards * 2**50 == large.rewards).all() and (small.lengths == large.lengths).all()


def test_expanding_the_return_range_keeps_evicted_values():
    env = make_bandit([(1, 1)], [(1, -7)], [(1, 30)])
    config = Config(network="table", replay=1, episodes=3, epsilon=0, epsilon_decay=0)
    for seed in range(4):
        assert train(env, config, seed).distribution[0, :, 0] == pytest.approx([1, -7, 30])


@parametrize("step_size", [0.01, 0.1])
def test_step_size_bounds_the_move_of_the_angles(step_size):
    network = qrql.CircuitNetwork(Config(quantiles=1), (2, 2), np.random.default_rng(0))
    angles, outputs = network.initialize_parameters()
    agent = qrql.Agent(angles, outputs, outputs, low=0, high=1)
    new_angles, _ = network.fit(agent, outputs + 5, step_size)
    units = np.ones(network.circuit.size)
    units[network.circuit.get_parameter_mask(ops.Dgate)] = 0.05
    units[network.circuit.get_parameter_mask(ops.Sgate)] = 0.0025
    assert np.linalg.norm((new_angles - angles) / units) == pytest.approx(step_size)


def test_training_passes_step_size_to_the_circuit():
    with pytest.warns(RuntimeWarning, match="could not fit"):
        run = train(Chain(3), Config(agent="q", episodes=2, step_size=1e-6))
    displacements = [c.op.p[0] for c in run.program(1).circuit[1:] if isinstance(c.op, ops.Dgate)]
    assert 0 < abs(np.array(displacements)).max() < 1e-6 * 0.05 * 250  # under 250 steps from 0


def make_cycling_bandit(rewards):
    """One action, which pays the rewards in turn."""
    rewards = itertools.cycle(rewards)
    return make_env_without_table(
        step=lambda action: (5, next(rewards), True, False, {}), action_space=SimpleNamespace(n=1)
    )


@parametrize("quantiles", [2, 20])  # 20 targets take several chunks
@parametrize("kappa", [0, 0.2, 1])
def test_learned_quantiles_minimise_the_loss_at_kappa(quantiles, kappa):
    rewards = np.array([0, 1, 2, 4, 5, 9, 10])  # so the spread is 10
    config = Config(network="table", quantiles=quantiles, kappa=kappa, episodes=7)
    theta = train(make_cycling_bandit(rewards), config).distribution[0, 0]
    for value, tau in zip(theta, (np.arange(quantiles) + 0.5) / quantiles):
        candidates = np.linspace(0, 10, 1001)
        losses = quantile_huber_loss(candidates[:, None], rewards, tau, 10 * kappa)
        assert value == pytest.approx(candidates[losses.argmin()], abs=0.03)


def test_every_target_quantile_enters_the_update():
    arm = [(1 / 20, END, reward) for reward in range(20)]
    env = make_task([[[(1, 1, 0)]], [arm]])
    theta = train(env, Config(network="table", quantiles=20, episodes=60)).distribution[:2, 0]
    assert theta[0] == pytest.approx(0.9 * theta[1], abs=0.1) and np.ptp(theta[1]) > 15


@parametrize(
    "settings, expected", [({}, 6), ({"initial_value": 0}, 1), ({"initial_value": 0.5}, 1)]
)
def test_initial_value_decides_whether_untried_actions_come_first(settings, expected):
    config = Config(network="table", episodes=6, epsilon=0, epsilon_decay=0, **settings)
    assert np.count_nonzero(train(make_bandit(*[[(1, 1)]] * 6), config).visit_counts) == expected


@parametrize("reward_scale, expected", [(None, 1), (50, 6)])
def test_reward_scale_raises_the_optimistic_value(reward_scale, expected):
    settings = {"episodes": 6, "epsilon": 0, "epsilon_decay": 0, "initial_value": 0.5}
    config = Config(network="table", reward_scale=reward_scale, **settings)
    assert np.count_nonzero(train(make_bandit(*[[(1, 1)]] * 6), config).visit_counts) == expected


@parametrize("capacity, expected", [(0, [3, 2]), (2, [0, 2]), (4, [2, 2])])
def test_replay_keeps_the_latest_transitions(capacity, expected):
    replay = qrql.ReplayBuffer((1, 1), capacity)
    for reward in [0, 0, 0, 1, 1]:
        replay.add(0, 0, reward, 0, True)
    assert replay.batch.multiplicity.tolist() == expected and replay.visit_counts[0, 0] == 5


def test_evicting_a_sample_restores_the_mean_reward_of_its_bin(monkeypatch):
    monkeypatch.setattr(qrql, "MAX_REWARD_BINS", 1)
    replay = qrql.ReplayBuffer((1, 1), capacity=2)
    for reward in [10, 1, 2]:
        replay.add(0, 0, reward, 0, True)
    assert replay.batch.reward == pytest.approx([1.5])


def test_state_that_ends_one_episode_and_continues_another_keeps_its_values():
    steps = itertools.cycle([(1, 0, True), (1, 0, False), (5, 7, True)])
    env = make_env_without_table(
        step=lambda action: (*next(steps), False, {}), action_space=SimpleNamespace(n=1)
    )
    run = train(env, Config(agent="q", network="table", episodes=4))
    assert run.distribution[1, 0, 0] == pytest.approx(7) and run.terminal[5]


def test_alpha_cutoff_and_max_photons_reach_the_circuit():
    run = train(Chain(3), Config(agent="q", episodes=2, alpha=0.05, cutoff=4, max_photons=5))
    assert str(run.program(1).circuit[0]) == "Dgate(0.05, 0) | (q[0])"
    patterns = run.build_network().circuit.patterns
    assert (patterns.max(), patterns.sum(axis=1).max()) == (3, 5)


def test_episode_reward_is_the_sum_of_its_steps():
    env = make_deterministic_task([[(1, 2)], [(2, 3)], [(END, -1)]])
    run = train(env, Config(network="table", episodes=2))
    assert run.rewards.tolist() == [4, 4] and run.lengths.tolist() == [3, 3]


def test_count_bonus_is_one_standard_error():
    replay, explorer = qrql.ReplayBuffer((1, 2), capacity=0), qrql.Explorer((1, 2), Config())
    for reward in (0, 0.6, 1):
        replay.add(0, 0, reward, 0, True)
    outputs = np.array([[[0.4, 0]]])
    explorer.update_values(qrql.Agent(outputs, outputs, outputs, low=0, high=1), replay, 0)
    # After 3 visits, 0.4 rises 0.5 / sqrt(4) of the way to 2, the value of the unvisited action.
    assert explorer.optimistic_q[0] == pytest.approx([0.8, 2])


def test_count_bonus_ends_after_half_of_the_episodes():
    env = make_bandit([(0.5, 0.99), (0.5, 1)], [(0.5, 0.9), (0.5, 0.91)])
    run = train(env, Config(agent="q", network="table", epsilon=0, epsilon_decay=0))
    is_worse_action = run.rewards < 0.95
    assert is_worse_action[25:50].any() and not is_worse_action[50:].any()


def test_final_fit_reaches_a_target_that_oscillates(monkeypatch):
    rewards = itertools.cycle([[[0.0], [1.0]], [[1.0], [0.0]]])
    compute_targets = qrql.compute_targets

    def alternate_targets(theta, replay, config):
        targets = compute_targets(theta, replay, config)
        return np.array(next(rewards)) if len(targets) == 2 else targets

    monkeypatch.setattr(qrql, "compute_targets", alternate_targets)
    run = train(make_bandit([(1, 0)], [(1, 1)]), Config(agent="q", episodes=4))
    assert run.fit_error < 1e-3


@parametrize("seed", range(3))
@pytest.mark.filterwarnings("ignore:invalid run")
def test_every_action_is_visited_even_if_the_network_never_learns(seed):
    config = Config(agent="q", episodes=4, epsilon=0, epsilon_decay=0, step_size=1e-9)
    run = train(make_bandit(*[[(1, reward)] for reward in range(4)]), config, seed)
    assert sorted(run.rewards) == [0, 1, 2, 3]


@parametrize("network", ["circuit", "table"])
@parametrize("worse, better", [(-2, -1), (1000, 1001), (-3e-6, 2e-6), (0, 1e9)])
def test_rewards_of_any_magnitude_and_sign_are_learned(network, worse, better):
    run = train(make_bandit([(1, worse)], [(1, better)]), Config(network=network, quantiles=2))
    assert abs(run.distribution[0].T - [worse, better]).max() < 1e-5 * (better - worse)
    assert run.policy[0] == 1


def test_threads_can_share_a_task():
    env, config = GridWorld(slippery=True), Config(network="table", episodes=20)
    expected = [train(env, config, seed).lengths.tolist() for seed in range(4)]
    with ThreadPoolExecutor(4) as pool:
        runs = pool.map(lambda seed: train(env, config, seed), range(4))
        assert [run.lengths.tolist() for run in runs] == expected


# Learning


def test_qr_learns_the_exact_grid_values(grid_run):
    assert grid_run.policy[:3].tolist() == GRID_POLICY and grid_run.rewards.mean() > 0.85
    on_path = grid_run.distribution[[0, 1, 2], GRID_POLICY]
    assert np.abs(on_path - [[0.81], [0.9], [1]]).max() < 1e-5
    assert abs(grid_run.distribution - GRID_Q[:, :, None]).max() < 1e-5
    assert not grid_run.distribution[4:].any()


@parametrize("changes", [{"backend": "fock"}, {"cutoff": 5}, {"cutoff": 6, "max_photons": None}])
def test_truncation_error_is_small(grid_run, changes):
    error = abs(grid_run.resimulate(**changes).distribution - grid_run.distribution).max()
    assert 0 < error < 0.01


def test_resimulation_beyond_a_limit_is_refused_at_once(grid_run):
    with pytest.raises(ValueError, match="cutoff must be .* to 14"):
        grid_run.resimulate(cutoff=15)


@parametrize("mirror, states, action", [(False, [3, 4, 5], 1), (True, [3, 2, 1], 0)])
def test_qr_learns_the_chain(mirror, states, action):
    run = train(Chain(mirror=mirror), Config(episodes=60, quantiles=3))
    assert run.policy[states].tolist() == [action] * 3
    assert abs(run.distribution[states, action].T - [0.81, 0.9, 1]).max() < 1e-5


def test_q_learning_learns_the_grid_and_calls_on_episode():
    distributions = {}
    run = train(GridWorld(), Config(agent="q"), on_episode=distributions.__setitem__)
    assert run.distribution.shape == (6, 4, 1) and run.policy[:3].tolist() == GRID_POLICY
    assert list(distributions) == list(range(100)) and distributions[99] == pytest.approx(
        run.distribution
    )
    assert np.abs(distributions[0] - distributions[99]).max() > 0.1


@parametrize("reward_scale", [1e-3, 1000])
def test_reward_scale_does_not_limit_the_accuracy(reward_scale):
    run = train(GridWorld(), Config(agent="q", reward_scale=reward_scale))
    assert run.distribution[0, 2, 0] == pytest.approx(0.81, abs=1e-5)


def test_grid_is_learned_from_1000_shots():
    runs = [train(GridWorld(), Config(shots=1e3), seed) for seed in range(2)]
    errors = [abs(run.distribution - GRID_Q[:, :, None])[:4].mean() for run in runs]
    assert max(errors) < 0.06  # less than the gap between the best two actions
    assert any(run.policy[:3].tolist() == GRID_POLICY for run in runs)


@parametrize("length, settings", [(20, {}), (60, {}), (20, {"epsilon": 0, "gamma": 0.99})])
def test_agent_leaves_a_costly_loop_before_the_time_limit(length, settings):
    rows = [[(max(s - 1, 0), -1), (s + 1 if s + 1 < length else END, -1)] for s in range(length)]
    env = make_deterministic_task(rows, max_steps=5 * length)
    run = train(env, Config(agent="q", network="table", episodes=40, **settings))
    assert run.lengths[10:].max() < env.max_steps and run.lengths[-10:].mean() < 1.2 * length


def test_greedy_agent_ends_every_episode_of_cliff_walking(gym, monkeypatch):
    monkeypatch.setattr(envs, "MAX_EPISODE_STEPS", 2000)
    config = Config(agent="q", network="table", epsilon=0, epsilon_decay=0, episodes=20)
    for seed in range(4):
        assert train(gym.make("CliffWalking-v1"), config, seed).lengths[-5:].tolist() == [13] * 5


def test_long_lock_is_opened_soon_after_each_wrong_action_is_tried():
    run = train(Lock(30), Config(agent="q", network="table", epsilon=0, epsilon_decay=0))
    assert run.rewards[40:].all()  # trying the wrong actions takes 30 episodes


@parametrize("delay, noise", [(3, 0), (12, 0), (12, 0.002)])
def test_steps_without_noise_do_not_shrink_a_distribution(delay, noise):
    rows = [[[(1, END, 0.1)], [(1, 1, 0)]]]
    rows += [[[(0.5, s + 1, noise), (0.5, s + 1, -noise)]] * 2 for s in range(1, delay)]
    env = make_task([*rows, [[(0.5, END, 0), (0.5, END, 1)]] * 2])
    run = train(env, Config(network="table", risk=-2 / 3, gamma=0.99, episodes=200, epsilon=1))
    assert run.distribution[0, 1, [0, -1]] == pytest.approx([0, 0.99**delay], abs=0.04)
    assert run.policy[0] == 0


def test_loop_with_a_skewed_reward_learns_its_mean_and_not_its_median():
    rewards = itertools.cycle([2, 0, 0, 2, 0, 0, 2, 0, 0, 0])
    env = make_env_without_table(step=lambda action: (0, next(rewards), False, True, {}))
    env.action_space = SimpleNamespace(n=1)
    run = train(env, Config(network="table", gamma=0.99))
    assert run.distribution[0, 0].mean() == pytest.approx(0.6 / (1 - 0.99), rel=0.15)  # QR's bias


@parametrize("agent", ["qr", "q"])
def test_limited_buffer_converges_on_a_continuing_task(agent):
    rows = [[[(1, END, 70)], [(1, 1, 0)]], [[(0.5, 1, 0), (0.5, 1, 2)]] * 2]
    config = Config(agent=agent, network="table", gamma=0.99, replay=50)
    run = train(make_task(rows, max_steps=50), config, seed=3)
    assert run.distribution[0, 1].mean() == pytest.approx(99, rel=0.1) and run.policy[0] == 1


@parametrize("replay, scale", [(0, None), (1, None), (20, None), (0, 100)])
def test_state_that_is_reached_only_at_the_time_limit_loses_its_bonus(replay, scale):
    config = Config(agent="q", network="table", episodes=200, replay=replay, reward_scale=scale)
    assert train(Chain(8, max_steps=3), config).rewards[-100:].mean() > 0.8


def test_only_arrivals_without_an_action_reduce_a_bonus():
    replay = qrql.ReplayBuffer((3, 1), capacity=0)
    for _ in range(4):  # each episode is truncated in state 2
        replay.add(0, 0, 0, 1, False)
        replay.add(1, 0, 0, 2, False)
    assert replay.arrival_counts.tolist() == [0, 0, 4]


def test_outputs_beyond_the_return_range_do_not_widen_it():
    config, replay = Config(quantiles=1, network="table"), qrql.ReplayBuffer((1, 1), capacity=0)
    replay.add(0, 0, 1, 0, False)
    outputs = np.full((1, 1, 1), 1.5)  # as shot noise can give: the return 15
    agent = qrql.Agent(outputs, outputs, outputs, low=0, high=10)
    network = qrql.TableNetwork(config, (1, 1), None)
    assert qrql.update_agent(agent, network, replay, config, 0.6).high == 1 + 0.9 * 10


def test_kerr_false_freezes_the_kerr_angles():
    program = train(GridWorld(), Config(episodes=2, kerr=False)).program(0)
    assert [c.op.p[0] for c in program.circuit if isinstance(c.op, ops.Kgate)] == [0] * 8


@parametrize("shots", [0, 1000])
def test_seed_determines_the_run(shots):
    config = Config(episodes=3, quantiles=2, shots=shots)
    a, b, c = (train(GridWorld(slippery=True), config, seed) for seed in (1, 1, 2))
    assert (a.parameters == b.parameters).all() and (a.lengths == b.lengths).all()
    assert (a.parameters != c.parameters).any()


def test_training_gives_the_same_result_on_both_backends():
    env, settings = Chain(4, max_steps=3), {"episodes": 2, "layers": 1, "quantiles": 2}
    fock = train(env, Config(backend="fock", **settings))
    uncapped = train(env, Config(max_photons=4, **settings))
    assert fock.distribution == pytest.approx(uncapped.distribution, abs=1e-6)


# Deterministic tasks: rows[state][action] = (next state, reward); settings; Q of state 0 by hand.
TOLL_ROAD = [
    [(s - 1, -1) if s else (END, 1), (s + 1, -1) if s < 4 else (END, 20)] for s in range(5)
]
DEEP_SEA = [[(END, 0), (s + 1, -0.001)] for s in range(3)] + [[(END, 0), (END, 0.999)]]
DETERMINISTIC_TASKS = {
    "large offset": ([[(END, 1e6), (END, 1e6 + 1)]], {}, [1e6, 1e6 + 1]),
    "equal returns": ([[(0, 0.3), (0, 0.3)]], {}, [3, 3]),
    "near tie": ([[(1, 0), (END, 0.8999)], [(END, 1), (END, 0)]], {}, [0.9, 0.8999]),
    "huge penalty": ([[(0, -1), (END, -4), (END, -1e5)]], {}, [-4.6, -4, -1e5]),
    "long horizon": ([[(0, 0), (END, -100), (END, 1)]], {"gamma": 0.999}, [0.999, -100, 1]),
    "continuing costs": ([[(0, -3), (0, -2)]], {"gamma": 0.99}, [-201, -200]),
    "delayed reward": ([[(1, 5), (2, -5)], [(END, -20)] * 2, [(END, 20)] * 2], {}, [-13, 13]),
    "hard exploration": (TOLL_ROAD, {}, [1, 20 * 0.9**4 - 3.439]),
    "deep sea": (DEEP_SEA, {}, [0, 0.729 - 0.003439]),
    "online toll road": (TOLL_ROAD, {"replay": 1}, [1, 20 * 0.9**4 - 3.439]),
    "online offset": ([[(END, 1000), (END, 1001)]], {"replay": 1}, [1000, 1001]),
    "short buffer": ([[(0, 1), (0, 0)]], {"replay": 5}, [10, 9]),
}


@parametrize("network", ["circuit", "table"])
@parametrize("name", DETERMINISTIC_TASKS)
def test_deterministic_tasks_are_learned_exactly(name, network):
    rows, settings, expected = DETERMINISTIC_TASKS[name]
    env = make_deterministic_task(rows, max_steps=12)
    run = train(env, Config(network=network, quantiles=3, **settings), seed=7)
    tolerance = 1e-3 if "replay" in settings else 1e-5
    assert abs(run.distribution[0].T - expected).max() <= tolerance * np.ptp(expected) + 1e-4
    assert expected[run.policy[0]] == max(expected) and run.problem is None


def test_dense_table_of_36_values_is_fitted_exactly():
    rewards = np.random.default_rng(0).random((6, 6))
    env = make_task([[[(1, END, reward)] for reward in row] for row in rewards], range(6))
    run = train(env, Config(agent="q", gamma=0, episodes=200))
    assert run.distribution[:6, :, 0] == pytest.approx(rewards, abs=1e-4)


def test_bonus_recovers_from_a_low_first_sample():
    env = make_bandit([(0.5, 0.3), (0.5, 0.31)], [(0.5, 0), (0.5, 1)])
    config = Config(agent="q", network="table", epsilon=0, epsilon_decay=0, reward_scale=1)
    # Without the bonus, half the runs would give up action 1 after its first sample.
    assert sum(train(env, config, seed).policy[0] == 1 for seed in range(30)) >= 24


def test_cliff_walking_is_solved(gym):
    env = gym.make("CliffWalking-v1", max_episode_steps=200)
    run = train(env, Config(network="table"))
    optimum, start = -(1 - 0.9**13) / (1 - 0.9), 36
    assert policy_value(env.unwrapped.P, run.policy, 0.9)[start] == pytest.approx(optimum)
    assert run.distribution[start, run.policy[start]] == pytest.approx([optimum] * 6, abs=0.02)
    row = parse_table(train_grid.table(env, [run]))["qr6"]
    assert row["optimal"] == "1/1" and float(row["error"]) < 1e-4  # no episode is on the cliff


@parametrize("point_count, shots", [(13, 1e6), (1, 13e6)])
def test_shot_noise_is_poissonian(point_count, shots):
    config = Config(quantiles=1, layers=1, shots=1e6)
    network = qrql.CircuitNetwork(config, (1, 1), np.random.default_rng(0))
    points = np.zeros((point_count, 1, network.circuit.size))
    outputs = np.array([network.measure_outputs(points) for _ in range(300)])
    # The count is Poisson with mean 0.01, and an output is its relative deviation.
    assert outputs.mean() == pytest.approx(0, abs=0.002)
    assert outputs.std() == pytest.approx(1 / np.sqrt(0.01 * shots), rel=0.15)


# External environments


def make_small_lake(gym, **options):
    return gym.make("FrozenLake-v1", desc=["SFF", "FHG"], is_slippery=False, **options)


def test_gymnasium_lake_with_a_custom_reward_schedule(gym):
    env = gym.wrappers.RecordEpisodeStatistics(make_small_lake(gym, reward_schedule=(10, -1, 0)))
    run = train(env, Config(quantiles=3))
    assert run.policy[:3].tolist() == GRID_POLICY and run.program(0).num_subsystems == 4
    assert run.distribution[0, 2].mean() == pytest.approx(8.1, rel=0.05)
    assert GridWorld(env.unwrapped.desc).rows == ["SFF", "FHG"]


def test_wrappers_that_renumber_states_or_add_an_action(gym):
    config, lake = Config(network="table", quantiles=1), make_small_lake(gym)
    reversed_env = gym.wrappers.TransformObservation(lake, lambda s: 5 - s, lake.observation_space)
    assert train(reversed_env, config).policy[[5, 4, 3]].tolist() == GRID_POLICY
    extra_action_env = gym.wrappers.TransformAction(lake, lambda a: a % 4, gym.spaces.Discrete(5))
    assert train(extra_action_env, config).policy[:3].tolist() == GRID_POLICY


def make_env_without_table(**changes):
    names = ["reset", "step", "observation_space", "action_space"]
    grid = GridWorld()
    return SimpleNamespace(**{name: getattr(grid, name) for name in names} | changes)


def test_task_without_a_table():
    run = train(make_env_without_table(), Config(agent="q"))
    assert run.policy[:3].tolist() == GRID_POLICY and not run.distribution[4:].any()


@parametrize(
    "old", [{"reset": lambda: 0}, {"reset": lambda seed: 0}, {"step": lambda a: (0, 0, 1, {})}]
)
def test_legacy_gym_error_names_the_interface(old):
    with pytest.raises(ValueError, match="Gymnasium's interface.*terminated, truncated"):
        train(make_env_without_table(**old))


def test_lookup_table_ignores_mode_limit_and_cutoff():
    run = train(Chain(50, max_steps=5), Config(network="table", episodes=2))
    assert run.distribution.shape == (50, 2, 6)
    assert (run.resimulate(cutoff=5).distribution == run.distribution).all()


def test_fewer_cells_than_actions_and_two_starts():
    assert train(GridWorld("SGS"), Config(episodes=40)).policy[[0, 2]].tolist() == [2, 0]


@parametrize(
    "create_arguments, cause",
    [
        (lambda gym: ["FrozenLake-v1"], "gymnasium.make"),
        (lambda gym: [GridWorld(), {"gamma": 0.5}], "must be a Config"),
        (lambda gym: [GridWorld(), Config(agent="q", risk=-0.5)], "risk=-0.5"),
        (lambda gym: [GridWorld(), Config(cutoff=40)], "cutoff .* from 2 to 14"),
        (lambda gym: [GridWorld(), Config(layers=21)], "layers .* from 1 to 20"),
        (lambda gym: [GridWorld(), Config(cutoff=14, max_photons=40)], "limit of 20,000"),
        (lambda gym: [GridWorld(), Config(backend="fock", max_photons=2)], "needs the batched"),
        (lambda gym: [gym.make("Blackjack-v1")], "observation_space must be Discrete"),
        (lambda gym: [make_env_without_table(action_space=gym.spaces.MultiBinary(4))], "Discrete"),
        (lambda gym: [make_env_without_table(reset=lambda seed: ((0, 1), {}))], "one number"),
        (lambda gym: [make_env_without_table(reset=lambda seed: (0.5, {}))], "state 0.5"),
    ],
)
def test_train_refuses_invalid_arguments(gym, create_arguments, cause):
    with pytest.raises(ValueError, match=cause):
        train(*create_arguments(gym))


def test_states_and_rewards_as_one_element_arrays():
    env = make_env_without_table(
        reset=lambda seed: (np.array([0]), {}),
        step=lambda action: (np.array([1]), np.array([action]), True, False, {}),
    )
    run = train(env, Config(agent="q", network="table"))
    assert run.distribution[0, :, 0] == pytest.approx([0, 1, 2, 3])


def test_only_an_episode_without_a_time_limit_is_stopped(monkeypatch):
    monkeypatch.setattr(envs, "MAX_EPISODE_STEPS", 50)
    config = Config(network="table", episodes=1)
    assert train(Task([[SELF_LOOP]], 0, max_steps=60), config).lengths.tolist() == [60]
    with pytest.raises(ValueError, match="50 steps: set max_episode_steps"):
        train(Task([[SELF_LOOP]], 0, max_steps=np.inf), config)


@parametrize("present_runs", [train_grid.table, train_grid.plot_returns])
@parametrize("desc", [["SFH", "FFG"], ["FSF", "FHG"]])
def test_runs_of_another_gymnasium_map_are_refused(gym, present_runs, desc):
    run = train(make_small_lake(gym), Config(network="table", episodes=20))
    assert "qr6" in train_grid.table(GridWorld(), [run])
    with pytest.raises(ValueError, match="does not fit"):
        present_runs(gym.make("FrozenLake-v1", desc=desc, is_slippery=False), [run])


class MirroredGrid(GridWorld):
    def step(self, action):
        return super().step([2, 1, 0, 3][action])


@parametrize("present_runs", [train_grid.table, train_grid.plot_returns])
def test_task_that_does_not_follow_its_table_trains_but_is_not_scored(present_runs, tmp_path):
    train(MirroredGrid(), Config(network="table")).save(tmp_path / "run.npz")
    run = load(tmp_path / "run.npz")
    assert run.policy[:3].tolist() == [0, 0, 1]
    with pytest.raises(ValueError, match="P lacks"):
        present_runs(MirroredGrid(), [run])


class OtherStartGrid(GridWorld):
    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = 2
        return self.state, {}


@parametrize("present_runs", [train_grid.table, train_grid.plot_returns])
def test_task_that_starts_outside_its_starts_is_not_scored(present_runs):
    run = train(OtherStartGrid(), Config(network="table", episodes=10))
    assert run.policy[2] == 1
    with pytest.raises(ValueError, match="another start"):
        present_runs(OtherStartGrid(), [run])


def test_shortest_time_limit_applies(gym, monkeypatch):
    TimeLimit, lake = gym.wrappers.TimeLimit, make_small_lake(gym).unwrapped
    bare_lake = type(lake)(desc=["SFF", "FHG"], is_slippery=False)  # not from gymnasium.make
    limited_envs = [TimeLimit(bare_lake, 2), TimeLimit(TimeLimit(lake, 2), 50)]
    limited_envs += [TimeLimit(make_small_lake(gym), 2), make_small_lake(gym, max_episode_steps=2)]
    assert [envs.read_time_limit(env) for env in limited_envs] == [2] * 4
    assert envs.read_time_limit(lake) == np.inf
    monkeypatch.setattr(envs, "MAX_EPISODE_STEPS", 1)
    assert train(limited_envs[0], Config(network="table", episodes=5)).lengths.max() == 2


@pytest.mark.usefixtures("in_process_workers")
def test_report_draws_the_figures_of_a_gymnasium_environment(gym, tmp_path):
    pytest.importorskip("matplotlib")
    env = gym.make("FrozenLake-v1", desc=["GS"], is_slippery=False)
    run = train(env, Config(agent="q", episodes=10, layers=1))
    table_run = train(env, Config(agent="q", episodes=10, network="table"))  # it has no light.png
    train_grid.report(env, {"table": [table_run], "circuit": [run]}, tmp_path, lambda policy: [])
    assert {path.stem for path in tmp_path.glob("*.png")} == {"learning", "returns", "light"}


@parametrize("use_task", [train, lambda env: train_grid.table(env, [])])
def test_invalid_edit_of_a_table_names_the_state_and_action(use_task):
    env = GridWorld()
    env.P[1][2] = [(0.5, 2, 0, False)]
    with pytest.raises(ValueError, match="state 1 of P, action 2"):
        use_task(env)


# Saved runs, and invalid input


def test_save_and_load_round_trip(grid_run, tmp_path):
    grid_run.save(tmp_path / "new/run.npz")
    loaded = load(tmp_path / "new/run.npz")
    assert (loaded.config, loaded.seed, loaded.task) == (grid_run.config, 0, grid_run.task)
    for name in ("distribution", "rewards", "lengths", "parameters", "visit_counts", "fit_error"):
        assert np.array_equal(getattr(loaded, name), getattr(grid_run, name))


# Commits b706502, ca77a67 and 0eed21e wrote the runs of formats 1, 2 and 3, and 0.4.0 those of
# format 4. Each directory's expected.json holds what that code computed from them.
FIXTURES = ROOT / "fixtures"
RELEASED_RUNS = {
    f"{path.parent.name}/{name}": expected
    for path in [FIXTURES / f"format-{version}/expected.json" for version in (1, 2, 3, 4)]
    for name, expected in json.loads(path.read_text()).items()
}


@parametrize("name", RELEASED_RUNS)
def test_released_formats_load_and_round_trip(name, tmp_path):
    old, expected = load(FIXTURES / f"{name}.npz"), RELEASED_RUNS[name]
    old.save(tmp_path / "again.npz")
    for run in old, load(tmp_path / "again.npz"):
        assert run.problem is None and (run.fit_error is None) == ("fit_error" not in expected)
        assert np.array_equal(run.visit_counts, expected.get("visit_counts"))
        for key in ("distribution", "leak", "rewards", "lengths"):
            assert getattr(run, key) == pytest.approx(np.array(expected[key]), abs=1e-10)
        if "policy" in expected:
            assert run.policy.tolist() == expected["policy"]
        if "program" in expected:
            assert [*map(str, run.program(expected["state"]).circuit)] == expected["program"]
            resimulated = run.resimulate(cutoff=5, max_photons=run.config.max_photons)
            assert resimulated.distribution == pytest.approx(np.array(expected["at_cutoff_5"]))


@parametrize("encode", [encode_with_every_gate, lambda m, s, a: ops.Dgate(1.00001 * a) | m[s]])
def test_run_of_another_encoding_is_refused(grid_run, tmp_path, monkeypatch, encode):
    grid_run.save(tmp_path / "run.npz")
    monkeypatch.setattr(circuit, "encode_state", encode)
    for path in tmp_path / "run.npz", FIXTURES / "format-2/circuit-qr.npz":
        with pytest.raises(ValueError, match="encoding"):
            load(path)


def test_format_3_run_is_scored_by_its_hash():
    run = load(FIXTURES / "format-3/table-q.npz")
    row = parse_table(train_grid.table(GridWorld(slippery=True), [replace(run, task="")]))["q"]
    assert (row["optimal"], row["fit_error"]) == ("0/1", "-")  # it goes left in state 2


def test_saved_q_learning_run_with_risk_loads(tmp_path):
    make_run(GRID_Q, 1.0, risk=-0.5).save(tmp_path / "run.npz")
    assert load(tmp_path / "run.npz").config.risk == -0.5


def test_run_of_another_circuit_is_refused_by_its_gate(grid_run, tmp_path, monkeypatch):
    grid_run.save(tmp_path / "run.npz")
    swapped = SimpleNamespace(**vars(ops) | {"Kgate": ops.Rgate})  # as many angles as before
    monkeypatch.setattr(circuit, "ops", swapped)
    with pytest.raises(ValueError, match="has Kgate.* has Rgate"):
        load(tmp_path / "run.npz")


@parametrize(
    "changes, cause",
    [
        ({"format": 5}, "upgrade"),
        ({"parameters": np.zeros((6, 95))}, "rows of 96 angles"),
        ({"rewards": np.zeros(13_000_000)}, "size in bytes"),
    ],
)
def test_inconsistent_file_is_refused(grid_run, tmp_path, changes, cause):
    grid_run.save(tmp_path / "run.npz")
    with np.load(tmp_path / "run.npz") as saved:
        np.savez_compressed(tmp_path / "bad.npz", **dict(saved) | changes)
    with pytest.raises(ValueError, match=f"bad.npz is not .*: .*{cause}"):
        load(tmp_path / "bad.npz")


def test_files_that_are_not_runs_are_refused(grid_run, tmp_path):
    grid_run.save(tmp_path / "run.npz")
    (tmp_path / "cut.npz").write_bytes((tmp_path / "run.npz").read_bytes()[:900])
    np.savez(tmp_path / "foreign.npz", x=1)
    content = bytearray((tmp_path / "run.npz").read_bytes())
    content[len(content) // 2] ^= 1
    (tmp_path / "damaged.npz").write_bytes(content)
    for name in ("cut", "foreign", "damaged"):
        with pytest.raises(ValueError, match="not a complete"):
            load(tmp_path / f"{name}.npz")


@parametrize("is_released_file", [False, True])
def test_damage_that_hides_the_last_keys_is_refused(is_released_file, tmp_path):
    path = tmp_path / "run.npz"
    path.write_bytes((FIXTURES / "format-4/table-q.npz").read_bytes())
    if not is_released_file:
        load(path).save(path)
    content = path.read_bytes()
    entries = [match.start() for match in re.finditer(b"PK\x01\x02", content)]  # of the directory
    assert len(entries) == 21
    for entry in entries[:-1]:
        damaged = bytearray(content)
        damaged[entry + 33] ^= 0x40  # the length of its comment, which swallows the later entries
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="not a complete"):
            load(path)


@requires_posix
def test_failed_save_preserves_the_previous_file(grid_run, tmp_path):
    import resource

    (tmp_path / "run.npz").write_text("previous")
    soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, hard))
    try:
        with pytest.raises(OSError):
            grid_run.save(tmp_path / "run.npz")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft, hard))
    assert [path.read_text() for path in tmp_path.iterdir()] == ["previous"]


def test_program_has_the_angles_of_the_requested_block(grid_run):
    angles = [gate.op.p[0] for gate in grid_run.program(0, quantile=4).circuit[1:]]
    assert angles == grid_run.parameters[4].tolist()


def test_fit_error_is_the_largest_distance_from_the_target():
    output_target = GRID_Q[None, :4].copy()
    output_target[0, 1, 2] += 0.25
    run = replace(make_run(GRID_Q, 1.0), output_target=output_target)
    assert run.fit_error == pytest.approx(0.25) and "could not fit" in run.problem


def test_program_skips_terminal_states_in_the_encoding():
    run = train(Chain(), Config(agent="q", episodes=1))
    input_modes = [run.program(state).circuit[0].reg[0].ind for state in range(1, 6)]
    assert input_modes == [0, 1, 2, 3, 4]


INVALID_SETTINGS = {
    "quantiles": [0, 10**6, 2.5],
    "episodes": [-1],
    "layers": [True],
    "cutoff": [1, 2.5],
    "gamma": [1.5, np.nan],
    "epsilon": [-0.1, False],
    "kappa": [-1, np.inf],
    "max_photons": [1],
    "agent": ["dqn"],
    "risk": [1.5],
    "shots": [-1, 0.5],
    "alpha": [0],
}


@parametrize(
    "name, value", [(name, value) for name in INVALID_SETTINGS for value in INVALID_SETTINGS[name]]
)
def test_invalid_settings_are_refused(name, value):
    with pytest.raises(ValueError, match=name):
        Config(**{name: value})


@parametrize("settings", [{"alpha": 0.5}, {"cutoff": 2}])
def test_excessive_leak_warns_and_invalidates_the_run(settings):
    with pytest.warns(RuntimeWarning, match="invalid run: .*leaked.*lower step_size"):
        assert train(GridWorld(max_steps=10), Config(episodes=5, **settings)).problem


def test_each_warning_points_at_the_caller_and_is_shown(tmp_path):
    with warnings.catch_warnings(record=True, action="default") as records:
        for seed in range(2):
            run = train(Chain(3), Config(agent="q", episodes=2, alpha=1), seed)
        run.save(tmp_path / "run.npz")
        load(tmp_path / "run.npz")
    assert [record.filename for record in records] == [__file__] * 3


def test_gamma_1_is_refused_with_advice():
    with pytest.raises(ValueError, match="use 0.999"):
        Config(gamma=1)


# The table, the figures and the scripts


def make_run(q, reward, **settings):
    return qrql.Run(
        config=Config(agent="q", quantiles=1, network="table", episodes=1, **settings),
        seed=0,
        task=str(GridWorld()),
        live=np.arange(6) < 4,
        terminal=np.arange(6) >= 4,
        actions=4,
        low=0,
        high=1,
        parameters=q[:4].reshape(1, -1),
        rewards=np.array([reward]),
        lengths=np.array([3]),
        max_leak=0,
    )


def parse_table(table):
    header, *lines = (re.split(r"  +", line) for line in table.splitlines())
    return {cells[0]: dict(zip(header, cells)) for cells in lines if len(cells) == len(header)}


def test_table_scores_match_known_values():
    looping_q = GRID_Q.copy()
    looping_q[0, 0] += 1.6  # a self-loop becomes greedy; the mean error is 1.6 / 16
    runs = [make_run(GRID_Q, 1.0), make_run(GRID_Q, 0.5, epsilon=1), make_run(looping_q, 0.8)]
    rows = parse_table(train_grid.table(GridWorld(), runs))
    assert list(rows) == ["q epsilon=0.05", "q epsilon=1.0"]
    row = rows["q epsilon=0.05"]
    assert row["reward"] == "0.900 +-1.271"  # Student's t is 12.71 at one degree of freedom
    assert (row["optimal"], row["value"]) == ("1/2", "50.0%")
    assert row["W1"] == row["error"] == "0.050"
    assert row["(95%)"] == "9-91%"  # Wilson's interval for 1 of 2


@parametrize("reward, optimal", [(0.9, "0/1"), (0.998, "0/1"), (0.9995, "1/1")])
def test_optimal_means_within_a_thousandth_of_the_best_value(reward, optimal):
    env = make_bandit([(1, reward)], [(1, 1)])
    run = train(env, Config(agent="q", network="table", episodes=9))
    first_action_run = replace(run, parameters=np.array([[1.0, 0.0]]), output_target=None)
    assert parse_table(train_grid.table(env, [first_action_run]))["q"]["optimal"] == optimal


def test_table_shows_the_worst_leak_and_fit_error():
    runs = [replace(make_run(GRID_Q, 1.0), max_leak=1) for _ in range(2)]
    for run, size in zip(runs, [1e-6, 1e-3]):
        run.output_target, run.simulation = GRID_Q[None, :4] + 2 * size, (GRID_Q[None, :4], size)
    row = parse_table(train_grid.table(GridWorld(), runs))["q"]
    assert (row["leak"], row["fit_error"]) == ("1e-03", "2e-03")


def test_table_sorts_quantiles_and_excludes_invalid_runs():
    env = make_bandit([(0.5, 0), (0.5, 1)])
    run = train(env, Config(network="table", quantiles=2, episodes=1))
    outputs = np.array([[1.0], [0.0]])
    crossed = replace(run, low=0, high=1, parameters=outputs, output_target=outputs[:, None])
    invalid = replace(crossed, parameters=np.array([[99.0], [99.0]]))
    row = parse_table(train_grid.table(env, [crossed, invalid]))["qr2"]
    assert (row["optimal"], row["W1"], row["error"]) == ("1/1", "0.000", "0.000")


@parametrize("reward, expected", [(-1, "-1.000"), (1.234e-5, "1.23e-05")])
def test_table_shows_the_significant_digits_of_one_run(reward, expected):
    table = train_grid.table(GridWorld(), [make_run(GRID_Q, reward)])
    assert parse_table(table)["q"]["reward"] == expected


def test_table_tells_a_run_from_its_resimulation_without_a_cap(grid_run):
    table = train_grid.table(GridWorld(), [grid_run, grid_run.resimulate(max_photons=None)])
    assert list(parse_table(table)) == ["qr6 max_photons=2", "qr6 max_photons=None"]


def test_plot_learning_shows_mean_reward_and_length():
    pytest.importorskip("matplotlib")
    figure = train_grid.plot_learning([make_run(GRID_Q, 1.0), make_run(GRID_Q, 0.5)])
    assert [ax.lines[0].get_ydata().tolist() for ax in figure.axes] == [[0.75], [3]]


@parametrize("present_runs", [train_grid.table, train_grid.plot_returns])
@parametrize("env", [Chain(), GridWorld(slippery=True), GridWorld("SFH/FFG")])
def test_runs_of_another_task_are_not_scored(present_runs, env):
    with pytest.raises(ValueError, match="does not fit"):
        present_runs(env, [make_run(GRID_Q, 1.0)])


def test_plot_light_matches_the_input_and_the_readout(grid_run):
    pytest.importorskip("matplotlib")
    figure = train_grid.plot_light(grid_run, 2)
    photons = np.array(figure.axes[0].collections[0].get_array())  # [mode, gate]
    assert photons[:, 0] == pytest.approx([0, 0, 0.01, 0], abs=1e-5)
    assert photons[:, -1] * 4 / 0.1**2 - 1 == pytest.approx(GRID_Q[2], abs=1e-4)
    assert figure._repr_png_().startswith(b"\x89PNG")


def test_plot_light_labels_each_detector_with_the_drawn_blocks_value():
    pytest.importorskip("matplotlib")
    env = make_bandit([(0.8, 0), (0.2, 10)], [(1, 1)])
    run = train(env, Config(quantiles=3, kappa=0, episodes=60, epsilon=1))
    figure = train_grid.plot_light(run, 0)
    figure.draw_without_rendering()
    labels = [text.get_text() for text in figure.findobj(lambda a: hasattr(a, "get_text"))]
    (label,) = {label for label in labels if label.startswith("action 0\n")}
    assert float(label.split("\n")[1]) == pytest.approx(0, abs=0.05)  # the median; the mean is 3.3


@parametrize("name", ["win $1 or $0", "$1 at 50% or $0", r"\$x^$ or $_"])
def test_names_in_figures_are_not_read_as_formulas(name):
    cbook = pytest.importorskip("matplotlib.cbook")
    env = make_bandit([(1, 0)], [(1, 1)])
    env.name, env.action_names = name, [name, "other"]
    run = train(env, Config(agent="q", episodes=5))
    for figure in train_grid.plot_returns(env, [run]), train_grid.plot_light(run, 0):
        figure.draw_without_rendering()
        texts = {text.get_text() for text in figure.findobj(lambda a: hasattr(a, "get_text"))}
        assert not any(map(cbook.is_math_text, texts))
        assert sum(name in text.replace(r"\$", "$") for text in texts) == 2  # title and action


def test_workers_get_their_variables_and_others_are_untouched(monkeypatch):
    monkeypatch.delenv("NUMBA_DISABLE_JIT", raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", "7")
    os.putenv("QRQL_TEST_VARIABLE", "kept")  # as a C library does, without os.environ
    names = [("NUMBA_DISABLE_JIT",), ("OMP_NUM_THREADS",)]
    with train_grid.map_in_workers(os.getenv, names, 1) as values:
        assert "NUMBA_DISABLE_JIT" not in os.environ and os.environ["OMP_NUM_THREADS"] == "7"
        assert list(values) == ["1", "1"]
    code = "import os; print(os.getenv('QRQL_TEST_VARIABLE'))"
    assert subprocess.check_output([sys.executable, "-c", code]).strip() == b"kept"
    os.unsetenv("QRQL_TEST_VARIABLE")


def test_grid_script_matches_train_and_preserves_process_state(tmp_path, capsys):
    before = dict(os.environ), signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)
    arguments = ["--episodes=6", "--runs=2", "--quantiles=3", "--shots=1e8", "--jobs=2", "--out"]
    with ThreadPoolExecutor(1) as thread:
        thread.submit(train_grid.main, [*arguments, str(tmp_path)]).result(timeout=300)
    assert before == (os.environ, signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM))
    report = capsys.readouterr().out
    assert list(parse_table(report.split("\n\n")[1])) == ["qr3", "q"]
    assert 0 < float(re.search(r"stock Fock engine: .* 2 runs .* (\S+)%", report)[1]) < 1
    episodes = csv.DictReader((tmp_path / "episodes.csv").read_text().splitlines())
    lengths = [int(row["length"]) for row in episodes if (row["agent"], row["seed"]) == ("q", "1")]
    expected = train(GridWorld(), Config(agent="q", episodes=6, shots=1e8), seed=1)
    assert lengths == expected.lengths.tolist() and len(list(tmp_path.glob("*.npz"))) == 4
    pytest.importorskip("matplotlib")
    assert {path.stem for path in tmp_path.glob("*.png")} == {"learning", "returns", "light"}


@parametrize(
    "main, arguments, expected",
    [
        (train_grid.main, "--quantiles 6", "> > v\n^ H G"),
        (train_chain.main, "--length 4 --mirror", "1: left, 2: left"),
    ],
)
def test_scripts_print_the_policy_of_the_first_seed(
    main, arguments, expected, tmp_path, capsys, monkeypatch
):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    main([*f"{arguments} --network table --seed 3 --runs 2 --out".split(), str(tmp_path)])
    assert f"The policy of qr6, seed 3:\n{expected}\n" in capsys.readouterr().out
    keys = [(row["agent"], row["seed"]) for row in read_csv(tmp_path / "episodes.csv")[::100]]
    assert keys == [("qr", "3"), ("qr", "4"), ("q", "3"), ("q", "4")]


@pytest.mark.usefixtures("in_process_workers")
def test_lock_with_one_run_and_no_matplotlib(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    train_chain.main(["--runs", "1", "--network", "table", "--lock", "--length", "4"])
    heading, table, *rest = capsys.readouterr().out.split("\n\n")
    assert heading.startswith("Lock(4") and "[plot]" in "".join(rest) and "nan" not in table
    assert [row["optimal"] for row in parse_table(table).values()] == ["1/1", "1/1"]
    assert len(list(tmp_path.glob("runs/*/*.npz"))) == 2


@pytest.mark.usefixtures("in_process_workers")
def test_invalid_runs_are_saved_but_not_tabulated(tmp_path, capsys):
    arguments = ["--alpha", "0.5", "--episodes", "2", "--runs", "1", "--out"]
    assert get_exit_status(train_chain.main, *arguments, tmp_path) == 1
    out = capsys.readouterr().out
    assert "INVALID" in out and "raise cutoff" in out and "optimal" not in out
    rows = read_csv(tmp_path / "episodes.csv")
    assert [(row["episode"], row["valid"]) for row in rows] == [("1", "0"), ("2", "0")] * 2
    assert len(list(tmp_path.glob("*.npz"))) == 2


@parametrize(
    "arguments, cause",
    [("--length 2", "length"), ("--length 500", "smaller"), ("--seed -1", "seed")]
    + [("--runs 0", "runs"), ("--kappa nan", "kappa"), ("--length 11 --cutoff 14", "lower cutoff")]
    + [("--shots 10 --network table", "no photons"), ("--episodes 2.5", "integer")]
    + [("--layers true", "layers must be a number"), ("--episodes none", "episodes")]
    + [("--agent q --risk -1", "risk"), ("--runs 3000 --gamma 0.1 0.2", "runs x rows")]
    + [("--lock --length 900 --gamma 0.1 --network table", "underflows")]
    + [("--length 13 --backend fock", "limit"), ("--out .", "not empty"), ("--out old/x", "old")],
)
def test_invalid_flags_exit_with_one_line_before_training(
    arguments, cause, tmp_path, capsys, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    Path("old").write_text("results")
    assert get_exit_status(train_chain.main, *arguments.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line and os.listdir() == ["old"]


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@requires_posix
def test_killed_worker_exits_with_3(tmp_path):
    arguments = ["--episodes", "10000", "--network", "table", "--jobs", "1", "--out"]
    with ThreadPoolExecutor(1) as thread:
        status = thread.submit(get_exit_status, train_chain.main, *arguments, tmp_path)
        wait_until(multiprocessing.active_children)
        multiprocessing.active_children()[0].kill()
        assert status.result(timeout=120) == 3


def read_csv(path):
    return list(csv.DictReader(path.read_text().splitlines()))


@requires_posix
@parametrize("signal_name, status", [("SIGINT", 130), ("SIGTERM", -15), ("SIGHUP", -1)])
def test_finished_runs_are_saved_after_a_signal(tmp_path, signal_name, status):
    arguments = ["--runs", "1000", "--network", "table", "--episodes", "20", "--out"]
    number = getattr(signal, signal_name)
    with subprocess.Popen(
        [sys.executable, ROOT / "train_grid.py", *arguments, tmp_path],
        stderr=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(number, signal.SIG_DFL),  # CI may be ignoring it
    ) as process:
        try:
            wait_until(lambda: len(list(tmp_path.glob("*.npz"))) >= 20)
            os.killpg(process.pid, number)
            _, errors = process.communicate(timeout=60)  # returns once the workers have exited
        finally:
            process.kill()
    assert process.returncode == status and b"Traceback" not in errors
    runs = list(map(load, tmp_path.glob("*.npz")))
    assert len(runs) >= 20 and all(len(run.lengths) == 20 for run in runs)


@pytest.mark.usefixtures("in_process_workers")
def test_sweep_labels_saves_and_scores_each_combination(tmp_path, capsys):
    arguments = "--gamma 0.3 0.9 --risk -0.5 --kappa 0.2 --network table --length 5 --runs 2 --out"
    train_chain.main([*arguments.split(), str(tmp_path)])
    report = (tmp_path / "report.txt").read_text()
    labels = [f"{agent} gamma={gamma}" for agent in ("qr6", "q") for gamma in (0.3, 0.9)]
    assert report == capsys.readouterr().out
    assert list(parse_table(report.split("\n\n")[1])) == labels
    assert "kappa=0.2, network=table, risk=-0.5" in report
    assert load(tmp_path / "q-gamma=0.3-seed1.npz").distribution[2, 1] == pytest.approx(0.3)
    rows = read_csv(tmp_path / "summary.csv")
    assert len(rows) == len(list(tmp_path.glob("*.npz"))) == 8
    assert {"seed", "W1", "fit_error", *(field.name for field in fields(Config))} <= set(rows[0])
    assert all(row["optimal"] == "1" and float(row["error"]) < 1e-6 for row in rows)
    assert {row["gamma"] for row in read_csv(tmp_path / "episodes.csv")} == {"0.3", "0.9"}


@parametrize(
    "arguments, expected",
    [
        ("--network table --alpha 0.1 0.5 --step-size 0.01 0.6", ["qr6", "q"]),
        ("--network table --kappa 0 1", ["qr6 kappa=0.0", "qr6 kappa=1.0", "q"]),
        ("--agent q --kerr True false", ["q kerr=True", "q kerr=False"]),
        ("--agent q --network circuit table --shots 1e4", ["q network=circuit", "q network=table"]),
        ("--agent q --max-photons None 3", ["q max_photons=2", "q max_photons=3"]),
    ],
)
@pytest.mark.usefixtures("in_process_workers")
def test_only_settings_that_affect_a_run_make_rows(arguments, expected, tmp_path):
    argv = [*arguments.split(), "--runs", "1", "--episodes", "5", "--out", str(tmp_path)]
    results, _ = train_grid.compare(Chain(3), train_grid.flags("", [6]).parse_args(argv))
    assert list(results) == expected


@pytest.mark.usefixtures("in_process_workers")
def test_csv_cell_of_an_ignored_setting_is_empty(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    arguments = "--kappa 0 1 --network table --episodes 1 --runs 1 --out"
    train_chain.main([*arguments.split(), str(tmp_path)])
    summary, episodes = (read_csv(tmp_path / f"{name}.csv") for name in ("summary", "episodes"))
    for rows in summary, episodes:
        assert [row["kappa"] for row in rows] == ["0.0", "1.0", ""]
    assert [(row["risk"], row["layers"]) for row in summary] == [("0.0", "")] * 2 + [("", "")]


@pytest.mark.usefixtures("in_process_workers")
def test_chain_script_allows_enough_steps_to_reach_the_goal(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    arguments = "--length 210 --network table --agent q --episodes 20 --runs 1 --out"
    train_chain.main([*arguments.split(), str(tmp_path)])
    assert read_csv(tmp_path / "summary.csv")[0]["optimal"] == "1"


@requires_posix
def test_report_is_saved_despite_a_figure_error_and_a_closed_pipe(tmp_path):
    pytest.importorskip("matplotlib")
    arguments = ["--network", "table", "--runs", "1", "--out"]
    command = [sys.executable, ROOT / "train_chain.py", *arguments, tmp_path]
    environment = os.environ | {"MPLBACKEND": "missing"}
    with subprocess.Popen(command, env=environment, stdout=PIPE, stderr=PIPE) as process:
        process.stdout.close()
        (line,) = process.stderr.read().decode().splitlines()
    assert "backend" in line and process.returncode == 2
    assert "1/1" in (tmp_path / "report.txt").read_text()
    assert len(read_csv(tmp_path / "summary.csv")) == 2


@pytest.mark.usefixtures("in_process_workers")
def test_outputs_that_depend_on_the_truncation_exit_with_1(tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.warns(RuntimeWarning, match="leaked"):
        run = train(Chain(3), Config(agent="q", episodes=10, alpha=0.8))
    with pytest.raises(SystemExit, match="1"):
        train_grid.report(Chain(3), {"q": [replace(run, max_leak=1)]}, tmp_path, lambda policy: [])
    assert "FAILED" in capsys.readouterr().out


def test_closing_check_skips_only_the_runs_beyond_a_size_limit():
    runs = [train(Chain(3), Config(agent="q", episodes=2, cutoff=cutoff)) for cutoff in (13, 3)]
    raised_cutoff_lines = [line for line in train_grid.check_truncation_error(runs) if "2:" in line]
    skipped, checked = raised_cutoff_lines
    assert "not checked, as cutoff must be" in skipped and "of 1 runs move" in checked


def test_closing_check_fails_on_any_other_error(monkeypatch):
    def raise_error(*arguments, **options):
        raise ValueError("the engine refuses this gate")

    run = train(Chain(3), Config(agent="q", episodes=2))
    monkeypatch.setattr(sf, "Engine", raise_error)
    (line,) = train_grid.check_truncation_error([run])
    assert line.startswith("FAILED") and "refuses this gate" in line


def test_returns_figure_draws_each_actions_exact_and_learned_values(grid_run):
    pytest.importorskip("matplotlib")
    ax = train_grid.plot_returns(GridWorld(), [grid_run]).axes[1]
    for label in "exact", "qr6, seed 0":
        lines = [line for line in ax.lines if line.get_label() == label]
        assert [line.get_xdata().mean() for line in lines] == pytest.approx(GRID_Q[1], abs=1e-5)


def test_returns_figure_is_laid_out_as_the_map(grid_run):
    pytest.importorskip("matplotlib")
    figure = train_grid.plot_returns(GridWorld(), [grid_run, make_run(GRID_Q, 1.0)])
    assert figure.axes[0].get_gridspec().get_geometry() == (2, 3)
    assert [ax.get_title() for ax in figure.axes[4:]] == ["state 4: hole", "state 5: goal"]
    labels = figure.axes[0].get_yticklabels()
    assert [label.get_text() for label in labels if label.get_weight() == "bold"] == ["right\n0.81"]
    assert {text.get_text().split()[0] for text in figure.legends[0].texts} == {"exact", "qr6", "q"}
    assert re.search("learned mean of qr6 .*, seed 0", figure.legends[0].get_title().get_text())


def test_scripts_and_a_table_run_do_not_import_strawberry_fields():
    code = (
        "import sys, train_chain; from envs import Chain; from qrql import Config, train;"
        "train_chain.flags('', [6]).format_help();"
        "train(Chain(), Config(network='table')); print('strawberryfields' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT).strip() == b"False"


def read_examples():
    """The Python blocks of the docs. Each exercise runs alone; another page runs as a whole."""
    examples = {}
    for page in ["README.md", "docs/tutorial.md", "docs/usage.md", "docs/exercises.md"]:
        blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.S)
        if "exercises" in page:
            examples |= {f"exercise {number}": code for number, code in enumerate(blocks, 1)}
        else:
            examples[page] = "\n".join(blocks)
    return examples


@pytest.mark.filterwarnings("ignore:invalid run")  # two exercises break the circuit on purpose
@parametrize("name", read_examples())
def test_doc_examples_print_their_expected_output(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    for module, attribute in (
        (circuit, "layer"),
        (circuit, "encode_state"),
        (qrql, "quantile_huber_loss"),
        (qrql, "compute_targets"),
    ):
        monkeypatch.setattr(module, attribute, getattr(module, attribute))  # examples replace them
    code = read_examples()[name]
    exec(code, {})
    expected_lines = re.findall(r"print\(.*\)  # (.*)", code)
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == len(expected_lines) > 0
    for line, expected in zip(lines, expected_lines):
        if expected.startswith("about "):  # numbers that depend on the processor's rounding
            numbers = np.array(expected.split()[1:], float)
            assert np.array(line.split(), float) == pytest.approx(numbers, rel=0.5, abs=1e-5)
        else:
            assert line == expected
