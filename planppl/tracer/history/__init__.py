"""Storage of histories: lists that grow in a loop, and whose older items are kept outside the particles."""
