"""Other libraries' forests in, our file in and out, and exports."""
