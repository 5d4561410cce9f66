"""One attention call for every model, and the choice of a kernel to serve it."""
