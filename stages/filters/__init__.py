"""FFmpeg's filter graphs as a stage."""
