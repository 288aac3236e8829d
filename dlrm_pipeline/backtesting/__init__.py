"""`backtest`: replaying the daily loop over a log."""
