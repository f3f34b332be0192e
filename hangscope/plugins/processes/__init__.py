"""Child processes: joins, pools, pipes and forks."""
