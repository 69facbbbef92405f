"""What a backend and an array adapter provide. `geru.plugin` is the public home of these names."""
