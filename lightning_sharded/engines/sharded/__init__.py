"""What both engines share: when weights are gathered, used, released and reduced."""
