"""Workers that keep a model loaded for as long as the kernel holds their pipe."""
