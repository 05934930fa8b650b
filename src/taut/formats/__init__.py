"""Define the formats of packed weights. The NumPy code here is the specification of each layout."""
