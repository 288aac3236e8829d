"""The step's back ends for a CPU."""
