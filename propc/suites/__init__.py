"""Lists of instances in VNN-COMP's form: reading them, deciding them on workers, and keeping the results."""
