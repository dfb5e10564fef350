"""Plain torch: runs anywhere and is the oracle for tolerances, but its bits vary with the batch."""
