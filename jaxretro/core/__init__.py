"""What everything else is written against: data, the simulator's interface and the family record."""
