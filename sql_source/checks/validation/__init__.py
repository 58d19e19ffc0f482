"""Run the rules on a table's rows. `validate` gives the order, and the other modules are its steps."""
