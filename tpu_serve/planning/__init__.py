"""Makes a plan from the config and the headers, finds one that fits, and reports it."""
