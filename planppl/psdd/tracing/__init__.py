"""PSDDs in a traced program: interned models, and circuit passes as IR nodes."""
