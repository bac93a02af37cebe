"""What the intervene stage measures besides edges and components."""
