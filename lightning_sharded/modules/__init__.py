"""The user's `nn.Module`s: wrapping `forward`, and finding hooks and stored tensors."""
