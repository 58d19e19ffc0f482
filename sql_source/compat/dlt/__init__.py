"""dlt's names and arguments, translated onto ours. `docs/from-dlt.md` lists what differs."""
