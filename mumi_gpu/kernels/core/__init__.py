"""What the kernels share with the layers above: keys, hashes, the node format and the compiler."""
