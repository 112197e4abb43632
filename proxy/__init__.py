"""The HTTP front end: it turns a client's request into work for the workers, and their tokens into a reply."""
