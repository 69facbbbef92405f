"""From a problem's layouts to launches. `geru.toolkit` is the public home of these names."""
