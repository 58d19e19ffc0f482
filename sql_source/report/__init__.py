"""Tell people what happened: on the terminal, in Data Docs and on Slack. It reads results only."""
