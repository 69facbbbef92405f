"""The `cute` backend of geru. It arrives by an entry point; nothing here is public."""
