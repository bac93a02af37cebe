"""What effects are measured on: text, minimal pairs, and the metrics that score them."""
