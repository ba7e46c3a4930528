"""The callbacks of `jointnet train`."""
