"""Flight records: what each process was doing, in a file that outlives it however it ends."""
