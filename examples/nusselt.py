"""A quantity for `jaxretro evaluate --quantity`, on the data of scripts/rayleigh_benard.py."""


def nusselt(frame):
    """The heat flux over that of conduction alone, in free-fall units."""
    return 1 + (frame["Rayleigh"] * frame["Prandtl"]) ** 0.5 * frame.average(frame["velocity_z"] * frame["buoyancy"])
