"""The labelling page: a loopback server around one worker, and a client in plain JavaScript modules."""
