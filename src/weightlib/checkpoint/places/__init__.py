"""Where bytes are: local folders, the Hub, object storage and web servers."""
