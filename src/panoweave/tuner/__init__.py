"""Training of the policy networks from the measured outcome of each strategy on small synthetic cases."""
