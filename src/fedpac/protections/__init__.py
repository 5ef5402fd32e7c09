"""What a client does to its update before the server sees it, and what that guarantees."""
