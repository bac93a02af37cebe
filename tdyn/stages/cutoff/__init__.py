"""What the forecast and backtest stages share: the past at a cutoff, and what came after it."""
