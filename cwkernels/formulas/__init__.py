"""What each statistic computes: its arguments, its radial function and its coefficients."""
