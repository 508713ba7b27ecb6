"""The operations that layers are built from. Each runs on the back end, and answers the planner and the self-check."""
