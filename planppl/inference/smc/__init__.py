"""Sequential Monte Carlo: the particle filter, its online variant, and the smoother of returned histories."""
