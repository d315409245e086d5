"""A build as a whole: its preview from the small files, its checks, and its stages in order."""
