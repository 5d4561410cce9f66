"""What training minimises. No code outside this folder knows one objective from another."""
