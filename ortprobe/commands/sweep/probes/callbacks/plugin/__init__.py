"""The sweep's own provider plug-in. Its "device" is host memory, and each of its kernels is a copy."""
