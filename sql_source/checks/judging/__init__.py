"""Run the rules on a table's rows. `judge` gives the order, and the other modules are its steps."""
