"""Which earlier statements a cell depends on, and whether each value is sent or made again."""
