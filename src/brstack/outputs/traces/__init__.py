"""The outputs that need a complete trace."""
