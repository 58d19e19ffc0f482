"""What a run does with the chunks: stage, judge and commit. Replays and repairs go the same way."""
