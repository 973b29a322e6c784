"""The block in training: autograd Functions over the native kernels, on packed rows."""
