"""Sending the collector to hosts that lack this version of hangscope."""
