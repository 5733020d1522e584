"""From an ordinary `nn.Module` to a `Network`."""
