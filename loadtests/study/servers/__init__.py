"""What runs in the contestants' own processes. Each module with a main part is one server."""
