"""What each command asks of a model for one row, and the columns that it makes of the answers."""
