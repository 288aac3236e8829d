"""Working with other libraries: their checkpoints, and the scikit-learn estimator."""
