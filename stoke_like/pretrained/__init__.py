"""Models of transformers and PEFT: reading their weights late, and the layout of their folders.

Both libraries are optional. These modules import them inside functions, and no other module does.
"""
