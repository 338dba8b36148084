"""How ranks find each other, notice a loss, and exchange tensors."""
