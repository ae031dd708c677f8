"""A saved run, behind OpenAI's chat API."""
