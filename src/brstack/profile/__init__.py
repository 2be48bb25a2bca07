"""How often each branch was taken: building those counts, and naming and grouping them."""
