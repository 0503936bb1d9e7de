"""Front ends, the typed IR, the printer and diagnostics."""
