"""The plan, the devices' state and the step."""
