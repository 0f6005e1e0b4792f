"""Algorithms that solve an `InverseProblem` with priors. Each yields its iterates, and none sees the truth."""
