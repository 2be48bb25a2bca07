"""Programs whose branches are known, and the checks of a recording of them."""
