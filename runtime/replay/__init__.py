"""Runs the user's own models at points of a region: to confirm a counterexample, and to test a proof's premises."""
