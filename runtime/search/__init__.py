"""Decides requirements, by attack and by branch and bound on the checker's own domains.

From the top: `decide`, `turns` over properties, a `search` or `sweep` for each, its `prover` and `attack`, the
`branching` and its `attempts`. `splitting` drives the kernel, and `spread` shares the work among processes.
"""
