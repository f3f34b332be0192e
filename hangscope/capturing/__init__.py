"""Capturing a running job: collectors sample, and the analyzers say when that is enough."""
