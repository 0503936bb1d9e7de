"""A report as files for people and for programs."""
