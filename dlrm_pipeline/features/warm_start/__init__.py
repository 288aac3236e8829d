"""--init-from: training that starts from an earlier run."""
