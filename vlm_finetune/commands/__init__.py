"""One function a command. They only wire the other packages together."""
