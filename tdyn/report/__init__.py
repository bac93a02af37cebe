"""What a run is written up as: summary.json, report.html and the W&B log."""
