"""Contains the Lightning callbacks that show, log and score a run while it trains."""
