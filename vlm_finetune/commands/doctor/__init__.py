"""`doctor`: what a run would get on this machine, found by trying it."""
