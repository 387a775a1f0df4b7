"""The linear head, `hidden @ weight.T + bias`, whose logits are never all held at once.

`plan` picks a route, and `source` follows it. In the forward pass a token is selected, cut into a chunk by `loops`,
and scored by `first_matmul`. Its gradient comes from `gradient_matmuls`: at once if its slope is known, and otherwise
in the backward pass, from a chunk that was held or from a second run of `first_matmul`.
"""
