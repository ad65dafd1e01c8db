"""Everything that relies on private interfaces of the compiler or differs between its versions."""
