"""What each command does, as plain Python calls."""
