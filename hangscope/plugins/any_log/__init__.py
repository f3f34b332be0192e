"""What a log or stack of any program shows."""
