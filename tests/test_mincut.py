import random

import networkx as nx
import pytest

from onnxfit.mincut import SINK, SOURCE, Network


@pytest.mark.parametrize("seed", range(40))
def test_the_cut_equals_an_independent_max_flow(seed):
    pick, network, oracle = random.Random(seed), Network(), nx.DiGraph()
    vertices = [SOURCE, SINK, *(network.vertex() for _ in range(pick.randint(1, 60)))]
    oracle.add_nodes_from(vertices)
    for tail, head in {tuple(pick.sample(vertices, 2)) for _ in range(4 * len(vertices))}:
        capacity = pick.choice([pick.randint(1, 9), pick.randint(1, 2**70)])
        network.edge(tail, head, capacity)
        oracle.add_edge(tail, head, capacity=capacity)
    cost, on_sink_side = network.cut()
    assert cost == nx.maximum_flow_value(oracle, SOURCE, SINK)
    assert cost == sum(c for a, b, c in oracle.edges(data="capacity") if on_sink_side[b] and not on_sink_side[a])


def test_a_tensor_with_many_readers_pays_once():
    network = Network()
    readers = [network.vertex() for _ in range(5)]
    for reader in readers:
        network.edge(reader, SINK, None)
    network.together([SOURCE, *readers], 7)
    assert network.cut().cost == 7
