"""A report as files for people and for programs. All are drawn from the one JSON document."""
