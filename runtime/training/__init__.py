"""Training a torch module against a compiled spec."""
