import numpy as np

from onnxfit.quantization.search import Knapsack


def knapsack(squares, times):
    rows = [np.array(group, float)[:, None] for group in squares]
    return Knapsack(rows, lambda rungs: sum(group[rung] for group, rung in zip(times, rungs)))


def test_one_large_group_takes_a_step_before_two_small_ones_go_to_float():
    search = knapsack([[9, 1, 0], [9, 1, 0], [3, 0.1, 0]], [[0, 1, 3], [0, 1, 3], [0, 3.95, 20]])
    assert search.solve(3.05**0.5, (2, 2, 2)) == (1, 1, 1)


def test_a_group_goes_to_float_where_that_is_cheapest():
    search = knapsack([[9, 1, 0], [3, 0.1, 0]], [[0, 1, 2], [0, 10, 20]])
    assert search.solve(3.05**0.5, (2, 2)) == (2, 0)
