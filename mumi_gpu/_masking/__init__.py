"""The methods that hide rows."""
