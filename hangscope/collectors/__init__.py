"""All contact with the world. Collectors fill a Capture and draw no conclusions."""
