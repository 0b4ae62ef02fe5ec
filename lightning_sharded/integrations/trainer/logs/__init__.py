"""What a run logs: metrics over the ranks, and throughput."""
