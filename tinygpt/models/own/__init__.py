"""A user's own model: any `nn.Module` from token ids to logits, in the place of a built-in one."""
