"""The connected components of a graph, in time and memory that grow only with its edges."""

import numpy as np
from scipy.sparse import coo_matrix
from scipy.sparse.csgraph import connected_components


def component_labels(edges: np.ndarray, nodes: int) -> np.ndarray:
    """Return the number of each node's component. `edges` has the shape (edges, 2)."""
    graph = coo_matrix((np.ones(len(edges), bool), tuple(edges.T)), shape=(nodes, nodes))
    return connected_components(graph, directed=False)[1]
