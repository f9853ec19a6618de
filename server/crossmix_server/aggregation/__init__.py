"""Training rounds: summing masked updates and stepping the optimizer."""
