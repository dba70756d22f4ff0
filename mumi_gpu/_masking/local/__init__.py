"""``"local"``: mask rows in the leaves that they reach."""
