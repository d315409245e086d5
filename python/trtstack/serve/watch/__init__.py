"""What an operator sees of each request: its id, its line in the log, and its trace."""
