"""What packed weights are. The NumPy code here is the specification of each layout."""
