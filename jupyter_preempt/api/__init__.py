"""What a user can do. The magics, the terminal and the views all call this package."""
