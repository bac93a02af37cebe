"""The files inside each piece of work: a module for each kind, which both writes and reads them."""
