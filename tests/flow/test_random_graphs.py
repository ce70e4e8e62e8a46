from trio._core import _run as trio_scheduler

from tests.flow.random_graphs import check
from tests.support.clocks import run_virtual

SEEDS_A_TEST = 25


def pytest_generate_tests(metafunc):
    metafunc.parametrize("first", range(0, metafunc.config.getoption("--graphs"), SEEDS_A_TEST))


def test_random_graphs_keep_order_and_account_and_leave_nothing(first, monkeypatch):
    # Trio shuffles its tasks. This is the switch that it keeps for Hypothesis, to seed that.
    monkeypatch.setattr(trio_scheduler, "_ALLOW_DETERMINISTIC_SCHEDULING", True)
    for seed in range(first, first + SEEDS_A_TEST):
        backend = ("asyncio", "trio")[seed % 2]
        trio_scheduler._r.seed(seed)
        try:
            run_virtual(backend, lambda seed=seed, backend=backend: check(seed, backend))
        except BaseException as error:
            error.add_note(f"with seed {seed} on {backend}")
            raise
