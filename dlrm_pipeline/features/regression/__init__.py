"""--init regression: a linear model, fitted exactly."""
