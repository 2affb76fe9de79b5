"""The data behind the card, the panel and the sidebar, whether a server or a kernel sends it."""
