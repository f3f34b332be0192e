"""What a job left behind: bundles, logs, Flight Recorder dumps, stack dumps and cores."""
