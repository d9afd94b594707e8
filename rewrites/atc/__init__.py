"""ATC's named fusion passes, its switch file, and an emulation of the order in which it fuses."""
