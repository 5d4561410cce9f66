"""The host that a rank runs on: its devices, its heap and its sockets."""
