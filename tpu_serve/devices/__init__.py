"""The specifications of known accelerators, and the discovery of those on this machine."""
