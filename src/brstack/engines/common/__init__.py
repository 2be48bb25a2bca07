"""What every engine needs: the request, starting the command, and a place for the events."""
