"""What an analysis can be told, and reading that from YAML."""
