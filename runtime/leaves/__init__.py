"""TorchLean's leaf artifacts and bound certificates: reading, converting and checking them."""
