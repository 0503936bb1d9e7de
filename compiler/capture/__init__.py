"""Captures a torch module as a `Net` whose weights are the module's own. Start reading at `graph.py`."""
