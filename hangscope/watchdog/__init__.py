"""Watching a job from outside, with a small agent inside each of its Python processes."""
