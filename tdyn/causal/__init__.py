"""Whether the model uses an edge: tasks, exact ablation, attribution, and verdicts."""
