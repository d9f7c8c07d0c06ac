"""What the server shares with the client. It imports nothing else of the client."""
