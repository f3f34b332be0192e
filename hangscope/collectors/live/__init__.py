"""Capturing running processes on this Linux host."""
