"""From files on disk to weights on devices."""
