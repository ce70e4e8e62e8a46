"""What the Ray and torch datasets share: reading many videos in a worker process."""
