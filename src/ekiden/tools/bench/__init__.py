"""`ekiden bench`: a workload is sent through a client, and its timings become a report beside the hardware's limit."""
