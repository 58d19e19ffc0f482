"""The spellings of other tools, translated onto ours."""
