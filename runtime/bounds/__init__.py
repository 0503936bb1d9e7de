"""Lower bounds on margins: differentiable in torch, and a compiled kernel for the search."""
