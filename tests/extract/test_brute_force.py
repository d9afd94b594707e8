"""Both extractors and the gym format against a brute force that shares no code with them."""

import json
import math

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from eqfuse.extract.exact import exact
from eqfuse.extract.greedy import greedy
from eqfuse.extract.gym import dump, extract_file
from eqfuse.extract.problem import Choice, NoSolutionError, Problem

COSTS = (
    lambda rng: rng.randint(0, 3),
    lambda rng: rng.randint(4, 9),
    lambda rng: rng.choice([0.0, rng.uniform(1, 2), rng.uniform(1, 2)]),
    lambda rng: rng.uniform(1, 2) * 1e-9,
    lambda rng: 10.0 ** rng.uniform(-3, 9),
    lambda rng: rng.randint(1, 2) * 10**7 + rng.randint(0, 3),
)


def random_problem(rng):
    """Sharing, several stores, free choices and cycles, with scattered class ids."""
    ids = rng.sample(range(100), rng.randint(4, 10))
    free, computed = ids[:2], ids[2:]
    cost = rng.choice(COSTS)
    backward = rng.choice([0, 0.2, 0.6])
    choices = []
    for place in [*range(len(computed)), *rng.choices(range(len(computed)), k=rng.randint(0, 14))]:
        stores = {computed[place], *rng.choices(computed[max(place - 2, 0) :], k=rng.choice([0, 0, 0, 1, 2]))}
        pool = ids if rng.random() < backward else ids[: place + 2][-4:]
        reads = tuple(rng.choices(pool, k=rng.randint(0, 3)))
        choices.append(Choice(cost(rng), tuple(stores), reads, rng.randint(0, 3)))
    roots = (computed[-1], *rng.sample(ids, rng.randint(0, 4)))
    return Problem(choices, roots, {free[0]: (free[0],), free[1]: (free[1], rng.choice([free[0], 500]))})


problems = st.randoms(use_true_random=True).map(random_problem)


def examples(count):
    return settings(
        max_examples=count, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
    )


def runs(problem, order):
    """Whether the choices can run in this order, store nothing twice, and give the roots."""
    there = set(problem.given)
    for index in order:
        choice = problem.choices[index]
        if not there.issuperset(choice.reads) or not there.isdisjoint(choice.stores):
            return False
        there.update(choice.stores)
    return there.issuperset(problem.roots)


def brute_force(problem):
    """The cheapest sequence, or None: run every choice from every set of classes that can be there."""
    cheapest = {frozenset(problem.given): (0.0, ())}
    for count in range(len(set(problem.given).union(*(choice.stores for choice in problem.choices)))):
        for there, (cost, order) in list(cheapest.items()):
            for index, choice in enumerate(problem.choices):
                if len(there) == count and there.issuperset(choice.reads) and there.isdisjoint(choice.stores):
                    after, found = there.union(choice.stores), (cost + choice.cost, (*order, index))
                    cheapest[after] = min(cheapest.get(after, found), found)
    return min((found for there, found in cheapest.items() if there >= set(problem.roots)), default=None)


def assert_sound(problem, solution, optimum):
    assert runs(problem, solution.chosen)
    for index in solution.chosen:
        assert not runs(problem, [other for other in solution.chosen if other != index])
    assert solution.cost == math.fsum(problem.choices[index].cost for index in solution.chosen)
    assert 0 <= solution.lower_bound <= optimum * (1 + 1e-9)
    assert solution.optimal == (solution.lower_bound == solution.cost)
    assert solution.limits_hit == ()


@examples(700)
@given(problems)
def test_extractors_agree_with_brute_force(problem):
    cheapest = brute_force(problem)
    if cheapest is None:
        for extract in (greedy, exact):
            with pytest.raises(NoSolutionError):
                extract(problem)
        return
    optimum, order = cheapest
    assert_sound(problem, greedy(problem), optimum)
    assert greedy(problem, [order[::-1]]).cost <= optimum * (1 + 1e-15)
    solution = exact(problem)
    assert_sound(problem, solution, optimum)
    assert solution.optimal
    assert exact(problem) == solution


@examples(800)
@given(problems, st.randoms(use_true_random=True))
def test_the_solver_reaches_the_optimum_without_good_heuristics(monkeypatch, problem, rng):
    """Greedy search solves most small problems, which would hide faults of the integer program."""
    monkeypatch.setattr("eqfuse.extract.greedy.improve", lambda core, chosen, *_: chosen)
    monkeypatch.setattr("eqfuse.extract.exact._FIRST_CHOICES", rng.choice([-2, 100]))
    monkeypatch.setattr("eqfuse.extract.exact._WEAK_SPANS", rng.choice([0, 0, 1]))
    if cheapest := brute_force(problem):
        solution = exact(problem)
        assert_sound(problem, solution, cheapest[0])
        assert solution.optimal


@examples(200)
@given(problems)
def test_a_dump_has_the_optimum_of_its_problem(tmp_path, problem):
    if not (cheapest := brute_force(problem)):
        return
    document = dump(problem, ["op"] * len(problem.choices), {})
    (tmp_path / "e.json").write_text(json.dumps(document))
    report = extract_file(tmp_path / "e.json")
    assert report["status"] == "optimal"
    assert report["cost"] == pytest.approx(cheapest[0], rel=1e-9, abs=0)

    nodes = document["nodes"]
    picks = [nodes[name] for name in report["choices"].values()]
    assert [pick["eclass"] for pick in picks] == list(report["choices"])
    assert math.fsum(pick["cost"] for pick in picks) == report["cost"]
    built = set()
    for _ in picks:
        built |= {pick["eclass"] for pick in picks if all(nodes[c]["eclass"] in built for c in pick["children"])}
    assert built == set(report["choices"]) >= set(document["root_eclasses"])
