"""What any layer may use: progress and notices, optional extras, and reading text files."""
