"""`ekiden inspect`: flight records as a summary, as text and as a timeline."""
