"""The protocol that a device is driven by, and the back ends that come with the runtime."""
