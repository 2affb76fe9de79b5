"""Programs that are run on another machine by sending their source with the call."""
