"""Turns what the checker has proved into verdicts. The `judge` alone can make one "certified"."""
