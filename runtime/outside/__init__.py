"""Hands a property to another solver. `ask.ask_solver` is the way in."""
