"""What each processor's instructions do to the flow of control."""
