"""What flows between the stages: frames, batches, results and their infos."""
