"""The public place of `member_keys`."""

from jaxretro.core.members import member_keys as member_keys
